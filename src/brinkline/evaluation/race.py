"""Spend the budget where a break is within reach.

After scouting, a few kinds of search take turns. Each has a *reach*: how much of a gap it has
lately been seen to close. It runs only on the pairs whose gap is within that reach. On a smooth
loss all searches agree, their reach collapses and the race is soon over; on a rugged one the reach
stays large, and the race widens to the whole budget.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from brinkline.attacks.descent import Descent
from brinkline.attacks.square import SQUARE_RULES
from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.evaluation.effort import Effort
from brinkline.evaluation.field import Field, scout
from brinkline.search.loop import run
from brinkline.search.rule import Jobs, Rule

_PILOT_ROWS = 8
_SAFETY = 2.0
_FADING = 0.5


@dataclass
class _Search:
    name: str
    rule_for_round: Callable[[int], Rule[Any]]
    passes: int  # per pair and round
    resumes: bool  # from the pair's best point
    runners_per_row: int
    share: float  # of a round's budget
    reach: float = 0.0
    has_run: bool = False
    wins: int = 0


def _searches(judge: Judge, effort: Effort) -> list[_Search]:
    square = SQUARE_RULES[judge.problem.threat.norm]
    return [
        _Search("restart", lambda _: Descent(30, 2.0, soft=True), 60, False, effort.width, 0.7),
        _Search("polish", lambda _: Descent(16, 0.4), 32, True, 2, 0.15),
        _Search("square", lambda _: square(60, first_share=0.02), 60, True, 1, 0.15),
    ]


def race(judge: Judge, clean_logits: Tensor, effort: Effort) -> None:
    field = scout(judge, clean_logits, effort.width)
    searches = _searches(judge, effort)
    tries = torch.zeros(len(searches), len(field), device=field.row.device)
    for round_ in range(effort.rounds):
        for number, search in enumerate(searches):
            alive = ~judge.success[field.row]
            if not alive.any():
                return
            scale = _scale(field, alive, len(judge.problem))
            distance = (field.gap / scale).masked_fill(~alive, torch.inf)
            rank = field.rank_in_row()
            eligible = (distance <= _SAFETY * search.reach) & (rank < search.runners_per_row)
            if not search.has_run:
                leaders = indices(alive & (rank == 0))
                leaders = leaders[distance[leaders].argsort(stable=True)]
                chosen = leaders[:: -(-len(leaders) // _PILOT_ROWS)]
                _run(search, 1000 + number, judge, field, chosen, scale)
                search.has_run = True
                tries[number, chosen] += 1
                continue
            standing = max(len(judge.standing()), _PILOT_ROWS)
            most = max(1, int(search.share * effort.passes / effort.rounds * standing / search.passes))
            priority = (distance + 0.25 * search.reach) * (1 + tries[number]) * (1 + rank).sqrt()
            chosen = indices(eligible)
            chosen = chosen[priority[chosen].argsort(stable=True)[:most]]
            if len(chosen):
                _run(search, round_ * len(searches) + number + 1, judge, field, chosen, scale)
                tries[number, chosen] += 1


def _scale(field: Field, alive: Tensor, rows: int) -> Tensor:
    progress = field.clean_gap - field.gap
    total = progress.new_zeros(rows).index_add_(0, field.row, progress)
    own = (total / torch.bincount(field.row, minlength=rows).clamp_min(1))[field.row]
    return ((own + own[alive].median()) / 2).clamp_min(1e-3 * field.clean_gap[alive].median()).clamp_min(1e-30)


def _run(search: _Search, attempt: int, judge: Judge, field: Field, chosen: Tensor, scale: Tensor) -> None:
    rows, before = field.row[chosen], field.gap[chosen]
    start = field.point[chosen] if search.resumes else None
    jobs = Jobs.on(judge.problem, rows, field.aim[chosen], attempt, start)
    p0 = judge.problem.model.meter.forward; s0 = len(judge.standing())
    outcome = run(search.rule_for_round(attempt), judge, jobs)
    better = outcome.score < before
    field.point[chosen[better]] = outcome.point[better]
    field.gap[chosen[better]] = outcome.score[better]
    fell = judge.success[rows]
    nearest = torch.full_like(judge.distance, torch.inf).scatter_reduce(0, rows, before, "amin")
    gain = torch.where(fell, nearest[rows], before - field.gap[chosen]) / scale[chosen]
    search.reach = max(float(gain.quantile(0.95)), _FADING * search.reach)
    if LOG: print(f"    {search.name} n={len(chosen)} reach={search.reach:.3f} {s0}->{len(judge.standing())} fw={judge.problem.model.meter.forward-p0}")
LOG = False
