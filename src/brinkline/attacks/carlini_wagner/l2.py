"""The L2 attack: minimise |change|^2 + c f, and bisect for the smallest c that succeeds."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from brinkline.attacks.carlini_wagner.boxes import BOXES, BoxName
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
from brinkline.core.norms import EUCLIDEAN, MANHATTAN
from brinkline.core.rows import per_row
from brinkline.search.annealed import falling
from brinkline.search.rule import Batch, Seen


@dataclass
class _Bisecting(Descending):
    c: Tensor
    too_low: Tensor  # the largest c that failed
    enough: Tensor  # the smallest c that succeeded
    succeeded: Tensor  # in this round
    rounds: Tensor

    @staticmethod
    def bracket(batch: Batch, c: float) -> dict[str, Tensor]:
        return {
            "c": filled(batch, c),
            "too_low": filled(batch, 0),
            "enough": filled(batch, math.inf),
            "succeeded": filled(batch, 0).bool(),
            "rounds": filled(batch, 0),
        }

    def bisect(self, over: Tensor, growth: float) -> None:
        """Choose the next c for the jobs whose round is over."""
        self.enough = torch.where(over & self.succeeded, self.c, self.enough)
        self.too_low = torch.where(over & ~self.succeeded, self.c, self.too_low)
        middle = (self.too_low + self.enough) / 2
        self.c = torch.where(over, torch.where(middle.isinf(), growth * self.c, middle), self.c)
        self.succeeded = self.succeeded & ~over


@dataclass
class _Restarting(_Bisecting):
    home: Tensor
    checked_loss: Tensor


@dataclass
class PaperL2(Descent[_Restarting]):
    """Every round starts afresh, and ends early once its loss stalls."""

    steps: int = 10_000
    rate: float = 0.01
    box: BoxName = "tanh"
    searches: int = 9
    first_c: float = 1e-3

    def start(self, batch: Batch, given: Tensor | None) -> _Restarting:
        fields = self._fields(batch, given) | _Bisecting.bracket(batch, self.first_c)
        return _Restarting(**fields, home=fields["point"], checked_loss=filled(batch, math.inf))

    def advance(self, state: _Restarting, batch: Batch, seen: Seen) -> Tensor:
        change, weight = state.point - batch.region.origin, self._weight(state.c, seen)
        state.succeeded = state.succeeded | seen.fooled
        loss = EUCLIDEAN.size(change).square() + weight * seen.loss.to(change)
        due = state.age % max(self.steps // 10, 1) == 0
        stalled = due & (loss > state.checked_loss - 1e-4 * state.checked_loss.abs())
        state.checked_loss = torch.where(due, loss, state.checked_loss)
        self._descend(
            state, batch, l2_gradient(change, weight, seen), self.rate * span(batch.region)
        )
        over = stalled | (state.age >= self.steps)
        if over.any():
            state.bisect(over, growth=10)
            self._begin_round(state, over)
            again, home = per_row(over, change), BOXES[self.box].variable(state.home, batch.region)
            state.variable = torch.where(again, home, state.variable)
            state.point = torch.where(again, state.home, state.point)
            state.checked_loss = state.checked_loss.masked_fill(over, math.inf)
            state.rounds = state.rounds + over
        return state.rounds >= self.searches


@dataclass
class _Cooling(_Bisecting):
    scale: Tensor  # how far a value that matters has to move


@dataclass
class FastL2(FastDescent[_Cooling]):
    """Short rounds, each from where the last ended, while the rate falls.

    c is counted in units of the c that a linear model with the present gradient would need. So
    the bisection starts close, and neither the size of the logits nor that of the data matters.
    """

    steps: int = 10
    rate: float = 0.4  # as a share of the scale
    box: BoxName = "projected"
    searches: int = 10
    drift = 1.2  # the point moves on, so old verdicts on c fade

    def scout(self) -> Self:
        return replace(self, steps=min(self.steps, 5), searches=min(self.searches, 4))

    def start(self, batch: Batch, given: Tensor | None) -> _Cooling:
        fields = self._fields(batch, given) | _Bisecting.bracket(batch, c=2)
        return _Cooling(**fields, scale=filled(batch, 0))

    def _progress(self, state: _Cooling) -> Tensor:
        return (state.rounds + state.age / self.steps) / self.searches * state.enough.isfinite()

    def advance(self, state: _Cooling, batch: Batch, seen: Seen) -> Tensor:
        change = state.point - batch.region.origin
        downhill = batch.region.unblocked(seen.gradient, state.point)
        slope = EUCLIDEAN.size(downhill).clamp_min(TINY)
        reach = EUCLIDEAN.size(change) + height(seen, self.confidence) / slope
        if (batch.step == 0).any():
            scale = (reach * _typical(downhill) / slope).minimum(widest(batch.region) / 2)
            state.scale = torch.where(batch.step == 0, scale, state.scale)
        # At the nearest point of a plane, the pulls of the change and of f balance where c is 1.
        # Both are divided by the reach, or one flat spot would swamp Adam's second moment.
        pull = change / per_row(reach.clamp_min(TINY), change)
        gradient = pull.addcmul_(seen.gradient, per_row(state.c / slope * ~seen.fooled, change))
        rate = self.rate * state.scale * falling(1, 0.03, self._progress(state))
        # A round may begin beyond the boundary, which says nothing about its c.
        state.succeeded = state.succeeded | (seen.fooled & (2 * state.age >= self.steps - 1))
        self._descend(state, batch, gradient, per_row(rate, change))
        over = state.age >= self.steps
        if over.any():
            self._next_round(state, batch, over, _typical(change))
        hopeless = state.enough.isinf() & (batch.step + 1 >= self.steps * self.searches)
        return hopeless | (state.rounds >= self.searches)

    def _next_round(self, state: _Cooling, batch: Batch, over: Tensor, moved: Tensor) -> None:
        # Below 1, c could not even hold a point on the boundary.
        faded = (state.too_low / self.drift).clamp_min(1)
        state.too_low = torch.where(over, faded, state.too_low)
        state.enough = torch.where(over, state.enough * self.drift, state.enough)
        state.bisect(over, growth=2)
        found = state.enough.isfinite()
        scale = torch.where(found, moved, moved.maximum(2 * state.scale)).minimum(
            widest(batch.region) / 2
        )
        state.scale = torch.where(over, scale, state.scale)
        state.rounds = state.rounds + (over & found)
        state.age = state.age.masked_fill(over, 0)


def l2_gradient(change: Tensor, weight: Tensor, seen: Seen) -> Tensor:
    """Of |change|^2 + weight * f."""
    return (seen.gradient * per_row(weight, change)).add_(change, alpha=2)


def _typical(values: Tensor) -> Tensor:
    """The mean size of a row's values, each weighted by its size."""
    return EUCLIDEAN.size(values).square() / MANHATTAN.size(values).clamp_min(TINY)
