"""The L0 attack: solve on the free pixels, freeze those that did least, and solve again."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from brinkline.attacks.carlini_wagner.boxes import BoxName
from brinkline.attacks.carlini_wagner.descent import (
    Descending,
    Descent,
    FastDescent,
    filled,
    span,
)
from brinkline.attacks.carlini_wagner.l2 import l2_gradient
from brinkline.core.norms import L0
from brinkline.core.rows import indices, per_row
from brinkline.search.rule import Batch, Seen

_FIRST_FROZEN_SHARE = 0.4  # halved by each failure
_THAWED_SHARE = 0.15
_FEW_PIXELS = 50


@dataclass
class _Masked(Descending):
    free: Tensor  # shaped like the points: 1 where a value may change, 0 where it is frozen


@dataclass
class _Freezing(_Masked):
    c: Tensor


@dataclass
class PaperL0(Descent[_Freezing]):
    """Run the L2 objective until it succeeds, doubling c after each round that does not."""

    steps: int = 1000
    rate: float = 0.01
    box: BoxName = "tanh"
    first_c: float = 1e-3

    def start(self, batch: Batch, given: Tensor | None) -> _Freezing:
        free = torch.ones_like(batch.region.origin)
        return _Freezing(**self._fields(batch, given), free=free, c=filled(batch, self.first_c))

    def advance(self, state: _Freezing, batch: Batch, seen: Seen) -> Tensor:
        origin = batch.region.origin
        change = state.point - origin
        # A round ends on its first success, so the hinge is never reached.
        gradient = l2_gradient(change, state.c, seen)
        self._descend(state, batch, gradient * state.free, self.rate * span(batch.region))
        failed = ~seen.fooled & (state.age >= self.steps)
        state.c = torch.where(failed, 2 * state.c, state.c)
        self._begin_round(state, seen.fooled | failed)
        solved = indices(seen.fooled)
        if len(solved):
            state.free[solved] = self._survivors(_counter(batch), change[solved], gradient[solved])
        state.point = torch.lerp(origin, state.point, state.free)
        return (failed & (state.c >= 2e6)) | (seen.fooled & (_counter(batch).size(state.free) == 0))

    def _survivors(self, norm: L0, change: Tensor, gradient: Tensor) -> Tensor:
        """Freeze the lowest scores: up to the first above 0.01, or 0.3 sqrt(pixels changed)."""
        score = norm.totals(change).abs_() * norm.totals(gradient.abs())
        moved = norm.totals(change.abs()) > 0
        changed, slight = moved.sum(1), (moved & (score <= 0.01)).sum(1)
        frozen = (slight + 1).minimum((0.3 * changed.sqrt()).ceil())
        worth = torch.zeros_like(change)
        norm.groups(worth)[:, 0] = score.masked_fill_(~moved, -math.inf)
        return norm.keep_best(torch.ones_like(change), worth, changed - frozen)


@dataclass
class _Thawing(_Masked):
    fewest: Tensor  # pixels in the sparsest success
    failures: Tensor


@dataclass
class FastL0(FastDescent[_Thawing]):
    """Only the count matters, so descend on f alone, in long steps, and freeze many at a time.

    A failed round thaws the frozen pixels that promise most, and later rounds freeze fewer.
    """

    steps: int = 8
    rate: float = 0.3
    box: BoxName = "projected"
    searches: int = 10  # the failed rounds that end the search
    last_softness = 0.05

    def scout(self) -> Self:
        return replace(self, steps=min(self.steps, 4), searches=min(self.searches, 2))

    def start(self, batch: Batch, given: Tensor | None) -> _Thawing:
        return _Thawing(
            **self._fields(batch, given),
            free=torch.ones_like(batch.region.origin),
            fewest=filled(batch, math.inf),
            failures=filled(batch, 0),
        )

    def _progress(self, state: _Thawing) -> Tensor:
        return state.failures / self.searches

    def advance(self, state: _Thawing, batch: Batch, seen: Seen) -> Tensor:
        origin, norm = batch.region.origin, _counter(batch)
        probed = state.point
        free_count = norm.size(state.free)
        # Many pixels have to move only a little each.
        rate = per_row(self.rate * (_FEW_PIXELS / free_count).sqrt().clamp_max(1), origin)
        self._descend(state, batch, seen.gradient, rate * span(batch.region))
        failed = ~seen.fooled & (state.age >= self.steps)
        state.failures = state.failures + failed
        state.age = state.age.masked_fill(seen.fooled | failed, 0)
        solved, stuck = indices(seen.fooled), indices(failed & state.fewest.isfinite())
        if len(solved):
            changed = norm.size(probed[solved] - origin[solved])
            state.fewest[solved] = changed.minimum(state.fewest[solved])
            frozen = (_FIRST_FROZEN_SHARE * 0.5 ** state.failures[solved] * changed).ceil()
            gain = (origin[solved] - state.point[solved]) * seen.gradient[solved]
            state.free[solved] = _best(
                norm, gain, state.free[solved], changed - frozen.clamp_min(1)
            )
        if len(stuck):
            region, gradient = batch.region.take(stuck), seen.gradient[stuck]
            farthest = region.clip(region.origin - gradient.sign() * span(region))
            promise = (region.origin - farthest) * gradient
            # The count varies, so that the search does not go round in a circle.
            count = (_THAWED_SHARE * free_count[stuck]).ceil() + state.failures[stuck] % 3
            state.free[stuck] += _best(norm, promise, 1 - state.free[stuck], count)
        self._move_to(state, batch, torch.lerp(origin, state.point, state.free))
        return (state.failures >= self.searches) | (state.fewest <= 1)


def _best(norm: L0, worth: Tensor, among: Tensor, count: Tensor) -> Tensor:
    """A mask of the `count` pixels in the mask `among` that are worth most."""
    return norm.keep_best(among, worth.masked_fill(among == 0, -math.inf), count)


def _counter(batch: Batch) -> L0:
    norm = batch.region.threat.norm
    assert isinstance(norm, L0)
    return norm
