"""The white-box protocol: each row's most harmful point, for a curve over all thresholds."""

from typing import Any

import torch
from torch import Tensor

from brinkline.attacks.accepted import boldest_points, likeliest_errors
from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import group_records
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.masking.adaptive import Adaptive
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.rejecting.verdicts import risk_columns, verdicts
from brinkline.evaluation.results import Risk
from brinkline.evaluation.running.solving import solve

_SURE = 0.99  # an accepted error this confident is not pushed further


def white_box(setting: Setting, effort: str, threshold: float | None) -> Risk:
    """The default evaluation, and then the most confident errors that a descent can find.

    An attack that ends at its first break leaves errors just over the threshold, so that any
    higher one would seem to stop them all.
    """
    evaluation = Adaptive(setting, effort)

    def work(judge: Judge) -> dict[str, Tensor]:
        evaluation.attack(judge)
        problem = judge.problem  # by now with the surrogate that the evaluation vouches for
        if problem.surrogate.differentiable and not setting.is_random:
            with judge.stage("confident errors"):
                _embolden(setting, problem, judge.adversarial, read_effort(effort).width)
        return risk_columns(setting, problem.x, judge.adversarial, problem.goal.label)

    solved = solve(setting, work, protocol="white", threshold=threshold, effort=effort)
    every = torch.ones(len(setting.whole), dtype=torch.bool)
    blanks = {"right": every, "accepted": every, "confidence": every.double()}
    columns = {
        prefix + name: solved.column(prefix + name, blank)
        for name, blank in blanks.items()
        for prefix in ("clean_", "")
    }
    fields: dict[str, Any] = solved.fields() | columns
    return Risk(**fields, tried=every)


def _embolden(setting: Setting, problem: Problem, points: Tensor, classes: int) -> None:
    """Overwrites `points` wherever a descent finds a more harmful one."""
    label, first = problem.goal.label, verdicts(setting, points, problem.goal.label)
    harm, errors = first.harm, first.is_error

    def push(among: Tensor, aims: Tensor, start: Tensor) -> None:
        """`among` and `aims` have a column for each descent of a row. All run in one batch."""
        rows, column = (among & (harm < 2 + _SURE)[:, None]).nonzero().unbind(1)
        if len(rows):
            found = boldest_points(problem, rows, aims[rows, column], start[rows])
            new = verdicts(setting, found, label[rows]).harm
            new[~problem.threat.allows(problem.x[rows], found)] = -torch.inf
            worst = group_records(rows, -new, -harm)
            points[rows[worst]], harm[rows[worst]] = found[worst], new[worst]

    answer, likeliest = first.answer[:, None], likeliest_errors(problem, classes)
    push(errors[:, None], answer, points)
    push(~(errors[:, None] & (likeliest == answer)), likeliest, problem.x)
