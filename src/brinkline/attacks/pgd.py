"""FGSM (Goodfellow et al. 2015), BIM (Kurakin et al. 2017) and PGD (Madry et al. 2018).

All three step along the steepest direction of the cross-entropy and project. They take that
direction from the log-odds, where a saturated softmax cannot round it to zero.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.attacks.first_look import first_look
from brinkline.attacks.screening import within_reach
from brinkline.core import randomness
from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.model import Forward, Meter, Model
from brinkline.core.problem import Problem
from brinkline.core.threat import Region, Threat
from brinkline.search.batches import for_each_batch
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Batch, Jobs, Rule, Seen, State

_WORTH_SCREENING = 8  # steps


def step_share(steps: int) -> float:
    """In radii, by Madry et al.'s rule: the steps together cross the ball, with some to spare."""
    return min(1.0, 2.5 / steps)


@dataclass
class ProjectedGradient(Rule[State]):
    steps: int
    step_size: float | None = None  # in the data's units
    random_start: bool = False
    ends_on_fresh_point = True

    def start(self, batch: Batch, given: Tensor | None) -> State:
        region = batch.region
        return State(region.random_point(batch.key) if self.random_start else region.origin)

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return batch.goal.log_odds(logits)

    def advance(self, state: State, batch: Batch, seen: Seen) -> Tensor:
        state.point = self.step(batch.region, state.point, seen.gradient)
        return batch.step + 1 >= self.steps

    def step(self, region: Region, point: Tensor, gradient: Tensor) -> Tensor:
        if self.step_size is None:
            direction, length = region.steepest(gradient), step_share(self.steps)
        else:
            direction, length = region.threat.norm.steepest(gradient), self.step_size
        return region.project(torch.add(point, direction, alpha=-length))


class _FromSecondPoint(ProjectedGradient):
    """BIM, when the gradient at the clean rows is given."""

    def start(self, batch: Batch, given: Tensor | None) -> State:
        assert given is not None
        return State(self.step(batch.region, batch.region.origin, given))

    def advance(self, state: State, batch: Batch, seen: Seen) -> Tensor:
        return super().advance(state, batch, seen) | (batch.step + 2 >= self.steps)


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
    problem, rows, gradient = judge.problem, judge.standing(), None
    if screen and rule.steps * restarts >= _WORTH_SCREENING:
        hopefuls = within_reach(problem, first_look(judge), rule.steps * restarts)
        rows = hopefuls.row
        if not rule.random_start:
            rule, gradient = _FromSecondPoint(rule.steps, rule.step_size), hopefuls.gradient
    for attempt in range(restarts):
        run(rule, judge, Jobs.on(problem, rows, attempt=attempt, start=gradient))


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
