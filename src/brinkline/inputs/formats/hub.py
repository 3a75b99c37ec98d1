"""Models from timm and from Hugging Face, with their own preprocessing and class names."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.inputs.class_names import by_index
from brinkline.inputs.extras import needing_extra
from brinkline.inputs.formats.weights import put_weights, without_prefixes
from brinkline.inputs.images.framing import Framing

Pipeline = Callable[[Image.Image], Tensor]  # a photo to the network's input, as its library does it
_PRIMARIES: dict[str, list[Any]] = {"L": [255], "RGB": [(255, 0, 0), (0, 255, 0), (0, 0, 255)]}
_SQUASHED_FROM = 384  # ConvNeXt's processor crops only below this size
_LEVIT_SHARE = 224 / 256  # its processor has this in its code, and not in its settings


class HubModel(nn.Module):
    """Takes images in 0..1. Those of another size than the network's are resized and cropped."""

    scale: Tensor
    shift: Tensor
    takes_unit_range = True

    def __init__(
        self,
        network: nn.Module,
        pipeline: Pipeline,
        framing: Framing,
        class_names: Sequence[str] | None,
        class_codes: Sequence[str] = (),
        mode: str = "RGB",
    ) -> None:
        super().__init__()
        self.network, self.class_names, self.class_codes = network, class_names, class_codes
        # Plain colours show how the pipeline scales and orders the channels.
        black, *colours = (pipeline(Image.new(mode, (64, 64), c)) for c in (0, *_PRIMARIES[mode]))
        self.input_shape = tuple(black.shape)
        middle = (..., black.shape[1] // 2, black.shape[2] // 2)
        scale, order = (torch.stack(colours)[middle] - black[middle]).max(0)
        self.order = None if order.tolist() == sorted(order.tolist()) else order.tolist()
        shift, scale = black[middle].view(-1, 1, 1).clone(), scale.view(-1, 1, 1)
        self.register_buffer("shift", shift)
        self.register_buffer("scale", scale)

        def view(image: Image.Image) -> Tensor:
            levels = ((pipeline(image) - shift) / scale * 255).round_().clamp_(0, 255)
            return levels[order.argsort()].byte()

        self.framing = replace(framing, own_view=view)
        self.eval()

    def forward(self, x: Tensor) -> Any:
        if x.shape[1] == 1:
            x = x.expand(-1, len(self.scale), -1, -1)
        if x.ndim != 4 or x.shape[1] != len(self.scale):
            raise ValueError(f"it takes images shaped (n, {len(self.scale)}, height, width)")
        if x.shape[1:] != self.input_shape:
            if not self.framing.is_followed((x.shape[2], x.shape[3]), len(self.scale)):
                raise ValueError(
                    "its preprocessing is not a resize and a centre crop, so it takes image "
                    f"files, or rows of shape {self.input_shape}"
                )
            x = self.framing.smooth(x)
        x = x if self.order is None else x[:, self.order]
        output = self.network((x * self.scale + self.shift).to(x.dtype))
        return getattr(output, "logits", output)


def load_timm(name: str, weights: dict[str, Any] | None, trust_code: bool) -> HubModel:
    with needing_extra("timm"):
        import timm
    if "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_pretrained() + timm.list_models())
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise InputError(f"timm has no model {name!r}{hint}")
    network = timm.create_model(name, pretrained=weights is None)
    config = network.pretrained_cfg
    if weights is not None:
        weights, heads = without_prefixes(weights, network.state_dict()), config.get("classifier")
        head = weights.get(f"{heads[0] if isinstance(heads, tuple | list) else heads}.weight")
        if head is not None and len(head) != network.num_classes:
            network = timm.create_model(name, num_classes=len(head))
        put_weights(network, weights)
    if not network.num_classes:
        raise InputError(f"timm's {name} gives features, not classes: it has no classifier")
    names, codes = _timm_names(config, network.num_classes)
    given = timm.data.resolve_model_data_config(network)
    channels, *crop = given["input_size"]
    height, width = (int(side / given["crop_pct"]) for side in crop)
    framing = Framing(
        (height, width) if given["crop_mode"] == "squash" or height != width else height,
        (crop[0], crop[1]),
        Image.Resampling[given["interpolation"].upper()],
    )
    pipeline = timm.data.create_transform(**given)
    return HubModel(network, pipeline, framing, names, codes, "L" if channels == 1 else "RGB")


def _timm_names(config: dict[str, Any], classes: int) -> tuple[list[str] | None, list[str]]:
    """The classes' names, and their codes if they have any."""
    import timm

    if (stored := config.get("label_names")) is None:
        if (subset := timm.data.infer_imagenet_subset({"num_classes": classes})) is None:
            return None, []
        known = timm.data.ImageNetInfo(subset)
        return known.label_descriptions(), known.label_names()
    if classes != config.get("num_classes", classes) or len(labels := by_index(stored)) > classes:
        return None, []  # those of the classifier that the weights replaced
    described = config.get("label_descriptions") or {}
    return [described.get(label, label) for label in labels], labels if described else []


def load_hf(name: str, weights: dict[str, Any] | None, trust_code: bool) -> HubModel:
    with needing_extra("transformers"):
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        # These import as they go.
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=trust_code)
        network, report = AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=trust_code, output_loading_info=True
        )
    if weights is not None:
        # Its own loader knows the names that layers have in files, which are not those in memory.
        weights = without_prefixes(weights, network.state_dict())
        network, report = type(network).from_pretrained(
            None, config=network.config, state_dict=weights, output_loading_info=True
        )
    # transformers fills what is missing with noise, and carries on.
    missing = sorted(key for key in report["missing_keys"] if "num_batches_tracked" not in key)
    if weights is not None and (odd := missing + sorted(report["unexpected_keys"])):
        raise InputError(f"the weights do not fit the model. Missing or unused: {odd[:4]}")
    if missing:
        raise InputError(f"{name} is not a trained image classifier: it lacks {missing[:4]}")
    names = by_index(network.config.id2label)

    def pipeline(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0].float()  # type: ignore[no-any-return]

    mode = "L" if getattr(network.config, "num_channels", 3) == 1 else "RGB"
    framing = replace(_framing(processor), rounding=int)
    is_named = len(names) > 1 and names[0] != "LABEL_0"
    return HubModel(network, pipeline, framing, names if is_named else None, (), mode)


def _framing(processor: Any) -> Framing:
    size = dict(getattr(processor, "size", None) or {})
    resample = Image.Resampling(getattr(processor, "resample", Image.Resampling.BILINEAR))
    crop = None
    if getattr(processor, "do_center_crop", False):
        crop = processor.crop_size["height"], processor.crop_size["width"]
    if not (edge := size.get("shortest_edge")):
        return Framing((size["height"], size["width"]) if size else None, crop, resample)
    is_levit = type(processor).__name__.startswith("Levit")
    if not (share := _LEVIT_SHARE if is_levit else getattr(processor, "crop_pct", None)):
        return Framing(edge, crop or (edge, edge), resample)
    resize = int(edge / share) if edge < _SQUASHED_FROM else (edge, edge)
    return Framing(resize, crop or (edge, edge), resample)
