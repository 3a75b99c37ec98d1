"""The only place where a break is declared."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from brinkline.core.problem import Problem
from brinkline.core.rows import group_records, indices

NO_ANSWER = -1


class Judge:
    """Keeps each row's closest point that is allowed and fools the user's own model."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.adversarial = problem.x.clone()
        self.distance = problem.x.new_full((len(problem),), torch.inf)
        # The model's class for each clean row, and for each row of `adversarial`.
        self.clean_answer = torch.full_like(problem.key, NO_ANSWER)
        self.answer = self.clean_answer.clone()
        self.stages: list[tuple[str, int, int, float]] = []  # name, rows broken, passes, seconds

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Credit what is broken and spent inside to one method. Stages do not nest."""
        meter = self.problem.model.meter
        broken, passes = int(self.success.sum()), meter.forward + meter.backward
        started = time.perf_counter()
        try:
            yield
        finally:
            broken, passes = (
                int(self.success.sum()) - broken,
                meter.forward + meter.backward - passes,
            )
            self.stages.append((name, broken, passes, time.perf_counter() - started))

    @property
    def success(self) -> Tensor:
        return self.distance < torch.inf

    def standing(self) -> Tensor:
        return indices(~self.success)

    def submit_clean(self) -> Tensor:
        """Judge the rows as they are, and return their scores."""
        scores = self._scores(self.problem.x)
        self.clean_answer = scores.argmax(1).masked_fill_(scores.isnan().any(1), NO_ANSWER)
        self.answer = torch.where(self.success, self.answer, self.clean_answer)
        self.distance[self.problem.goal.is_met(scores)] = 0
        return scores

    def submit(self, rows: Tensor, points: Tensor) -> Tensor:
        """Judge one point for each entry of `rows`, which may repeat. Says which points fool."""
        fools, threat = self.submit_once(rows, points), self.problem.threat
        if threat.levels is not None and not fools.all():
            # Rounding undoes examples that lie on the boundary.
            left = indices(~fools)
            rows, missed = rows[left], torch.ones_like(left, dtype=torch.bool)
            for rounded in threat.other_roundings(self.problem.x[rows], points[left]):
                missed[missed.clone()] = ~self.submit_once(rows[missed], rounded[missed])
                if not missed.any():
                    break
            fools[left] = ~missed
        return fools

    def submit_once(self, rows: Tensor, points: Tensor) -> Tensor:
        """As `submit`, for exactly one pass a point."""
        if len(rows) == 0:
            return torch.zeros_like(rows, dtype=torch.bool)
        threat, origin = self.problem.threat, self.problem.x.index_select(0, rows)
        if not points.sum().isfinite():
            points = torch.where(points.isfinite(), points, origin)
        points = threat.admit(origin, points)
        scores = self._scores(points)
        fools = self.problem.goal.take(rows).is_met(scores)
        wins = indices(fools)
        if len(wins):
            rows, origin, points = (each.index_select(0, wins) for each in (rows, origin, points))
            fools[wins] = allowed = threat.allows(origin, points)
            distance = threat.norm.size(points - origin).masked_fill_(~allowed, torch.inf)
            closer = group_records(rows, distance, self.distance)
            self.adversarial.index_copy_(0, rows[closer], points.index_select(0, closer))
            self.distance[rows[closer]] = distance[closer]
            self.answer[rows[closer]] = scores[wins[closer]].argmax(1)
        return fools

    def _scores(self, points: Tensor) -> Tensor:
        scores = self.problem.model.scores(points)
        self.problem.model.meter.nan_outputs += int(scores.isnan().any(1).sum())
        return scores
