"""The Linf attack: minimise c f plus the parts of the change that exceed tau, and lower tau."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from brinkline.attacks.carlini_wagner.boxes import BoxName
from brinkline.attacks.carlini_wagner.descent import (
    TINY,
    Descending,
    Descent,
    FastDescent,
    filled,
    height,
    span,
    widest,
)
from brinkline.core.norms import LINF, MANHATTAN, clip
from brinkline.core.rows import per_row
from brinkline.search.annealed import falling
from brinkline.search.rule import Batch, Seen


@dataclass
class _Tightening(Descending):
    c: Tensor
    tau: Tensor


@dataclass
class PaperLinf(Descent[_Tightening]):
    """Double c until a round is solved; then lower tau by a tenth, and go on from that point."""

    steps: int = 1000
    rate: float = 0.005
    box: BoxName = "tanh"
    first_c: float = 1e-5

    def start(self, batch: Batch, given: Tensor | None) -> _Tightening:
        c, tau = filled(batch, self.first_c), filled(batch, math.inf)
        return _Tightening(**self._fields(batch, given), c=c, tau=tau)

    def advance(self, state: _Tightening, batch: Batch, seen: Seen) -> Tensor:
        change = state.point - batch.region.origin
        excess = (change.abs() - per_row(state.tau, change)).clamp_min_(0)
        weight = self._weight(state.c, seen)
        solved = seen.fooled & (weight * seen.loss + MANHATTAN.size(excess) < 1e-4 * state.c)
        gradient = (seen.gradient * per_row(weight, change)).addcmul_(excess.sign_(), change.sign())
        self._descend(state, batch, gradient, self.rate * span(batch.region))
        failed = ~solved & (state.age >= self.steps)
        state.tau = torch.where(solved, 0.9 * state.tau.minimum(LINF.size(change)), state.tau)
        state.c = torch.where(failed, 2 * state.c, state.c)
        self._begin_round(state, solved | failed)
        return (failed & (state.c >= 20)) | (state.tau <= widest(batch.region) / 256)


@dataclass
class _Closing(Descending):
    tau: Tensor
    closest: Tensor  # the smallest distance that has fooled the model
    cooled: Tensor  # steps since it first did


@dataclass
class FastLinf(FastDescent[_Closing]):
    """Where c is small the penalty is a wall at tau, so clip to tau and descend on f alone.

    Tau moves at every step, inwards after a success and outwards after a failure, by a share
    that falls with the rate.
    """

    steps: int = 100
    rate: float = 0.5  # as a share of tau
    box: BoxName = "projected"
    momentum = 0.5

    def scout(self) -> Self:
        return replace(self, steps=min(self.steps, 16))

    def start(self, batch: Batch, given: Tensor | None) -> _Closing:
        fields = self._fields(batch, given)
        tau = LINF.size(fields["point"] - batch.region.origin)
        return _Closing(**fields, tau=tau, closest=filled(batch, math.inf), cooled=filled(batch, 0))

    def _progress(self, state: _Closing) -> Tensor:
        return state.cooled / self.steps

    def advance(self, state: _Closing, batch: Batch, seen: Seen) -> Tensor:
        region = batch.region
        distance = LINF.size(state.point - region.origin)
        state.closest = torch.where(seen.fooled, distance.minimum(state.closest), state.closest)
        found = state.closest.isfinite()
        state.cooled = state.cooled + found
        progress = self._progress(state)
        shift = falling(0.1, 0.002, progress)
        tau = torch.where(seen.fooled, distance * (1 - shift), state.tau * (1 + shift))
        state.tau = tau.minimum(state.closest)
        if not found.all():
            state.tau = torch.where(found, state.tau, self._widened(state, batch, seen, distance))
        tau = per_row(state.tau, state.point)
        rate = self.rate * falling(1, 0.15, progress)
        self._descend(state, batch, seen.gradient, per_row(rate, tau) * tau)
        self._move_to(state, batch, clip(state.point, region.origin - tau, region.origin + tau))
        return torch.where(found, state.cooled, state.age) >= self.steps

    def _widened(self, state: _Closing, batch: Batch, seen: Seen, distance: Tensor) -> Tensor:
        """Before the first success, tau also reaches to where a linear model would be fooled."""
        slope = MANHATTAN.size(batch.region.unblocked(seen.gradient, state.point)).clamp_min(TINY)
        most = widest(batch.region)
        # A flat start would make the estimate wild.
        reach = (height(seen, self.confidence) / slope).minimum(most / 20 + distance / 4)
        return state.tau.maximum(distance + reach).minimum(most)
