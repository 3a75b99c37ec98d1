"""After FMN (Pintor et al. 2021): descend the margin, and project onto a ball that follows it.

The paper moves the radius by a fixed share each step. Here it takes Newton's step to the
boundary, and steps are measured in radii, so tens of steps do the work of its thousand and no
setting depends on the scale of the data or the logits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.goal import rounding_noise
from brinkline.core.norms import LINF, MANHATTAN
from brinkline.core.region import Region
from brinkline.core.rows import per_row
from brinkline.search.annealed import Annealed
from brinkline.search.rule import Batch, Seen, State

# How far past the boundary to aim, as a share of the step's length.
_OVERSHOOT = 0.02
# Where the margin is flat, Newton's step is far too long. These cap it.
_FIRST_SHARE_OF_BOX, _MOST_SHRINKING, _MOST_GROWTH = 1 / 8, 0.4, 1.0
_TINY = 1e-30


@dataclass
class _Walk(State):
    usual: Tensor  # in Linf, each value's running mean size of gradient
    mean: Tensor  # of the gradients, with momentum


@dataclass
class Fmn(Annealed[_Walk]):
    """`pace` is the length of a step, in radii."""

    momentum: float = 0.0  # a mean of the gradients runs along a ridge, where one would cross it

    def start(self, batch: Batch, given: Tensor | None) -> _Walk:
        point = batch.region.origin if given is None else given
        usual = point if batch.region.threat.norm is LINF else batch.step
        mean = point if self.momentum else batch.step
        return _Walk(point, torch.zeros_like(usual), torch.zeros_like(mean))

    def advance(self, state: _Walk, batch: Batch, seen: Seen) -> Tensor:
        region, pace, gradient = batch.region, self.current_pace(batch), seen.gradient
        if self.momentum:
            gradient = _add_to_mean(state.mean, gradient, batch, memory=self.momentum)
        norm, origin = region.threat.norm, region.origin
        change = state.point - origin
        size = norm.size(change)
        slope = norm.slope(region.unblocked(gradient, state.point)).clamp_min_(_TINY)
        to_boundary = ((seen.gap + 2 * rounding_noise(seen.logits)) / slope).to(size).nan_to_num_()
        radius = _next_radius(region, size * (1 + _OVERSHOOT * pace), to_boundary)

        length = pace * radius
        if norm is MANHATTAN:
            # The steepest value takes the whole length, and cannot use more than its range.
            length = torch.minimum(length, pace * region.threat.widest)
        length += (radius - size).clamp_min_(0)
        if norm is LINF:
            # A plain sign would forget how large the gradient is on each side of a ridge.
            usual = _add_to_mean(state.usual, gradient.abs(), batch, memory=0.9)
            direction = gradient / (usual + _TINY)
        else:
            # Blocked values may be far steeper than those that set the slope.
            direction = (gradient / per_row(slope, change)).clamp_(-100, 100)
        change.addcmul_(direction, per_row(length, change), value=-1)
        change = norm.project(change, radius, region.lower - origin, region.upper - origin)
        state.point = region.clip(change.add_(origin))
        return self.is_last(batch)


def _add_to_mean(mean: Tensor, newest: Tensor, batch: Batch, memory: float) -> Tensor:
    """In place. The first few values all count alike."""
    weight = (1 / (batch.step + 1)).clamp_min_(1 - memory).to(mean)
    return mean.lerp_(newest, per_row(weight, mean))


def _next_radius(region: Region, size: Tensor, to_boundary: Tensor) -> Tensor:
    radius = size + to_boundary.clamp(-_MOST_SHRINKING * size, _MOST_GROWTH * size)
    if size.all():
        return radius
    first = to_boundary.abs().clamp_max(_FIRST_SHARE_OF_BOX * region.reach())
    return torch.where(size > 0, radius, first)
