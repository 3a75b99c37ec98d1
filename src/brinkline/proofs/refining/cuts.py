"""Planes above each ReLU that see its inputs one by one (Anderson et al. 2020).

The chord knows only the range of a ReLU's input, and is far above it in mid-range. But the worst
change is mostly a corner of the box, and at corners the ReLU's concave envelope is exact. A plane
that takes any share in 0..1 of each weight, raised until it clears both pieces, is sound; the
best shares give that envelope.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from brinkline.proofs.refining.reduced import Layer

_SOFTNESS = 0.02  # of the input's range: so close, both pieces count as holding the plane up


@dataclass
class Planes:
    matrix: Tensor
    transposed: Tensor
    offset: Tensor  # a column
    tilt: Tensor  # 1 where the rising piece holds the plane up, -1 where the flat one does


@dataclass
class Cuts:
    """For one layer, over the box of the variables before it."""

    layer: Layer
    middle: Tensor
    radius: Tensor

    @cached_property
    def swing(self) -> Tensor:
        """How far each entry can move its unit's input."""
        return self.layer.entries.abs() * self.layer.pattern.by_column(self.radius)

    @cached_property
    def total_swing(self) -> Tensor:
        return self.layer.pattern.row_sums(self.swing).clamp_min(1e-30)

    @cached_property
    def highest(self) -> Tensor:
        return self.layer.inputs(self.middle[:, None])[:, 0] + self.total_swing

    def chord(self) -> Tensor:
        """The shares that give the chord over the box."""
        slope = (self.highest / (2 * self.total_swing)).clamp(0, 1)
        return self.layer.pattern.by_row(slope).expand_as(self.swing).clone()

    def planes(self, shares: Tensor) -> Planes:
        pattern, entries = self.layer.pattern, shares * self.layer.entries
        matrix = pattern.matrix(entries)
        over_flat = pattern.row_sums(shares * self.swing)
        over_rising = self.highest - over_flat
        offset = torch.maximum(over_flat, over_rising) - matrix @ self.middle
        tilt = ((over_rising - over_flat) / (_SOFTNESS * self.total_swing)).clamp_(-1, 1)
        return Planes(matrix, pattern.transposed(entries), offset[:, None], tilt)

    def gradient(self, planes: Planes, weights: Tensor, variables: Tensor) -> Tensor:
        """By the shares, of the planes' heights at `variables` times `weights`, summed."""
        pattern, middle = self.layer.pattern, self.middle[:, None]
        moved = pattern.outer(weights, variables[: len(middle)] - middle).mul_(self.layer.entries)
        return moved.addcmul_(self.swing, pattern.by_row(planes.tilt * weights.sum(1)), value=-1)
