"""The paper's three ways to stay in the box. Adam moves a variable, which stands for a point."""

from typing import Literal

import torch
from torch import Tensor

from brinkline.core.region import Region

BoxName = Literal["projected", "clipped", "tanh"]


class Projected:
    """Clip the variable after each step."""

    def variable(self, point: Tensor, region: Region) -> Tensor:
        return point

    def settle(self, variable: Tensor, region: Region) -> tuple[Tensor, Tensor]:
        """The variable to carry on from, and its point."""
        point = region.clip(variable)
        return point, point

    def pull_back(self, gradient: Tensor, variable: Tensor, region: Region) -> Tensor:
        """A gradient with respect to the point, as one with respect to the variable."""
        return gradient


class Clipped(Projected):
    """Clip only what the model sees. A value that leaves the box gets no gradient, and sticks."""

    def settle(self, variable: Tensor, region: Region) -> tuple[Tensor, Tensor]:
        return variable, region.clip(variable)

    def pull_back(self, gradient: Tensor, variable: Tensor, region: Region) -> Tensor:
        return gradient * (region.clip(variable) == variable)


class Tanh(Projected):
    """x = (tanh(w) + 1) / 2, stretched to the box. The variable is w times the box's width."""

    _SHORT_OF_INFINITY = 0.999999

    def variable(self, point: Tensor, region: Region) -> Tensor:
        width = _width(region)
        centred = (2 * (point - region.lower) / width - 1).clamp_(-1, 1)
        return centred.mul_(self._SHORT_OF_INFINITY).atanh_().mul_(width)

    def settle(self, variable: Tensor, region: Region) -> tuple[Tensor, Tensor]:
        width = _width(region)
        share = (variable / width).mul_(2).sigmoid_()  # equals (tanh(w) + 1) / 2, and is faster
        return variable, region.clip(torch.addcmul(region.lower, share, width))

    def pull_back(self, gradient: Tensor, variable: Tensor, region: Region) -> Tensor:
        # The slope is even in w, and float32 resolves the sigmoid only on its lower side.
        share = (variable / _width(region)).abs_().mul_(-2).sigmoid_()
        return (1 - share).mul_(share).mul_(gradient).mul_(2)


def _width(region: Region) -> Tensor:
    threat = region.threat
    width = threat.upper - threat.lower if threat.eps is None else region.upper - region.lower
    return width.clamp_min(torch.finfo(width.dtype).tiny)


BOXES: dict[BoxName, Projected] = {"projected": Projected(), "clipped": Clipped(), "tanh": Tanh()}
