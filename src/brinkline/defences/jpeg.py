"""JPEG compression (Dziugaite et al. 2016; Guo et al. 2018)."""

import io

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.defences.checks import check_batch
from brinkline.inputs.arguments import read_count


class JPEG(nn.Module):
    """A trip through Pillow's codec. Three channels are RGB; others are each a grey image."""

    def __init__(self, quality: int = 75) -> None:
        super().__init__()
        self.quality = read_count(quality, "quality")
        if self.quality > 100:
            raise InputError(f"quality must be at most 100, not {quality!r}")

    def forward(self, x: Tensor) -> Tensor:
        check_batch(x)
        levels = (x.detach().float() * 255).round().clamp(0, 255).byte().cpu()
        pixels = levels.permute(0, 2, 3, 1) if x.shape[1] == 3 else levels.flatten(0, 1)
        decoded = np.empty(pixels.shape, np.uint8)
        for row, image in enumerate(pixels.contiguous().numpy()):
            decoded[row] = self._compress(image)
        levels = torch.from_numpy(decoded)
        levels = levels.permute(0, 3, 1, 2).contiguous() if x.shape[1] == 3 else levels
        return levels.view(x.shape).to(x) / 255

    def _compress(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=self.quality)
        return np.asarray(Image.open(file, formats=["JPEG"]))

    def extra_repr(self) -> str:
        return f"quality={self.quality}"
