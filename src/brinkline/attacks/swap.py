"""An L0 search: push the values that promise most to their bounds, and choose again each step.

The promise comes from a running mean of the gradient, so a value that has stopped helping is
soon swapped for another. On a linear model the first choice is already the best.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.norms import L0, LINF, to_limits
from brinkline.core.rows import per_row
from brinkline.search.annealed import Annealed
from brinkline.search.rule import Batch, Seen, State

_TINY = 1e-30


@dataclass
class _Choice(State):
    pull: Tensor  # the running mean of the gradient, negated
    fall: Tensor  # per value, the change that reaches its lower bound
    rise: Tensor
    count: Tensor  # how many changes the point was allowed
    fewest: Tensor  # the fewest that have fooled the model


class Swap(Annealed[_Choice]):
    """`pace` is the newest gradient's weight in the mean.

    With a radius, it makes that many changes. With none, it makes more until the model is fooled,
    and from then on tries for fewer than its best.
    """

    def start(self, batch: Batch, given: Tensor | None) -> _Choice:
        region = batch.region
        point = region.origin if given is None else given
        count = region.distance(point)
        never = torch.full_like(count, torch.inf)
        return _Choice(point, torch.zeros_like(point), *region.room(), count, never)

    def advance(self, state: _Choice, batch: Batch, seen: Seen) -> Tensor:
        region, norm = batch.region, batch.region.threat.norm
        assert isinstance(norm, L0)
        steepest = LINF.size(seen.gradient).clamp_min_(_TINY)
        weight = torch.maximum(self.current_pace(batch), 1 / (batch.step + 1))
        state.pull.lerp_(
            seen.gradient / per_row(-steepest, state.pull), per_row(weight, state.pull)
        )
        move = to_limits(state.pull, state.fall, state.rise)
        worth = state.pull * move
        if region.threat.eps is None:
            totals = norm.totals(worth)
            _recount(state, seen, steepest * totals.amax(1), totals.shape[1])
        else:
            state.count = region.eps.expand_as(state.count)
        state.point = region.clip(norm.keep_best(move, worth, state.count).add_(region.origin))
        return self.is_last(batch) | (state.fewest <= 1)


def _recount(state: _Choice, seen: Seen, most_per_change: Tensor, limit: int) -> None:
    count = state.count
    needed = (seen.gap / most_per_change).to(count).nan_to_num_()
    state.fewest = torch.where(seen.fooled, torch.minimum(state.fewest, count), state.fewest)
    more = count + torch.minimum(needed.ceil().clamp_min(1), count + 3)
    spare = torch.minimum(-needed, count / 3).floor().clamp_min(0) * seen.fooled
    fewer = torch.minimum(state.fewest - 1, count - spare)
    # Having cut too deep, climb back towards the best.
    fewer = torch.where(seen.fooled, fewer, torch.minimum(state.fewest - 1, more))
    state.count = torch.where(state.fewest.isinf(), more, fewer).clamp(1, limit)
