"""The default evaluation's gradient search: momentum on a logit margin, with shrinking steps.

Only the direction of a gradient is used, and temperatures are relative to the spread of the
logits, so the search is the same however the logits are scaled or shifted.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.goal import ANY_CLASS, Goal
from brinkline.core.norms import EUCLIDEAN
from brinkline.core.rows import per_row
from brinkline.search.rule import Batch, Rule, Seen, State

_TEMPERATURE = 0.3
_SOFT_SHARE = 0.7  # of the steps; the rest all but follow the true gradient
_STRAY_SHARE = 0.55  # of the steps; by then a ball that was inflated has its true size


@dataclass
class Moving(State):
    velocity: Tensor
    first_gap: Tensor
    best_gap: Tensor
    length: Tensor
    softness: Tensor
    inflation: Tensor


@dataclass
class Descent(Rule[Moving]):
    """From the given point, or else from a random one on the edge of the ball.

    Each job draws its first step length and softness from the ranges, so that restarts differ.
    """

    steps: int
    lengths: tuple[float, float]  # in radii
    softnesses: tuple[float, float] | None = None  # None follows the true gradient
    momentum: float = 0.2
    # Half of the jobs start in an L2 ball up to this many radii larger, which then shrinks:
    # the way to a break often begins beyond a flat stretch.
    most_inflation: float = 0.0
    # From this step on, a job ends if its gap is large beside the progress that it has made.
    gives_up_from: int | None = None

    def start(self, batch: Batch, given: Tensor | None) -> Moving:
        region = batch.region
        if given is None:
            noise = randomness.uniform(batch.key, region.origin.shape[1:]).sub_(0.5)
            given = region.project(region.origin + region.steepest(noise.to(region.origin)))
        draws = randomness.uniform(randomness.derive(batch.key, 1), [3]).to(given)
        unknown = given.new_full((len(given),), torch.inf)
        return Moving(
            point=given,
            velocity=torch.zeros_like(given),
            first_gap=unknown,
            best_gap=unknown,
            length=_log_uniform(draws[:, 0], *self.lengths),
            softness=_log_uniform(draws[:, 1], *(self.softnesses or (1, 1))),
            inflation=self.most_inflation * draws[:, 2] * (draws[:, 2] > 0.5),
        )

    def softness(self, state: Moving, batch: Batch) -> Tensor | None:
        if self.softnesses is None:
            return None
        return state.softness * (1 - batch.step / (_SOFT_SHARE * self.steps)).clamp_min(0.03)

    def strays(self, state: Moving, batch: Batch) -> Tensor | None:
        if not self.most_inflation:
            return None
        return (self._ball(state, batch.step) > 1) & (batch.step > 0)

    def loss(self, state: Moving, batch: Batch, logits: Tensor) -> Tensor:
        return smooth_margin(batch.goal, batch.aim, self._remaining(batch).clamp_min(1e-3), logits)

    def advance(self, state: Moving, batch: Batch, seen: Seen) -> Tensor:
        state.velocity = EUCLIDEAN.steepest(seen.gradient).add_(state.velocity, alpha=self.momentum)
        direction = batch.region.steepest(state.velocity)
        length = per_row(state.length * self._remaining(batch), direction)
        moved = torch.addcmul(state.point, direction, length, value=-1)
        ball = self._ball(state, batch.step + 1) if self.most_inflation else 1.0
        state.point = batch.region.project(moved, ball)
        return (batch.step + 1 >= self.steps) | self._gives_up(state, batch, seen)

    def _gives_up(self, state: Moving, batch: Batch, seen: Seen) -> Tensor | bool:
        if self.gives_up_from is None:
            return False
        state.first_gap = torch.where(batch.step == 0, seen.gap, state.first_gap)
        state.best_gap = torch.fmin(state.best_gap, seen.gap)
        is_hopeless = state.best_gap >= self._to_come(state, batch)
        return (batch.step >= self.gives_up_from) & is_hopeless & seen.gap.isfinite()

    def _to_come(self, state: Moving, batch: Batch) -> Tensor:
        """Progress slows down: what is still to come shrinks about as one over the step."""
        return (state.first_gap - state.best_gap) * (self.steps / 4) / batch.step

    def _remaining(self, batch: Batch) -> Tensor:
        return (1 + torch.cos(math.pi / self.steps * batch.step)) / 2

    def _ball(self, state: Moving, step: Tensor) -> Tensor:
        return 1 + state.inflation * (1 - step / (_STRAY_SHARE * self.steps)).clamp_min(0)


def smooth_margin(goal: Goal, aim: Tensor, heat: Tensor | float, logits: Tensor) -> Tensor:
    """The margin, with each of its two maxima smoothed, the more so the higher the `heat`."""
    wanted, plain = goal.wanted, logits.detach()
    classes = torch.arange(logits.shape[1], device=logits.device)
    aimed = torch.where(aim[:, None] == ANY_CLASS, wanted, aim[:, None] == classes)
    spread = plain.nan_to_num(neginf=0).std(1).clamp_min(1e-20)
    temperature = _TEMPERATURE * spread * heat
    scaled = plain / temperature[:, None]
    defenders, rivals = (scaled.masked_fill(mask, -torch.inf) for mask in (wanted, ~aimed))
    return (logits * (defenders.softmax(1) - rivals.softmax(1))).sum(1)


def _log_uniform(draw: Tensor, least: float, most: float) -> Tensor:
    return least * torch.pow(most / least, draw)
