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
        height, width = resized = self._resized((image.height, image.width))
        tall, wide = self.crop or resized
        top, left = self._margin(height, tall), self._margin(width, wide)
        image = image.resize((width, height), self.resample)
        return to_levels(image.crop((left, top, left + wide, top + tall)))

    def smooth(self, x: Tensor) -> Tensor:
        """`view` for a batch in 0..1, without its rounding."""
        size = x.shape[2], x.shape[3]
        resized = self._resized(size)
        sides = zip(size, resized, self.crop or resized, strict=True)
        down, across = (
            _weights(own, length, self._margin(length, kept), kept, self.resample).to(x)
            for own, length, kept in sides
        )
        return (down @ x @ across.T).clamp(0, 1)

    def __call__(self, x: Tensor) -> Tensor:
        """Exactly `view` for rows that are 8-bit images, and smooth between them."""
        smooth, levels = self.smooth(x), x.detach() * 255
        whole = levels.round()
        are_images = levels.sub_(whole).abs_().flatten(1).amax(1) < 1e-3
        exact = smooth.detach().clone()
        for row in are_images.nonzero().flatten().tolist():
            exact[row] = self.view(to_image(whole[row].clamp_(0, 255).byte())).to(exact) / 255
        return graft(exact, smooth)

    def __str__(self) -> str:
        steps = []
        if isinstance(self.resize, int):
            steps.append(f"resized to {self.resize} on the shorter side")
        elif self.resize is not None:
            steps.append("resized to {1}x{0}".format(*self.resize))
        if self.crop is not None:
            steps.append("cropped to the central {1}x{0}".format(*self.crop))
        return " and ".join(steps)

    def _resized(self, size: Size) -> Size:
        if not isinstance(self.resize, int):
            return self.resize or size
        short, long = sorted(size)
        sides = self.resize, int(self.resize * long / short)
        return sides if size[0] <= size[1] else sides[::-1]

    def _margin(self, length: int, kept: int) -> int:
        return self.rounding((length - kept) / 2)


@lru_cache(maxsize=4)
def _weights(length: int, resized: int, top: int, kept: int, resample: Image.Resampling) -> Tensor:
    """The resize and crop of one axis as a matrix, read off from what Pillow does to each pixel."""
    each = Image.fromarray(np.eye(length, dtype=np.float32)).resize((length, resized), resample)
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(each.crop((0, top, length, top + kept))))
