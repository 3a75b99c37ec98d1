"""The white-box protocol: each row's most harmful point, for a curve over all thresholds."""

import torch
from torch import Tensor

from brinkline.attacks.accepted import whole_descent
from brinkline.attacks.descent import Descent
from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import group_records, indices
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.masking.adaptive import Adaptive
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.racing.finals import Finals
from brinkline.evaluation.racing.past_detector import with_detector
from brinkline.evaluation.rejecting.rates import risk_columns, risk_of
from brinkline.evaluation.rejecting.verdicts import ACCEPTED_ERROR, verdicts
from brinkline.evaluation.results import Risk
from brinkline.evaluation.running.solving import solve
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Batch, Jobs, State

_SURE = ACCEPTED_ERROR + 0.99  # beside an error this harmful, no other class is tried


def white_box(setting: Setting, effort: str, threshold: float | None) -> Risk:
    """The default evaluation, and then the most confident errors that a descent can find.

    An attack that ends at its first break leaves errors just over the threshold, so that any
    higher one would seem to stop them all.
    """
    evaluation, classes = Adaptive(setting, effort), read_effort(effort).width

    def work(judge: Judge) -> dict[str, Tensor]:
        own, rejected = judge.problem.surrogate, list[Tensor]()
        evaluation.attack(judge, rejected.append)
        points, is_mended = judge.adversarial, judge.problem.surrogate is not own
        problems = [] if setting.is_random else with_detector(judge.problem, own)
        for problem in problems:
            with judge.stage("confident errors"):
                worst = _Worst(setting, problem, points)
                worst.embolden(rejected, classes, every_row=is_mended and problem is problems[-1])
            points = worst.points
        return risk_columns(setting, judge, points)

    solved = solve(setting, work, protocol="white", threshold=threshold, effort=effort)
    return risk_of(solved, torch.ones(len(setting.whole), dtype=torch.bool))


class _Sharp(Descent):
    """On the margin itself. A smoothed one goes on lowering a label that has long lost."""

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return batch.goal.margin(logits, batch.aim)


_SHARP = _Sharp(12, lengths=(0.5, 0.5), momentum=0.5)


class _Worst:
    """Each row's most harmful point so far."""

    def __init__(self, setting: Setting, problem: Problem, points: Tensor) -> None:
        self.setting, self.problem, self.points = setting, problem, points.clone()
        self.found = verdicts(setting, points, problem.goal.label)
        self.gap = self._gap(problem.all_rows())

    def embolden(self, rejected: list[Tensor], classes: int, every_row: bool) -> None:
        """Races the classes of each row that has an error, and goes on from the winner.

        `every_row` is for a model whose errors the evaluation may not all have seen.
        """
        for errors in rejected:
            rows = indices((errors != self.problem.x).flatten(1).any(1))
            self.offer(rows, errors[rows])
        self._go_on(_SHARP, self.found.is_error)  # often enough to be sure
        if len(rows := indices((~self.found.right | every_row) & (self.found.harm < _SURE))):
            finals = Finals(Judge(self.problem), rows, classes, Keep.LOWEST_GAP)
            nearest = self.gap.scatter_reduce(0, finals.field.row, finals.field.gap, "amin")
            self.gap = torch.where(self.found.right, nearest, self.gap)
            for heat in finals.run(whole_descent(), bar=self.gap):
                self.offer(*heat)
        self._go_on(whole_descent(), self.found.is_error)
        self._go_on(_SHARP, ~self.found.right & (self.found.harm < _SURE))

    def _go_on(self, rule: Descent, among: Tensor) -> None:
        rows = indices(among)
        jobs = Jobs.on(self.problem, rows, self.found.answer[rows], start=self.points[rows])
        self.offer(rows, run(rule, Judge(self.problem), jobs, Keep.LOWEST_GAP).point)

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
