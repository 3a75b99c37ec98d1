"""The model as a query attack meets it: every answer is paid for from its row's budget."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.norms import clip
from brinkline.core.rows import group_records, indices, rank_in_group

# An example on the very boundary may not survive another batch size, so it is first tried a
# little further out. That of a random model fools only half of the draws, and needs much more.
_STRETCHES, _RANDOM_STRETCHES = (1.0003, 1.0), (1.03, 1.15, 1.5)
_ROUNDING = 1e-4  # of the radius
_CHUNK_VALUES = 1 << 19  # fewer pay for more calls, and more leave the processor's cache


@dataclass(frozen=True)
class Pool:
    """Rows to start from, and the class that the model is known or likely to give each."""

    x: Tensor
    classes: Tensor


class PaidJudge(Judge):
    """A view of `judge` that pays for each verdict, and declines those that a row cannot pay."""

    def __init__(self, judge: Judge, asked: Model, left: Tensor) -> None:
        vars(self).update(vars(judge))
        self.problem = replace(judge.problem, surrogate=asked)
        self.left, self.price = left, judge.problem.model.draws

    def submit(self, rows: Tensor, points: Tensor) -> Tensor:
        fools = torch.zeros_like(rows, dtype=torch.bool)
        paid = indices((rank_in_group(rows, rows) + 1) * self.price <= self.left[rows])
        if len(paid):
            rows = rows[paid]
            self.left.index_add_(0, rows, torch.full_like(rows, -self.price))
            fools[paid] = self.submit_once(rows, points[paid])
        return fools


class Oracle:
    """Answers questions about changes to the rows, and keeps each row's smallest that fools.

    A change is flat, and in units of the radius if there is one. It may lie outside the ball: a
    row is broken, and is asked about no more, once the judge accepts one inside.
    """

    def __init__(self, judge: Judge, queries: int, asked: Model | None = None) -> None:
        """`judge` has seen the clean rows. Searches call `asked`, by default the judge's model."""
        problem, threat = judge.problem, judge.problem.threat
        self.left = torch.full_like(problem.key, queries)
        self.judge = PaidJudge(judge, asked or problem.model, self.left)
        self.problem, self.norm, self.shape = self.judge.problem, threat.norm, problem.x.shape[1:]
        self.origin = problem.x.flatten(1)
        self.has_radius = threat.eps is not None
        self.radius, self.unit = 1.0, torch.ones_like(self.origin[0])
        if threat.eps is not None and threat.norm.counts:
            self.radius = float(threat.eps)
        elif threat.eps is not None:
            self.unit = threat.eps.to(self.origin).expand(self.shape).flatten()
        self._per_unit = torch.where(self.unit > 0, 1 / self.unit, 0)
        region = replace(threat, eps=None).around(problem.x)
        self._box = region.lower.flatten(1), region.upper.flatten(1)
        (least, lower), (upper, most) = (side.aminmax() for side in self._box)
        # Two numbers clip much faster than two for each value.
        self._plain_box = (float(least), float(most)) if least == lower and upper == most else None
        self.low, self.high = (self.as_change(room.flatten(1)) for room in region.room())
        self.moves = (self.low < self.high).any(0).view(self.shape)
        self.free_values = max(int(self.moves.sum()), 1)
        self.pool = Pool(problem.x, judge.clean_answer)
        self.sources: list[Model] = []  # other models, whose gradients may be a guide
        self.best = torch.zeros_like(self.origin)
        self.size = judge.distance.clone()
        if not self.has_radius:
            self.best = (judge.adversarial - problem.x).flatten(1)
        self.has_scores = False  # some answer has told more than a label
        self.is_random = problem.model.votes
        self.stops_early = self.has_radius
        self._stretches = _RANDOM_STRETCHES if self.is_random else _STRETCHES
        checks = 1 if self.has_radius else len(self._stretches)
        self._floor = torch.full_like(self.left, checks * self.judge.price)
        self._draws, self._first_margin = 0, 0.0

    def as_change(self, difference: Tensor) -> Tensor:
        """From the data's units."""
        return difference * self._per_unit if self.has_radius else difference

    def size_of(self, changes: Tensor) -> Tensor:
        return self.norm.size(changes.reshape(-1, *self.shape)).view(changes.shape[:-1])

    def spare(self) -> Tensor:
        """The queries that each row may still spend on searching; none if it is settled."""
        settled = self.judge.success if self.has_radius else self.size == 0
        return (self.left - self._floor).clamp_min_(0).masked_fill_(settled, 0)

    def started(self, cost: int = 1) -> Tensor:
        """The rows that have a change to improve on, and can spend `cost` queries."""
        return indices((self.spare() >= cost) & self.size.isfinite())

    def give_up(self, rows: Tensor) -> None:
        self.left[rows] = 0

    @contextmanager
    def stage(self, name: str, share: float = 1.0) -> Iterator[None]:
        """One method, which may spend this share of what each row has to spare."""
        floor = self._floor
        self._floor = floor + (self.spare() * (1 - share)).long()
        with self.judge.stage(name):
            yield
            self._floor = floor
            if not self.has_radius:
                self._settle()

    def key(self) -> Tensor:
        """A fresh random key, for draws that all rows share."""
        self._draws += 1
        return randomness.derive(self.problem.key[:1], self._draws)

    def keys(self, rows: Tensor) -> Tensor:
        self._draws += 1
        return randomness.derive(self.problem.key[rows], -self._draws)

    def chunks(self, count: int, each: int) -> Iterator[slice]:
        """Slices of `count` rows, small enough to hold `each` changes for every one."""
        size = max(_CHUNK_VALUES // (each * self.origin.shape[1]), 1)
        size = max(size, math.ceil(self.problem.model.meter.batch_size / each))
        size = math.ceil(count / max(round(count / size), 1))
        return (slice(first, first + size) for first in range(0, count, size))

    def fools(self, rows: Tensor, changes: Tensor) -> Tensor:
        """For one change to each row."""
        return self.ask(rows, changes[:, None])[:, 0] < 0

    def ask(self, rows: Tensor, changes: Tensor, keep: bool = True) -> Tensor:
        """The margins of `changes`, shaped (rows, tries, values); below 0 where they fool.

        A row that cannot pay for all of its tries is not asked, and gets inf. `keep=False` saves
        time on probes that cannot be any row's smallest change.
        """
        tries = changes.shape[1]
        paid = indices(self.spare()[rows] >= tries)
        if len(paid) < rows.numel() or len(paid) == 0:
            margins = changes.new_full(changes.shape[:2], torch.inf)
            if len(paid):
                margins[paid] = self.ask(rows[paid], changes[paid], keep)
            return margins
        points = self.points(rows, changes, stays_inside=keep)
        each = rows if tries == 1 else rows[:, None].expand(-1, tries).flatten()
        margins = self._margins(each, self._paid_scores(rows, points)).view(-1, tries)
        if keep:
            self._keep(rows, points, margins < 0)
        return margins

    def scores(self, rows: Tensor, changes: Tensor) -> Tensor:
        """Shaped (rows, tries, classes), for probes that each row can pay for."""
        scores = self._paid_scores(rows, self.points(rows, changes))
        return scores.reshape(*changes.shape[:2], -1)

    def points(self, rows: Tensor, changes: Tensor, stays_inside: bool = False) -> Tensor:
        """The model's inputs for `changes`, which are shaped (rows, tries, values).

        `stays_inside`: rounding to a grid takes no change out of the ball.
        """
        threat = self.problem.threat
        points = torch.addcmul(self.origin.index_select(0, rows)[:, None], changes, self.unit)
        if self._plain_box is not None:
            points.clamp_(*self._plain_box)
        else:
            points = clip(points, *(side.index_select(0, rows)[:, None] for side in self._box))
        points = points.view(-1, *self.shape)
        rounded = threat.on_grid(points)
        if stays_inside and threat.levels is not None and self.has_radius:
            inside = indices(self._is_inside(self.size_of(changes).flatten()))
            origin = self.problem.x[rows[inside // changes.shape[1]]]
            rounded[inside] = threat.admit(origin, points[inside])
        return rounded

    def _is_inside(self, size: Tensor) -> Tensor:
        return size <= self.radius * (1 + _ROUNDING)

    def _paid_scores(self, rows: Tensor, points: Tensor) -> Tensor:
        self.left[rows] -= points.shape[0] // rows.numel()
        return self.problem.surrogate.scores(points)

    def _margins(self, rows: Tensor, scores: Tensor) -> Tensor:
        goal = self.problem.goal.take(rows)
        margins = goal.margin(scores).to(self.origin.dtype)
        least, most = map(float, margins.abs().aminmax())
        self._first_margin = self._first_margin or (most if math.isfinite(most) else 0.0)
        self.has_scores |= not least == most == self._first_margin and math.isfinite(most)
        if least > 0:
            return margins
        # Ties go as the model's own answer does, and NaN is no break.
        self.problem.model.meter.nan_outputs += int(scores.isnan().any(1).sum())
        tiny = torch.finfo(margins.dtype).tiny
        margins = margins.nan_to_num(torch.inf)
        return torch.where(goal.is_met(scores), margins.clamp_max(-tiny), margins.clamp_min(tiny))

    def _keep(self, rows: Tensor, points: Tensor, fooled: Tensor) -> None:
        """Of each row's `points` that fooled, the nearest, if it beats the row's best."""
        places, tries = indices(fooled.flatten()), fooled.shape[1]
        if len(places) == 0:
            return
        rows, points = rows[places // tries], points.index_select(0, places)
        changes = self.as_change(points.flatten(1) - self.origin.index_select(0, rows))
        size = self.size_of(changes)
        row = group_records(rows, size, self.size) if tries > 1 else indices(size < self.size[rows])
        rows, size = rows[row], size[row]
        if self.stops_early:
            inside = indices(self._is_inside(size))
            accepted = self.judge.submit(rows[inside], points[row[inside]])
            # What the judge refuses must not keep the row from trying again.
            size[inside[~accepted]] = self.radius * (1 + 2 * _ROUNDING)
        self.best.index_copy_(0, rows, changes.index_select(0, row))
        self.size[rows] = size

    def _settle(self) -> None:
        rows = indices(self.size * (max(self._stretches) + _ROUNDING) < self.judge.distance)
        for stretch in self._stretches:
            points = self.points(rows, self.best[rows, None] * stretch)
            rows = rows[~self.judge.submit(rows, points)]
