"""FGSM (Goodfellow et al. 2015), BIM (Kurakin et al. 2017) and PGD (Madry et al. 2018).

All three step along the steepest direction of the cross-entropy and project. They take that
direction from the log-odds, where a saturated softmax cannot round it to zero.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brinkline.attacks.screening import within_reach
from brinkline.core import randomness
from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.model import Forward, Meter, Model
from brinkline.core.problem import Problem
from brinkline.core.rows import indices
from brinkline.core.threat import Region, Threat
from brinkline.search.batches import for_each_batch
from brinkline.search.loop import Keep, run
from brinkline.search.rough import roughened
from brinkline.search.rule import Batch, Jobs, Rule, Seen, State

_WORTH_SCREENING = 8  # steps; screening costs two


@dataclass
class ProjectedGradient(Rule[State]):
    steps: int
    step_size: float | None = None  # in the data's units
    random_start: bool = False
    taken: int = 0  # of the steps, before the jobs' given starts
    ends_on_fresh_point = True

    def start(self, batch: Batch, given: Tensor | None) -> State:
        region = batch.region
        if self.taken and given is not None:
            return State(given)
        return State(region.random_point(batch.key) if self.random_start else region.origin)

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return batch.goal.log_odds(logits)

    def advance(self, state: State, batch: Batch, seen: Seen) -> Tensor:
        state.point = self.step(batch.region, state.point, seen.gradient)
        return batch.step + 1 >= self.steps - self.taken

    def step(self, region: Region, point: Tensor, gradient: Tensor) -> Tensor:
        if self.step_size is None:
            # Madry et al.'s rule: the steps together cross the ball, with some to spare.
            direction, length = region.steepest(gradient), min(1.0, 2.5 / self.steps)
        else:
            direction, length = region.threat.norm.steepest(gradient), self.step_size
        return region.project(torch.add(point, direction, alpha=-length))


def fgsm(judge: Judge) -> None:
    problem = judge.problem

    def attack(rows: Tensor) -> None:
        origin = problem.x.index_select(0, rows)
        _, _, gradient = problem.surrogate.gradient(origin, problem.goal.take(rows).log_odds)
        judge.submit(rows, origin.sub_(problem.threat.steepest(gradient)))

    for_each_batch(judge, attack)


def bim(
    judge: Judge, *, steps: int = 10, step_size: float | None = None, screen: bool = True
) -> None:
    _descend(judge, ProjectedGradient(steps, step_size), 1, screen)


def pgd(
    judge: Judge,
    *,
    steps: int = 40,
    step_size: float | None = None,
    restarts: int = 1,
    screen: bool = True,
) -> None:
    _descend(judge, ProjectedGradient(steps, step_size, random_start=True), restarts, screen)


def _descend(judge: Judge, rule: ProjectedGradient, restarts: int, screen: bool) -> None:
    problem, rows, start, rough = judge.problem, judge.standing(), None, None
    if screen and rule.steps * restarts >= _WORTH_SCREENING:
        hopefuls = within_reach(judge)
        rows = hopefuls.row
        if len(rows) and not rule.random_start:
            region = problem.threat.around(problem.x.index_select(0, rows))
            rule, start = (
                replace(rule, taken=1),
                rule.step(region, region.origin, hopefuls.gradient),
            )
        remote = indices(hopefuls.is_remote)
        rough = roughened(problem, rows[remote], passes=2 * rule.steps * restarts)
    for attempt in range(restarts):
        jobs = Jobs.on(problem, rows, attempt=attempt, start=start)
        if rough is not None:
            # Any job that comes near runs again from its start, just as it would have without.
            lowest = run(rule, judge, jobs.take(remote), rough=rough).score
            again = torch.ones_like(hopefuls.is_remote)
            again[remote] = ~rough.rules_out(hopefuls.margin[remote], lowest)
            jobs = jobs.take(indices(again))
        run(rule, judge, jobs)


def training_examples(
    rule: ProjectedGradient,
    logits_of: Forward,
    x: Tensor,
    y: Tensor,
    *,
    classes: int,
    threat: Threat,
    seed: int,
) -> Tensor:
    """Each row's last iterate, whether it fools the model or not: what training needs."""
    model = Model(logits_of, Meter(batch_size=len(x)))
    key = randomness.row_keys(seed, len(x)).to(x.device)
    problem = Problem(x, Goal.avoid(y, classes), key, threat, model, model)
    return run(rule, Judge(problem), Jobs.on(problem, problem.all_rows()), Keep.LAST).point
