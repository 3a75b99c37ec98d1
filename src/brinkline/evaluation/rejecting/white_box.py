"""The white-box protocol: each row's most harmful point, for a curve over all thresholds."""

import torch
from torch import Tensor

from brinkline.attacks.accepted import whole_descent
from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import group_records, indices
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.masking.adaptive import Adaptive
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.racing.heats import Heats
from brinkline.evaluation.rejecting.rates import risk_columns, risk_of
from brinkline.evaluation.rejecting.verdicts import ACCEPTED_ERROR, verdicts
from brinkline.evaluation.results import Risk
from brinkline.evaluation.running.solving import solve
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Jobs

_SURE = ACCEPTED_ERROR + 0.99  # an error this harmful is not pushed further


def white_box(setting: Setting, effort: str, threshold: float | None) -> Risk:
    """The default evaluation, and then the most confident errors that a descent can find.

    An attack that ends at its first break leaves errors just over the threshold, so that any
    higher one would seem to stop them all.
    """
    evaluation = Adaptive(setting, effort)

    def work(judge: Judge) -> dict[str, Tensor]:
        rejected: list[Tensor] = []
        evaluation.attack(judge, rejected.append)
        problem = judge.problem  # by now with the surrogate that the evaluation vouches for
        if setting.is_random or not problem.surrogate.differentiable:
            return risk_columns(setting, judge, judge.adversarial)
        with judge.stage("confident errors"):
            worst = _Worst(setting, problem, judge.adversarial)
            for errors in rejected:
                rows = indices((errors != problem.x).flatten(1).any(1))
                worst.offer(rows, errors[rows])
            worst.embolden(read_effort(effort).width)
        return risk_columns(setting, judge, worst.points)

    solved = solve(setting, work, protocol="white", threshold=threshold, effort=effort)
    return risk_of(solved, torch.ones(len(setting.whole), dtype=torch.bool))


class _Worst:
    """Each row's most harmful point so far."""

    def __init__(self, setting: Setting, problem: Problem, points: Tensor) -> None:
        self.setting, self.problem, self.points = setting, problem, points.clone()
        self.found = verdicts(setting, points, problem.goal.label)
        self.gap = self._gap(problem.all_rows())

    def embolden(self, classes: int) -> None:
        """A descent from each accepted error, and then a race of each wrong row's classes."""
        problem, runner = self.problem, Judge(self.problem)
        rows = indices(self.found.is_error & (self.found.harm < _SURE))
        jobs = Jobs.on(problem, rows, self.found.answer[rows], start=self.points[rows])
        self.offer(rows, run(whole_descent(), runner, jobs, Keep.LOWEST_GAP).point)
        if len(rows := indices(~self.found.right & (self.found.harm < _SURE))):
            heats = Heats(runner, rows, classes, Keep.LOWEST_GAP)
            for heat in heats.run(whole_descent(), bar=self.gap):
                self.offer(*heat)

    def offer(self, rows: Tensor, points: Tensor) -> None:
        """`rows` may repeat."""
        if len(rows) == 0:
            return
        threat, x = self.problem.threat, self.problem.x[rows]
        points = threat.admit(x, points)
        found = verdicts(self.setting, points, self.problem.goal.label[rows])
        harm = found.harm.masked_fill(~threat.allows(x, points), -torch.inf)
        if len(worse := group_records(rows, -harm, -self.found.harm)):
            rows = rows[worse]
            self.points[rows] = points[worse]
            self.found.put(rows, found.take(worse))
            self.gap[rows] = self._gap(rows)

    def _gap(self, rows: Tensor) -> Tensor:
        """What a descent has to get below, to be of use."""
        logits = self.problem.surrogate.scores(self.points[rows])
        gap = self.problem.goal.take(rows).margin(logits).to(self.points)
        return gap.masked_fill(self.found.harm[rows] >= _SURE, -torch.inf)
