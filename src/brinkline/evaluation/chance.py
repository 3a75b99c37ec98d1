"""Attack a random model: lower each row's chance of a right answer, and measure it afresh."""

from dataclasses import replace

import torch
from torch import Tensor

from brinkline.adapt.eot import mean_logits, vote_shares
from brinkline.attacks.descent import Descent
from brinkline.core.goal import ANY_CLASS
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.core.rows import group_records, indices
from brinkline.evaluation.effort import Effort
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Jobs

FRESH_DRAWS = 200
_PICKING_DRAWS = 32


def lower_chances(judge: Judge, single: Model, effort: Effort) -> tuple[Tensor, Tensor]:
    """Per row, the chance of a right answer when clean, and that of withstanding the attack.

    `single` is the user's model, one draw a call. The judge's rows become the worst points found.
    """
    problem = judge.problem
    search = _Search(problem, single, effort)
    rows = problem.all_rows()
    search.descend(rows, torch.full_like(rows, ANY_CLASS), None, steps=12, draws=2)
    search.try_classes()
    rows = search.unsettled()
    search.descend(rows, search.aim[rows], search.point[rows], steps=40, draws=4)
    points = problem.threat.admit(problem.x, search.point)

    fresh = vote_shares(single, FRESH_DRAWS)
    clean, attacked = fresh.scores(problem.x), fresh.scores(points)
    right = clean.gather(1, problem.goal.label[:, None]).squeeze(1).nan_to_num()
    withstands = 1 - (attacked.nan_to_num() * problem.goal.wanted).sum(1)
    # Answers that are wrong when clean are not robust, even where the attacker does not want them.
    unwanted_errors = 1 - right - (clean.nan_to_num() * problem.goal.wanted).sum(1)
    judge.submit_clean()
    judge.submit(problem.all_rows(), points)
    return right, (withstands - unwanted_errors).clamp(0, 1)


class _Search:
    def __init__(self, problem: Problem, single: Model, effort: Effort) -> None:
        self.problem, self.effort = problem, effort
        self.picking = vote_shares(single, _PICKING_DRAWS)
        self.point, self.aim = problem.x.clone(), torch.full_like(problem.key, ANY_CLASS)
        self.score = self._score(problem.all_rows(), problem.x)

    def unsettled(self) -> Tensor:
        return indices(self.score > 0)

    def try_classes(self) -> None:
        rows = self.unsettled()
        wanted = self.problem.goal.wanted[rows]
        if len(rows) == 0 or int(wanted[0].sum()) == 1:
            return
        logits = self.problem.surrogate.scores(self.problem.x[rows])
        count = min(self.effort.width // 2, int(wanted[0].sum()))
        for aim in logits.masked_fill(~wanted, -torch.inf).topk(count).indices.T:
            left = self.score[rows] > 0
            self.descend(rows[left], aim[left], None, steps=12, draws=2)

    def descend(
        self, rows: Tensor, aim: Tensor, start: Tensor | None, steps: int, draws: int
    ) -> None:
        if len(rows) == 0:
            return
        surrogate = mean_logits(self.problem.surrogate, draws * self.effort.draws)
        problem = replace(self.problem, surrogate=surrogate)
        length = 1.0 if start is None else 0.4
        rule = Descent(steps, (length, length), softnesses=(0.1, 0.1), momentum=0.85)
        jobs = Jobs.on(problem, rows, aim, start=problem.x[rows] if start is None else start)
        ends = run(rule, Judge(problem), jobs, Keep.LAST).point
        if start is not None:
            # The best of several noisy scores flatters itself, so the holder is scored anew.
            self.score[rows] = self._score(rows, start)
        score = self._score(rows, ends)
        better = group_records(rows, score - (start is not None) / _PICKING_DRAWS, self.score)
        winners = rows[better]
        self.point[winners], self.aim[winners] = ends[better], aim[better]
        self.score[winners] = score[better]

    def _score(self, rows: Tensor, points: Tensor) -> Tensor:
        """The chance of withstanding; among points that always do, a smaller margin is better."""
        goal = self.problem.goal.take(rows)
        chance = (self.picking.scores(points).nan_to_num() * ~goal.wanted).sum(1)
        logits = mean_logits(self.problem.surrogate, 4).scores(points)
        margin = (goal.margin(logits) / logits.std(1)).nan_to_num()
        return (chance + margin.clamp_min(0) * (chance > 0.9)).to(points)
