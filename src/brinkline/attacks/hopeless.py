"""BIM and PGD, with an early end in Linf for jobs whose last steps plainly cannot close the gap."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.attacks.projected import CROSSING, ProjectedGradient
from brinkline.core.norms import LINF, dot
from brinkline.core.region import Region
from brinkline.search.rule import Batch, Rule, Seen, State

_OPTIMISM = 4  # each step to come may gain this many times what the best so far promised


@dataclass
class _Progress(State):
    lowest_gap: Tensor
    best_gain: Tensor  # the most that a step has promised, by its gradient


@dataclass
class UntilHopeless(Rule[_Progress]):
    """The steps are those of `plain`. No job ends early once any margin is seen to jump."""

    plain: ProjectedGradient
    has_jumped: Tensor | bool = False
    ends_on_fresh_point = True

    def start(self, batch: Batch, given: Tensor | None) -> _Progress:
        """Without a random start, `given` is the gradient at the clean rows, for the first step."""
        point = self.plain.start(batch, None).point
        unknown = point.new_full((len(point),), torch.inf)
        state = _Progress(point, unknown, torch.zeros_like(unknown))
        if given is not None:
            self._step(state, batch.region, given)
        return state

    def loss(self, state: _Progress, batch: Batch, logits: Tensor) -> Tensor:
        return self.plain.loss(state, batch, logits)

    def advance(self, state: _Progress, batch: Batch, seen: Seen) -> Tensor:
        plain, region = self.plain, batch.region
        self._step(state, region, seen.gradient)
        taken = batch.step + int(not plain.random_start)  # before this step
        left = plain.steps - taken
        hoped = _OPTIMISM * state.best_gain * left
        fall = (state.lowest_gap - seen.gap).nan_to_num_(0, 0)
        self.has_jumped = (fall > hoped).any() | self.has_jumped
        state.lowest_gap = state.lowest_gap.minimum(seen.gap)
        # Until the steps have reached the edge of the ball, a unit may yet wake up.
        # In L2 they roam along that edge, and even the last may land in a deeper basin.
        is_late = (taken >= left) & (region.threat.norm is LINF)
        if plain.step_size is not None:
            is_late &= taken * plain.step_size >= CROSSING / 2 * region.eps.max()
        return (left <= 1) | (is_late & ~self.has_jumped & (state.lowest_gap > hoped))

    def _step(self, state: _Progress, region: Region, gradient: Tensor) -> None:
        moved = self.plain.step(region, state.point, gradient)
        state.best_gain = state.best_gain.maximum(dot(gradient, state.point - moved))
        state.point = moved
