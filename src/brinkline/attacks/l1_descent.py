"""Projected descent of the margin in an L1 ball, cut exactly to the box."""

import torch
from torch import Tensor

from brinkline.core.norms import LINF, MANHATTAN
from brinkline.core.rows import indices, per_row
from brinkline.search.annealed import Annealed
from brinkline.search.rule import Batch, Seen, State


class L1Descent(Annealed[State]):
    """`pace` is how far the steepest value moves, in radii or its range if that is less.

    From the clean row, the first step goes straight to the optimum of the linearised model.
    """

    def start(self, batch: Batch, given: Tensor | None) -> State:
        return State(batch.region.origin if given is None else given)

    def advance(self, state: State, batch: Batch, seen: Seen) -> Tensor:
        region, threat = batch.region, batch.region.threat
        gradient = seen.gradient * region.eps
        slope = LINF.size(region.unblocked(gradient, state.point)).clamp_min_(1e-30)
        direction = (gradient / per_row(slope, gradient)).clamp_(-100, 100)
        widest = threat.relative(threat.upper - threat.lower).nan_to_num().max().clamp_max(1)
        length = per_row(self.current_pace(batch) * widest, direction) * region.eps
        clean = indices(region.distance(state.point) == 0)
        state.point = region.project(torch.addcmul(state.point, direction, length, value=-1))
        if len(clean):
            part, radius = region.take(clean), slope.new_ones(len(clean))
            change = MANHATTAN.best_within(
                -gradient[clean], radius, *map(threat.relative, part.room())
            )
            state.point[clean] = part.clip(torch.addcmul(part.origin, change, region.eps))
        return self.is_last(batch)
