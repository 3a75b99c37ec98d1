"""The default evaluation's gradient search: momentum on a logit margin, with shrinking steps.

Only the direction of a gradient is used, and temperatures are relative to the spread of the
logits, so the search is the same however the logits are scaled or shifted.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.goal import ANY_CLASS
from brinkline.core.norms import EUCLIDEAN
from brinkline.core.rows import per_row
from brinkline.search.rule import Batch, Rule, Seen, State

# A step this many radii long ends, once projected, on the optimum of the linearised model.
_ALL_THE_WAY = 1e4
_SOFTNESS = (0.1, 1.0)
_SOFT_SHARE = 0.8  # of the steps; the rest follow the true gradient


@dataclass
class _Moving(State):
    velocity: Tensor
    first_gap: Tensor
    best_gap: Tensor
    softness: Tensor


@dataclass
class Descent(Rule[_Moving]):
    """From the given point, or else from a random one on the edge of the ball."""

    steps: int
    first_length: float  # in radii
    momentum: float = 0.6
    soft: bool = False

    def start(self, batch: Batch, given: Tensor | None) -> _Moving:
        region = batch.region
        if given is None:
            noise = randomness.uniform(batch.key, region.origin.shape[1:]).sub_(0.5)
            given = region.project(region.origin + region.steepest(noise.to(region.origin)))
        draw = randomness.uniform(randomness.derive(batch.key, 1), [1])[:, 0]
        softness = _SOFTNESS[0] * (_SOFTNESS[1] / _SOFTNESS[0]) ** draw
        unknown = given.new_full((len(given),), torch.inf)
        return _Moving(given, torch.zeros_like(given), unknown, unknown.clone(), softness)

    def softness(self, state: _Moving, batch: Batch) -> Tensor | None:
        if not self.soft:
            return None
        return state.softness * (1 - batch.step / (_SOFT_SHARE * self.steps)).clamp_min(0.02)

    def loss(self, state: _Moving, batch: Batch, logits: Tensor) -> Tensor:
        """The margin, with each of its two maxima smoothed, less so as the search goes on."""
        wanted, plain = batch.goal.wanted, logits.detach()
        classes = torch.arange(logits.shape[1], device=logits.device)
        aimed = torch.where(batch.aim[:, None] == ANY_CLASS, wanted, batch.aim[:, None] == classes)
        spread = plain.nan_to_num(neginf=0).std(1, keepdim=True).clamp_min(1e-30)
        scaled = plain / (0.3 * spread * self._remaining(batch).clamp_min(1e-3)[:, None])
        defenders, rivals = (scaled.masked_fill(~mask, -torch.inf) for mask in (~wanted, aimed))
        return (logits * (defenders.softmax(1) - rivals.softmax(1))).sum(1)

    def advance(self, state: _Moving, batch: Batch, seen: Seen) -> Tensor:
        state.first_gap = torch.where(batch.step == 0, seen.gap, state.first_gap)
        state.best_gap = torch.fmin(state.best_gap, seen.gap)
        state.velocity = EUCLIDEAN.steepest(seen.gradient).add_(state.velocity, alpha=self.momentum)
        direction = batch.region.steepest(state.velocity)
        length = per_row(self._length(batch), direction)
        state.point = batch.region.project(torch.addcmul(state.point, direction, length, value=-1))
        return batch.step + 1 >= self.steps

    def _remaining(self, batch: Batch) -> Tensor:
        return (1 + torch.cos(math.pi / self.steps * batch.step)) / 2

    def _length(self, batch: Batch) -> Tensor:
        return self.first_length * self._remaining(batch)


class Scout(Descent):
    """From the clean row. Gives up once the gap left is large beside the progress made."""

    def start(self, batch: Batch, given: Tensor | None) -> _Moving:
        return super().start(batch, batch.region.origin)

    def advance(self, state: _Moving, batch: Batch, seen: Seen) -> Tensor:
        finished = super().advance(state, batch, seen)
        hopeless = state.best_gap * batch.step >= state.first_gap - state.best_gap
        return finished | (hopeless & (batch.step > 0))

    def _length(self, batch: Batch) -> Tensor:
        return super()._length(batch).masked_fill(batch.step == 0, _ALL_THE_WAY)
