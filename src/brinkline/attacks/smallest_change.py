"""The smallest change that fools the model: FMN or Swap, raced over target classes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brinkline.attacks.fmn import Fmn
from brinkline.attacks.swap import Swap
from brinkline.core import randomness
from brinkline.core.judge import Judge
from brinkline.core.norms import LINF, Norm, dot
from brinkline.core.problem import Problem
from brinkline.core.rows import indices
from brinkline.search.annealed import Annealed
from brinkline.search.batches import in_batches
from brinkline.search.heats import Heat, entrants, run_heats
from brinkline.search.loop import Keep
from brinkline.search.rough import roughened
from brinkline.search.rule import Jobs
from brinkline.search.shortlist import nearest_classes
from brinkline.search.swings import best_swings

# A row is rugged if its clean gradient explains less than this share of what its example did.
_RUGGED = 0.15
# Rows with more values than this take longer to settle, have more local optima in L0, and are too
# large to try each value alone.
_MANY_VALUES, _LARGE_STRETCH = 1000, 1.5
# A row's rounds end once `patience` of them in a row have gained less than this share.
_WORTHWHILE = 0.01
# Rounds differ in how far they smooth the gradient, since no one setting suits every net.
_SOFTNESS = (0.5, 0.2, 1.0)
_ROUND_PASSES = 300  # of one row, about
# A targeted margin has ridges where the leading class changes, and needs more steps.
_TARGETED_STRETCH = 4
# For L1 searches that start on an example: short steps, which stay near it.
_SHRINKING: list[Heat[Annealed[Any]]] = [
    Heat(Fmn(6, (0.3, 0.1)), places=4, within=1.5),
    Heat(Fmn(14, (0.5, 0.05)), places=2, within=1.05),
    Heat(Fmn(30, (0.4, 0.005))),
]


@dataclass(frozen=True)
class Plan:
    classes: int  # how many enter each row's race
    stretch: float  # of every heat's steps
    rounds: int  # at most
    patience: int
    sure_rounds: int  # after these, only rugged and unfooled rows go on

    def stretch_for(self, problem: Problem) -> float:
        return self.stretch * (_TARGETED_STRETCH if problem.goal.targeted else 1)


PLANS = {
    "quick": Plan(classes=5, stretch=0.6, rounds=1, patience=1, sure_rounds=1),
    "standard": Plan(classes=9, stretch=1, rounds=4, patience=1, sure_rounds=1),
    "thorough": Plan(classes=20, stretch=3, rounds=8, patience=3, sure_rounds=8),
}


def smallest_change(judge: Judge, plan: Plan) -> None:
    """Race once from the clean rows, then from random points for rows where that may fall short."""
    problem, rows = judge.problem, judge.standing()
    if len(rows) == 0:
        return
    aims = nearest_classes(problem, rows, plan.classes)
    norm, stretch = problem.threat.norm, plan.stretch_for(problem)
    few_values = problem.x[0].numel() <= _MANY_VALUES
    stretch *= 1 if few_values or norm.sparse else _LARGE_STRETCH
    sure_rounds = max(plan.sure_rounds, 2 if norm.counts and not few_values else 1)
    idle, rough = torch.zeros_like(rows), None
    for attempt in range(plan.rounds):
        if attempt == sure_rounds:
            # On a rugged row, rough passes move a result less than another start does.
            rough = roughened(problem, rows, _ROUND_PASSES)
        before = judge.distance[rows]
        jobs = entrants(problem, rows, aims, attempt)
        softness = _SOFTNESS[attempt % len(_SOFTNESS)]
        heats = _heats(norm, softness)
        if attempt == 1 and norm.sparse and few_values:
            swung = problem if rough is None else replace(problem, surrogate=rough.model)
            jobs.start = best_swings(swung, rows, aims)
            heats = heats if norm.counts else _SHRINKING
        elif attempt:
            jobs.start = _random_start(judge, jobs)
        run_heats(judge, jobs, heats, stretch, rough)
        after = judge.distance[rows]
        idle = torch.where(after < (1 - _WORTHWHILE) * before, 0, idle + 1)
        again = (idle < plan.patience) | after.isinf()
        if attempt + 1 == sure_rounds < plan.rounds:
            again &= after.isinf() | _is_rugged(judge, rows)
        if norm.counts:
            again &= after > 1
        rows, aims, idle = (values[indices(again)] for values in (rows, aims, idle))
        if len(rows) == 0:
            return


def _heats(norm: Norm, softness: float) -> list[Heat[Annealed[Any]]]:
    """Early heats take long steps on a smoothed gradient, and the last short ones on the true."""
    soft = (softness, softness / 20)
    if norm.counts:
        return [
            Heat(Swap(8, (0.5, 0.3), soft), places=4, within=2),
            Heat(Swap(16, (0.4, 0.1), soft), places=2, within=1.2),
            Heat(Swap(24, (0.2, 0.05))),
        ]
    if norm.sparse:
        return [
            Heat(Fmn(7, (3, 1), soft), Keep.LAST, places=4, within=1.6),
            Heat(Fmn(16, (2, 0.1), soft), places=2, within=1.05),
            Heat(Fmn(30, (0.6, 0.005))),
        ]
    early = [
        Heat(Fmn(4, (2, 1), (softness, softness / 2)), Keep.LAST, places=4, within=1.5),
        Heat(Fmn(18, (2, 0.1), (softness / 3, softness / 50)), places=2, within=1.05),
    ]
    if norm is not LINF:
        return [*early, Heat(Fmn(40, (0.7, 0.005)))]
    return [
        *early,
        Heat(Fmn(20, (3, 0.1), momentum=0.5), places=2, within=1.01),
        Heat(Fmn(30, (0.7, 0.002), momentum=0.75)),
    ]


def _random_start(judge: Judge, jobs: Jobs) -> Tensor:
    """Towards a random corner of the box, at least as far out as the row's best example."""
    region = judge.problem.threat.around(judge.problem.x[jobs.row])
    direction = randomness.uniform(jobs.key, region.origin.shape[1:]).to(region.origin) - 0.5
    norm = region.threat.norm
    farther = (5 if norm.sparse else 1) * judge.distance[jobs.row]
    radius = torch.minimum(farther, region.reach() / 2)
    return region.clip(region.origin + norm.best_within(direction, radius, *region.room()))


def _is_rugged(judge: Judge, rows: Tensor) -> Tensor:
    problem, model = judge.problem, judge.problem.surrogate

    def check(part: Tensor) -> Tensor:
        goal, origin, example = problem.goal.take(part), problem.x[part], judge.adversarial[part]
        reached = model.scores(example).argmax(1)
        _, gap, gradient = model.gradient(origin, lambda logits: goal.margin(logits, reached))
        return dot(gradient, origin - example) < _RUGGED * gap

    return in_batches(model, rows, check)


def single_search(judge: Judge, *, steps: int = 100) -> None:
    """The race's heats with one search per row, towards whichever wrong class leads."""
    heats = _heats(judge.problem.threat.norm, _SOFTNESS[0])
    stretch = steps / sum(heat.rule.steps for heat in heats)
    jobs = Jobs.on(judge.problem, judge.standing())
    run_heats(judge, jobs, heats, stretch)
