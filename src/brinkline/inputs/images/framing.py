"""The resize and centre crop between a photo and a model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from brinkline.core.graft import graft
from brinkline.inputs.images.files import to_image, to_levels

Size = tuple[int, int]  # height, width

_ALIKE = 2  # levels: the mean difference between a library's pipeline and the smooth copy of it
_MOST_TRIED_SIDE = 512
_CACHED_VALUES = 1 << 17


@dataclass(frozen=True)
class Framing:
    """As torchvision's Resize and CenterCrop. One number for `resize` is the shorter side."""

    resize: int | Size | None = None
    crop: Size | None = None
    resample: Image.Resampling = Image.Resampling.BILINEAR
    own_view: Callable[[Image.Image], Tensor] | None = None  # a library's, in place of `view`
    rounding: Callable[[float], int] = round  # of the margins: transformers rounds down

    def view(self, image: Image.Image) -> Tensor:
        """The bytes that the model is shown, shaped (channels, height, width)."""
        if self.own_view is not None:
            return self.own_view(image)
        height, width = resized = self.resized((image.height, image.width))
        tall, wide = self.crop or resized
        top, left = self._margin(height, tall), self._margin(width, wide)
        image = image.resize((width, height), self.resample)
        return to_levels(image.crop((left, top, left + wide, top + tall)))

    def smooth(self, x: Tensor) -> Tensor:
        """`view` for a batch in 0..1, without its rounding."""
        size = x.shape[2], x.shape[3]
        resized = self.resized(size)
        sides = zip(size, resized, self.crop or resized, strict=True)
        down, across = (
            _weights(own, length, self._margin(length, kept), kept, self.resample).to(x)
            for own, length, kept in sides
        )
        return (down @ (x @ across.T)).clamp(0, 1)

    def __call__(self, x: Tensor) -> Tensor:
        """Exactly `view` for rows that are 8-bit images, and smooth between them."""
        images = [as_levels(row) for row in x.detach()]
        views = [None if one is None else self.view(to_image(one)).to(x) / 255 for one in images]
        whole = [view for view in views if view is not None]
        if len(whole) == len(x) and not x.requires_grad:
            return torch.stack(whole)
        smooth = self.smooth(x)
        rows = [row if view is None else view for row, view in zip(smooth, views, strict=True)]
        return graft(torch.stack(rows), smooth)

    def is_followed(self, size: Size, channels: int) -> bool:
        """Whether `smooth` does to images of this shape what `view` does."""
        share = min(_MOST_TRIED_SIDE / max(size), 1)
        height, width = (max(round(side * share), 1) for side in size)
        return self.own_view is None or _agree(self, (height, width), channels)

    def __str__(self) -> str:
        steps = []
        if isinstance(self.resize, int):
            steps.append(f"resized to {self.resize} on the shorter side")
        elif self.resize is not None:
            steps.append("resized to {1}x{0}".format(*self.resize))
        if self.crop is not None:
            steps.append("cropped to the central {1}x{0}".format(*self.crop))
        return " and ".join(steps)

    def resized(self, size: Size) -> Size:
        if not isinstance(self.resize, int):
            return self.resize or size
        short, long = sorted(size)
        sides = self.resize, int(self.resize * long / short)
        return sides if size[0] <= size[1] else sides[::-1]

    def _margin(self, length: int, kept: int) -> int:
        return self.rounding((length - kept) / 2)


def as_levels(row: Tensor) -> Tensor | None:
    """The 8-bit image that `row` is, if it is one. In pieces, since photos are large."""
    values = row.reshape(-1)
    levels = torch.empty_like(values, dtype=torch.uint8)
    for given, held in zip(values.split(_CACHED_VALUES), levels.split(_CACHED_VALUES), strict=True):
        scaled = given * 255
        whole = scaled.round().clamp_(0, 255)
        if not scaled.sub_(whole).abs_().max() < 1e-3:
            return None
        held.copy_(whole)
    return levels.view(row.shape)


@lru_cache(maxsize=64)
def _agree(framing: Framing, size: Size, channels: int) -> bool:
    """Tried on blotches, which show any zoom or shift."""
    noise = np.random.default_rng(0).integers(256, size=(channels, 8, 8), dtype=np.uint8)
    image = to_image(torch.from_numpy(noise)).resize(size[::-1], Image.Resampling.BILINEAR)
    seen, ours = framing.view(image), framing.smooth(to_levels(image)[None] / 255)[0] * 255
    return seen.shape == ours.shape and bool((seen - ours).abs().mean() < _ALIKE)


@lru_cache(maxsize=8)
def _weights(length: int, resized: int, top: int, kept: int, resample: Image.Resampling) -> Tensor:
    """The resize and crop of one axis as a matrix, read off from what Pillow does to each pixel."""
    each = Image.fromarray(np.eye(length, dtype=np.float32)).resize((length, resized), resample)
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(each.crop((0, top, length, top + kept))))
