"""Prove rows by the cheapest method that will do."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.judge import NO_ANSWER, Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import indices
from brinkline.proofs.bounding.bounds import CACHED_VALUES, Bounds
from brinkline.proofs.bounding.margins import Margins
from brinkline.proofs.bounding.reach import Reach
from brinkline.proofs.bounding.rounding import allowances
from brinkline.proofs.budget import Budget, Spent
from brinkline.proofs.plan import Method, Plan
from brinkline.proofs.reading.network import Network
from brinkline.proofs.refining.refiner import Refiner

_FORMS_PER_ROW = 16  # rows are bounded together only while each can have so many at once


@dataclass
class Progress:
    """One entry for each row of a part."""

    method: Tensor
    needed: Tensor  # `Margins.needed` where CROWN fell short, and otherwise infinite
    seconds: Tensor


class Verifier:
    def __init__(self, network: Network, plan: Plan) -> None:
        self.network, self.graph, self.plan = network, network.graph, plan

    def bound(self, judge: Judge) -> Progress:
        """Intervals and CROWN, on the rows that are standing, and right when clean."""
        problem, key = judge.problem, judge.problem.key
        zeros = torch.zeros_like(key, dtype=torch.float64)
        progress = Progress(torch.full_like(key, Method.NONE), zeros + torch.inf, zeros)
        width = self.graph.values_per_row + problem.goal.wanted.shape[1] ** 2
        for batch in _batches(judge.standing(), CACHED_VALUES // width):
            part = problem.take(batch)
            scores = problem.model.scores(part.x)
            margins = self.by_intervals(part, scores)
            # On a tie, the judge's own answer counts.
            known = judge.clean_answer[batch]
            is_right = known.where(known != NO_ANSWER, scores.argmax(1)) == part.goal.label
            progress.method[batch[is_right & margins.proved]] = Method.INTERVALS
            if self.plan.strongest < Method.CROWN:
                continue
            at_once = CACHED_VALUES // (max(self.graph.widths.values()) * _FORMS_PER_ROW)
            for few in _batches(indices(is_right & ~margins.proved), at_once):
                rows, left = batch[few], margins.take(few)
                budget = Budget(
                    math.inf, self.plan.seconds * len(few), problem.model.meter.deadline
                )
                progress.method[rows] = Method.OUT_OF_BUDGET
                with suppress(Spent):
                    bounds = self.by_crown(part.take(few), scores[few], left, budget)
                    progress.method[rows] = torch.where(left.proved, Method.CROWN, Method.NONE)
                    needed = left.needed(bounds.centre[-1])
                    progress.needed[rows] = needed.masked_fill(left.proved, torch.inf)
                    progress.seconds[rows] = budget.elapsed / len(few)
        return progress

    def refine(self, judge: Judge, progress: Progress) -> None:
        """The dearer methods, on the rows that are nearest to a proof first."""
        plan, problem, failures = self.plan, judge.problem, 0
        order = progress.needed.argsort(stable=True)
        hopeful = (progress.needed[order] < 1) & ~judge.success[order]
        work_left = plan.work + plan.mean_work * len(problem)
        for row in _batches(order[hopeful], 1) if plan.strongest >= Method.SLOPES else ():
            if failures >= plan.patience or work_left <= 0:
                return
            seconds = plan.seconds - float(progress.seconds[row])
            budget, part = (
                Budget(plan.work, seconds, problem.model.meter.deadline),
                problem.take(row),
            )
            margins, method = self.margins_of(part), Method.OUT_OF_BUDGET
            with suppress(Spent):
                bounds = self.by_crown(part, problem.model.scores(part.x), margins, budget)
                method = Refiner(judge, row, bounds, plan.strongest).prove(margins)
            progress.method[row], work_left = method, work_left - budget.used
            failures = 0 if method > Method.NONE else failures + 1

    def margins_of(self, part: Problem) -> Margins:
        return Margins.of(self.network.by_logit(part.goal.wanted))

    def by_intervals(self, part: Problem, scores: Tensor) -> Margins:
        margins = self.margins_of(part)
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


def _batches(rows: Tensor, size: int) -> tuple[Tensor, ...]:
    return rows.split(max(size, 1)) if len(rows) else ()
