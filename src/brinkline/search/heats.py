"""A knockout race between the classes that a row could be pushed towards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import indices, lowest_in_group, per_row, rank_in_group
from brinkline.search.annealed import Annealed
from brinkline.search.disputes import run_closest
from brinkline.search.loop import Keep, run
from brinkline.search.rough import Rough
from brinkline.search.rule import Jobs, Rule

R_co = TypeVar("R_co", bound=Rule[Any], covariant=True)


@dataclass(frozen=True)
class Heat(Generic[R_co]):
    rule: R_co
    keep: Keep = Keep.CLOSEST
    # After it, each row goes on with this many jobs at most, and only with those whose score is
    # within this factor of its best.
    places: int = 1
    within: float = torch.inf

    def run(self, judge: Judge, jobs: Jobs, rough: Rough | None = None) -> Jobs:
        """The jobs that go on, each starting from its best point."""
        if len(jobs) == 0:
            return jobs
        if self.keep is Keep.CLOSEST:
            outcome = run_closest(self.rule, judge, jobs, rough)
        else:
            outcome = run(self.rule, judge, jobs, self.keep, rough)
        problem, score, point = judge.problem, outcome.score, outcome.point
        if self.keep is Keep.LAST:
            score = problem.threat.norm.size(point - problem.x[jobs.row])
            score = score.masked_fill(score == 0, torch.inf)  # it found no gradient to follow
        elif jobs.start is not None:
            point = torch.where(per_row(score.isfinite(), point), point, jobs.start)
        behind = score > self.within * lowest_in_group(jobs.row, score).abs()
        placed = rank_in_group(jobs.row, score) < self.places
        return replace(jobs, start=point).take(indices(placed & ~behind))


def entrants(problem: Problem, rows: Tensor, aims: Tensor, attempt: int = 0) -> Jobs:
    """One job for each entry of `aims`, which is shaped (rows, classes in the race)."""
    return Jobs.on(problem, rows.repeat_interleave(aims.shape[1]), aims.flatten(), attempt)


def run_heats(
    judge: Judge,
    jobs: Jobs,
    heats: Sequence[Heat[Annealed[Any]]],
    stretch: float,
    rough: Rough | None = None,
) -> None:
    """`stretch` multiplies every heat's steps. Those that smooth the gradient run on `rough`."""
    for heat in heats:
        rule = replace(heat.rule, steps=max(round(heat.rule.steps * stretch), 2))
        jobs = replace(heat, rule=rule).run(judge, jobs, rough if rule.softening else None)
