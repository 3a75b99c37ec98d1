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

_FIRST_FROZEN_SHARE = 0.4
_CAUTION = 0.7  # each failure shrinks the frozen share by this
_THAWED_SHARE = 0.15
_FEW_PIXELS = 50
_SOFT_FAILURES = 12  # after this many, the gradients are as sharp as they get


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
    misses: Tensor  # failures since the sparsest success
    to_beat: Tensor  # a shortfall below this shows that the round is getting somewhere


@dataclass
class FastL0(FastDescent[_Thawing]):
    """Only the count matters, so descend on f alone, in long steps, and freeze many at a time.

    A failed round thaws the frozen pixels that promise most, and later rounds freeze fewer.
    """

    steps: int = 3  # without progress, before a round fails
    rate: float = 0.3
    box: BoxName = "projected"
    searches: int = 6  # failed rounds in a row that end the search
    last_softness = 0.05

    def scout(self) -> Self:
        return replace(self, steps=min(self.steps, 2), searches=min(self.searches, 2))

    def start(self, batch: Batch, given: Tensor | None) -> _Thawing:
        return _Thawing(
            **self._fields(batch, given),
            free=torch.ones_like(batch.region.origin),
            fewest=filled(batch, math.inf),
            failures=filled(batch, 0),
            misses=filled(batch, 0),
            to_beat=filled(batch, math.inf),
        )

    def _progress(self, state: _Thawing) -> Tensor:
        return (state.failures / _SOFT_FAILURES).clamp_max(1)

    def advance(self, state: _Thawing, batch: Batch, seen: Seen) -> Tensor:
        origin, norm, probed = batch.region.origin, _counter(batch), state.point
        # Many pixels have to move only a little each.
        rate = self.rate * (_FEW_PIXELS / norm.size(state.free)).sqrt().clamp_max(1)
        self._descend(state, batch, seen.gradient, per_row(rate, origin) * span(batch.region))
        failed = self._has_stalled(state, seen)
        state.failures, state.misses = state.failures + failed, state.misses + failed
        solved, stuck = indices(seen.fooled), indices(failed & state.fewest.isfinite())
        if len(solved):
            changed = norm.size(probed[solved] - origin[solved])
            state.misses[solved] *= changed >= state.fewest[solved]
            state.fewest[solved] = changed.minimum(state.fewest[solved])
            share = _FIRST_FROZEN_SHARE * _CAUTION ** state.failures[solved]
            kept = changed - (share * changed).ceil().clamp_min(1)
            gain = (origin[solved] - state.point[solved]) * seen.gradient[solved]
            state.free[solved] = _best(norm, gain, state.free[solved], kept)
        if len(stuck):
            region, gradient = batch.region.take(stuck), seen.gradient[stuck]
            farthest = region.clip(region.origin - gradient.sign() * span(region))
            promise, free = (region.origin - farthest) * gradient, state.free[stuck]
            # The count varies, so that the search does not go round in a circle.
            count = (_THAWED_SHARE * norm.size(free)).ceil() + state.failures[stuck] % 3
            state.free[stuck] = free + _best(norm, promise, 1 - free, count)
        self._move_to(state, batch, torch.lerp(origin, state.point, state.free))
        return (state.misses >= self.searches) | (state.fewest <= 1)

    def _has_stalled(self, state: _Thawing, seen: Seen) -> Tensor:
        """Which rounds fail now. One that succeeds or fails makes way for the next."""
        shortfall = (seen.gap + self.confidence).clamp_min(0)
        gained = shortfall < state.to_beat
        failed = ~seen.fooled & ~gained & (state.age >= self.steps)
        over = seen.fooled | failed
        state.to_beat = torch.where(gained, 0.9 * shortfall, state.to_beat).masked_fill(
            over, math.inf
        )
        state.age = state.age.masked_fill(gained | over, 0)
        return failed


def _best(norm: L0, worth: Tensor, among: Tensor, count: Tensor) -> Tensor:
    """A mask of the `count` pixels in the mask `among` that are worth most."""
    return norm.keep_best(among, worth.masked_fill(among == 0, -math.inf), count)


def _counter(batch: Batch) -> L0:
    norm = batch.region.threat.norm
    assert isinstance(norm, L0)
    return norm
