"""A knockout race between the classes that a row could be pushed towards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import indices, lowest_in_group, per_row, rank_in_group
from brinkline.search.annealed import Annealed
from brinkline.search.loop import Keep, run
from brinkline.search.rough import Rough
from brinkline.search.rule import Jobs


@dataclass(frozen=True)
class Heat:
    rule: Annealed[Any]
    keep: Keep
    # After it, each row goes on with this many jobs at most, and only with those whose score is
    # within this factor of its best.
    places: int = 1
    within: float = torch.inf


def entrants(problem: Problem, rows: Tensor, aims: Tensor, attempt: int = 0) -> Jobs:
    """One job for each entry of `aims`, which is shaped (rows, classes in the race)."""
    return Jobs.on(problem, rows.repeat_interleave(aims.shape[1]), aims.flatten(), attempt)


def run_heats(
    judge: Judge, jobs: Jobs, heats: Sequence[Heat], stretch: float, rough: Rough | None = None
) -> None:
    """Each heat carries on from the points of the one before.

    `stretch` multiplies the steps of every heat. Those that smooth the gradient run on `rough`.
    """
    problem = judge.problem
    for heat in heats if len(jobs) else ():
        rule = replace(heat.rule, steps=max(round(heat.rule.steps * stretch), 2))
        outcome = run(rule, judge, jobs, heat.keep, rough if heat.rule.softening else None)
        score, point = outcome.score, outcome.point
        if heat.keep is Keep.LAST:
            score = problem.threat.norm.size(point - problem.x[jobs.row])
            score = score.masked_fill(score == 0, torch.inf)  # it found no gradient to follow
        elif jobs.start is not None:
            point = torch.where(per_row(score.isfinite(), point), point, jobs.start)
        jobs = Jobs(jobs.row, jobs.aim, jobs.key, point)
        jobs = jobs.take(indices(leading(jobs.row, score, heat.places, heat.within)))


def leading(row: Tensor, score: Tensor, places: int, within: float) -> Tensor:
    """Marks each row's `places` lowest scores, if they are `within` a factor of its lowest."""
    behind = score > within * lowest_in_group(row, score).abs()
    return (rank_in_group(row, score) < places) & ~behind
