"""Random crops (Guo et al. 2018), and random resizing and padding (Xie et al. 2018).

Every row has a draw of its own.
"""

import math

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.defences.checks import check_batch
from brinkline.inputs.arguments import read_count


class RandomCrop(nn.Module):
    """A random square of `size` pixels, rescaled to the size of the image."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = read_count(size, "size")

    def forward(self, x: Tensor) -> Tensor:
        check_batch(x)
        if self.size > min(x.shape[2:]):
            raise InputError(f"a crop of {self.size} does not fit images of {tuple(x.shape[2:])}")
        return _resample(x, *(self._draw(x, side) for side in x.shape[2:]))

    def _draw(self, x: Tensor, side: int) -> Tensor:
        start = torch.arange(side - self.size + 1, device=x.device)[:, None]
        source = start + _source(torch.arange(side, device=x.device), self.size, side)
        return _weights(source, side)[torch.randint(len(start), (len(x),), device=x.device)]

    def extra_repr(self) -> str:
        return f"size={self.size}"


class CropRescale(nn.Module):
    """The log of a network's mean class probabilities over `crops` random crops."""

    def __init__(self, network: nn.Module, size: int = 90, crops: int = 30) -> None:
        super().__init__()
        self.crop, self.network, self.crops = RandomCrop(size), network, read_count(crops, "crops")

    def forward(self, x: Tensor) -> Tensor:
        votes = [self.network(self.crop(x)).log_softmax(1) for _ in range(self.crops)]
        return torch.stack(votes).logsumexp(0) - math.log(self.crops)

    def extra_repr(self) -> str:
        return f"crops={self.crops}"


class ResizePad(nn.Module):
    """Enlarges by 0 to `margin` - 1 pixels, then pads with zeros to `margin` more than at first."""

    def __init__(self, margin: int = 32) -> None:
        super().__init__()
        self.margin = read_count(margin, "margin")

    def forward(self, x: Tensor) -> Tensor:
        check_batch(x)
        growth = torch.randint(self.margin, (len(x), 1), device=x.device)
        return _resample(x, *(self._draw(growth, side) for side in x.shape[2:]))

    def _draw(self, growth: Tensor, side: int) -> Tensor:
        offset = torch.randint_like(growth, 1 << 31) % (self.margin - growth + 1)
        place = torch.arange(side + self.margin, device=growth.device) - offset
        inside = (place >= 0) & (place < side + growth)
        # A source of -1 is too far from every pixel to get any weight.
        return _weights(_source(place, side, side + growth).where(inside, -1), side)

    def extra_repr(self) -> str:
        return f"margin={self.margin}"


def _source(place: Tensor, before: int, after: Tensor | int) -> Tensor:
    """Where a pixel lies in the line that it was rescaled from, as in `F.interpolate`."""
    return ((place + 0.5) * before / after - 0.5).clamp(0, before - 1)


def _weights(source: Tensor, side: int) -> Tensor:
    """Linear interpolation as one (output, input) matrix a row."""
    return torch.relu(1 - (source[..., None] - torch.arange(side, device=source.device)).abs_())


def _resample(x: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Two batched products, which are much faster than `grid_sample`, above all backwards."""
    widened: Tensor = (x.flatten(1, 2) @ across.to(x).mT).unflatten(1, x.shape[1:3])
    return down.to(x)[:, None] @ widened
