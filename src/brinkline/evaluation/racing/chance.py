"""Attack a random model: lower each row's chance of a right answer, and measure it afresh."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from brinkline.adapt.eot import FRESH_DRAWS, mean_logits, vote_shares, with_fixed_draws
from brinkline.attacks.descent import Descent
from brinkline.attacks.l1_descent import L1Descent
from brinkline.attacks.square import SQUARE_RULES
from brinkline.attacks.swap import Swap
from brinkline.core.goal import ANY_CLASS
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.core.rows import group_records, indices
from brinkline.evaluation.effort import Effort
from brinkline.evaluation.racing.race import race
from brinkline.search.batches import leading_classes
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Jobs, Rule

_PICKING_DRAWS = 32
_QUERY_DRAWS = 4


class ChanceSearch:
    """Keeps each row's worst point so far. `single` is the user's model, one draw a call."""

    def __init__(self, problem: Problem, single: Model, effort: Effort) -> None:
        self.problem, self.effort = problem, effort
        self.picking = vote_shares(single, _PICKING_DRAWS)
        self.fresh = vote_shares(single, FRESH_DRAWS)
        self.clean_votes = self.fresh.scores(problem.x).nan_to_num()
        self.clean = self.clean_votes.gather(1, problem.goal.label[:, None]).squeeze(1)
        self.point, self.aim = problem.x.clone(), torch.full_like(problem.key, ANY_CLASS)
        self.score = self._score(problem.all_rows(), problem.x, self.clean_votes)

    @property
    def chance(self) -> Tensor:
        """Of withstanding, as far as the search can tell. It flatters the attack."""
        return self.score.clamp_max(1)

    def descend(self, surrogate: Model) -> None:
        rows = self._unsettled()
        self._run(surrogate, rows, torch.full_like(rows, ANY_CLASS), None, steps=12, draws=2)
        self._try_classes(surrogate)
        self._race(surrogate)
        rows = self._unsettled()
        self._run(surrogate, rows, self.aim[rows], self.point[rows], steps=40, draws=4)

    def query(self) -> None:
        """Square on the mean of a few draws, which are held still so that steps can be compared."""
        problem, rows = self.problem, self._unsettled()
        fixed = with_fixed_draws(mean_logits(problem.surrogate, _QUERY_DRAWS))
        rule = SQUARE_RULES[problem.threat.norm](self.effort.queries // _QUERY_DRAWS, 0.3)
        judge = Judge(replace(problem, surrogate=fixed))
        self.offer(rows, run(rule, judge, Jobs.on(problem, rows), Keep.LOWEST_GAP).point)

    def offer(self, rows: Tensor, points: Tensor, aim: Tensor | None = None) -> None:
        open_ = indices(self.score[rows] > 0)
        if len(open_) == 0:
            return
        rows, points = rows[open_], points[open_]
        score = self._score(rows, points)
        better = group_records(rows, score, self.score)
        winners = rows[better]
        self.point[winners], self.score[winners] = points[better], score[better]
        if aim is not None:
            self.aim[winners] = aim[open_][better]

    def settle(self, judge: Judge) -> Tensor:
        """Each row's chance of withstanding, on fresh draws. Those draws are the judge here."""
        problem, wanted = self.problem, self.problem.goal.wanted
        points = problem.threat.admit(problem.x, self.point)
        votes, moved = self.clean_votes.clone(), indices((points != problem.x).flatten(1).any(1))
        if len(moved):
            votes[moved] = self.fresh.scores(points[moved])
            problem.model.meter.nan_outputs += int(votes.isnan().any(1).sum())
        fooled = (votes.nan_to_num() * wanted).sum(1)
        judge.adversarial = points
        judge.clean_answer, judge.answer = self.clean_votes.argmax(1), votes.argmax(1)
        size = problem.threat.norm.size(points - problem.x)
        judge.distance = size.masked_fill(fooled < 0.5, torch.inf)
        # Answers that are wrong when clean are not robust, even where the attacker wants others.
        unwanted_errors = 1 - self.clean - (self.clean_votes * wanted).sum(1)
        # Shares that add up to 1 leave a rounding error, which is no chance at all.
        return (1 - fooled - unwanted_errors).round(decimals=5).clamp(0, 1)

    def _unsettled(self) -> Tensor:
        return indices(self.score > 0)

    def _try_classes(self, surrogate: Model) -> None:
        rows = self._unsettled()
        wanted = self.problem.goal.wanted[rows]
        if len(rows) == 0 or int(wanted[0].sum()) == 1:
            return
        logits = mean_logits(surrogate, 4).scores(self.problem.x[rows])
        for aim in leading_classes(self.problem.goal.take(rows), logits, self.effort.width // 2).T:
            left = self.score[rows] > 0
            self._run(surrogate, rows[left], aim[left], None, steps=12, draws=2)

    def _race(self, surrogate: Model) -> None:
        """Where no draw has failed yet, the noise hardly matters, but a rugged loss may."""
        rows = indices(self.score >= 1)
        if len(rows) == 0 or self.problem.threat.norm.sparse:
            return
        mean = mean_logits(surrogate, _PICKING_DRAWS // 8)
        judge = Judge(replace(self.problem.take(rows), model=mean, surrogate=surrogate))
        race(judge, self.effort)
        fell = indices(judge.success)
        if len(fell):
            points = judge.adversarial[fell]
            self.offer(rows[fell], points, self._leading_error(rows[fell], mean.scores(points)))

    def _leading_error(self, rows: Tensor, logits: Tensor) -> Tensor:
        return leading_classes(self.problem.goal.take(rows), logits, 1)[:, 0]

    def _run(
        self, model: Model, rows: Tensor, aim: Tensor, start: Tensor | None, steps: int, draws: int
    ) -> None:
        if len(rows) == 0:
            return
        problem = replace(self.problem, surrogate=mean_logits(model, draws * self.effort.draws))
        jobs = Jobs.on(problem, rows, aim, start=problem.x[rows] if start is None else start)
        ends = run(self._rule(steps, start is not None), Judge(problem), jobs, Keep.LAST).point
        if start is not None:
            # The best of several noisy scores flatters itself, so the holder is scored anew, and
            # a tie goes to the longer search.
            self.score[rows] = self._score(rows, start) + 1 / _PICKING_DRAWS
        self.offer(rows, ends, aim)

    def _rule(self, steps: int, resumes: bool) -> Rule[Any]:
        norm, length = self.problem.threat.norm, 0.4 if resumes else 1.0
        if norm.counts:
            return Swap(steps, (0.4 * length, 0.05), (0.1, 0.01))
        if norm.sparse:
            return L1Descent(steps, (1.5 * length, 0.02), (0.1, 0.01))
        return Descent(steps, (length, length), softnesses=(0.1, 0.1), momentum=0.85)

    def _score(self, rows: Tensor, points: Tensor, votes: Tensor | None = None) -> Tensor:
        """The chance of withstanding; among points that always do, a smaller margin is better."""
        goal = self.problem.goal.take(rows)
        votes = self.picking.scores(points) if votes is None else votes
        score = (votes.nan_to_num() * ~goal.wanted).sum(1).to(points)
        sure = indices(score > 0.9)
        if len(sure):
            logits = mean_logits(self.problem.surrogate, 4).scores(points[sure])
            margin = (goal.take(sure).margin(logits) / logits.std(1)).nan_to_num()
            score[sure] += margin.clamp_min(0).to(score)
        return score
