"""Prove rows by the cheapest method that will do."""

from contextlib import suppress

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import indices
from brinkline.proofs.bounds import CACHED_VALUES, Bounds
from brinkline.proofs.budget import Budget, Spent
from brinkline.proofs.margins import Margins
from brinkline.proofs.network import Network
from brinkline.proofs.plan import Method, Plan
from brinkline.proofs.reach import Reach
from brinkline.proofs.refining import Refiner
from brinkline.proofs.rounding import allowances

_FORMS_PER_ROW = 16  # rows are bounded together only while each can have so many at once


class Verifier:
    def __init__(self, network: Network, plan: Plan) -> None:
        self.network, self.graph, self.plan = network, network.graph, plan

    def prove(self, judge: Judge) -> Tensor:
        """Each row's `Method`. Only rows that are standing, and right when clean, are tried."""
        problem, rows = judge.problem, judge.standing()
        methods = torch.full_like(problem.key, Method.NONE)
        width = self.graph.values_per_row + problem.goal.wanted.shape[1] ** 2
        for batch in _batches(rows, CACHED_VALUES // width):
            part = problem.take(batch)
            scores = problem.model.scores(part.x)
            margins = self.by_intervals(part, scores)
            is_right = scores.argmax(1) == part.goal.label
            methods[batch[is_right & margins.proved]] = Method.INTERVALS
            if self.plan.strongest >= Method.CROWN:
                left = indices(is_right & ~margins.proved)
                at_once = CACHED_VALUES // (max(self.graph.widths.values()) * _FORMS_PER_ROW)
                for few in _batches(left, at_once):
                    methods[batch[few]] = self._beyond_intervals(
                        judge, batch[few], scores[few], margins.take(few)
                    )
        return methods

    def by_intervals(self, part: Problem, scores: Tensor) -> Margins:
        margins = Margins.of(self.network.by_logit(part.goal.wanted))
        bounds = Bounds(self.graph, part.x, Reach.of(part.threat, part.x), Budget(), tighten=False)
        margins.improve(bounds, by_crown=False)
        # Where this is skipped, no row is proved even without an allowance.
        if margins.proved.any():
            margins.allowance = margins.between(allowances(self.network, bounds, scores), 1)
        return margins

    def by_crown(self, part: Problem, scores: Tensor, margins: Margins, budget: Budget) -> Bounds:
        bounds = Bounds(self.graph, part.x, Reach.of(part.threat, part.x), budget, tighten=True)
        margins.allowance = margins.between(allowances(self.network, bounds, scores), 1)
        margins.improve(bounds, by_crown=False)
        margins.improve(bounds, by_crown=True)
        return bounds

    def _beyond_intervals(
        self, judge: Judge, rows: Tensor, scores: Tensor, margins: Margins
    ) -> Tensor:
        plan, deadline = self.plan, judge.problem.model.meter.deadline
        shared = Budget(seconds=plan.seconds * len(rows), deadline=deadline)
        try:
            bounds = self.by_crown(judge.problem.take(rows), scores, margins, shared)
        except Spent:
            return torch.full_like(rows, Method.OUT_OF_BUDGET)
        methods = torch.where(margins.proved, Method.CROWN, Method.NONE)
        seconds_left = plan.seconds - shared.elapsed / len(rows)
        for at in indices(~margins.proved).tolist() if plan.strongest >= Method.SLOPES else ():
            budget, one = Budget(plan.work, seconds_left, deadline), slice(at, at + 1)
            row = Refiner(judge, rows[one], bounds.row(at, budget), plan)
            methods[at] = Method.OUT_OF_BUDGET
            with suppress(Spent):
                methods[at] = row.prove(margins.take(torch.tensor([at], device=rows.device)))
        return methods


def _batches(rows: Tensor, size: int) -> tuple[Tensor, ...]:
    return rows.split(max(size, 1)) if len(rows) else ()
