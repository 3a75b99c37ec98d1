"""What a trained model remembers of its data, so that other rows are read in the same way."""

from typing import Any

from PIL.Image import Resampling
from torch import nn

from brinkline.inputs.images.framing import Framing
from brinkline.inputs.rejection import declared_reject
from brinkline.inputs.tensors import Data

_NAMES = ("class_names", "feature_names")


def declarations(data: Data, architecture: nn.Module | None) -> dict[str, Any]:
    """As JSON can hold them."""
    declared: dict[str, Any] = {
        kind: [str(name) for name in names] for kind in _NAMES if (names := getattr(data, kind))
    }
    if isinstance(framing := getattr(data.x, "framing", None), Framing):
        declared["framing"] = [framing.resize, framing.crop, framing.resample.name]
    if (reject := declared_reject(architecture)) is not None:
        declared["reject_class"] = int(reject)
    return declared


def declare(model: nn.Module, declared: dict[str, Any]) -> nn.Module:
    attributes: dict[str, Any] = {kind: list(declared[kind]) for kind in _NAMES if kind in declared}
    if "framing" in declared:
        *sizes, resample = declared["framing"]
        resize, crop = (tuple(size) if isinstance(size, list) else size for size in sizes)
        attributes["framing"] = Framing(resize, crop, Resampling[resample])
    if "reject_class" in declared and declared_reject(model) is None:
        attributes["reject_class"] = int(declared["reject_class"])
    vars(model).update(attributes)
    return model
