"""FGSM (Goodfellow et al. 2015), BIM (Kurakin et al. 2017) and PGD (Madry et al. 2018)."""

from typing import Any

from torch import Tensor

from brinkline.attacks.first_look import first_look
from brinkline.attacks.hopeless import UntilHopeless
from brinkline.attacks.projected import ProjectedGradient
from brinkline.attacks.screening import within_reach
from brinkline.core.judge import Judge
from brinkline.search.batches import for_each_batch
from brinkline.search.loop import run
from brinkline.search.rule import Jobs, Rule

_WORTH_SCREENING = 8  # steps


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


def _descend(judge: Judge, plain: ProjectedGradient, restarts: int, screen: bool) -> None:
    problem, rows, gradient = judge.problem, judge.standing(), None
    rule: Rule[Any] = plain
    if screen and plain.steps * restarts >= _WORTH_SCREENING:
        hopefuls = within_reach(problem, first_look(judge), plain.steps * restarts)
        rule, rows = UntilHopeless(plain), hopefuls.row
        gradient = None if plain.random_start else hopefuls.gradient
    for attempt in range(restarts):
        run(rule, judge, Jobs.on(problem, rows, attempt=attempt, start=gradient))
