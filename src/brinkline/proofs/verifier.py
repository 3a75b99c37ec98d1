"""Prove rows by the cheapest method that will do."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brinkline.core.judge import NO_ANSWER, Judge
from brinkline.core.problem import Problem
from brinkline.proofs.bounding.bounds import CACHED_VALUES, Bounds
from brinkline.proofs.bounding.margins import Margins
from brinkline.proofs.bounding.reach import Reach
from brinkline.proofs.bounding.rounding import allowances
from brinkline.proofs.budget import Budget, Spent
from brinkline.proofs.plan import Method, Plan
from brinkline.proofs.reading.network import Network
from brinkline.proofs.refining.refiner import Refiner

_FORMS_PER_ROW = 16  # rows are bounded together only while each can have so many at once
_WIDE_MISS = 0.1  # of `Margins.needed`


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
        classes, standing = problem.goal.wanted.shape[1], judge.standing()
        scores, by_intervals = zeros.new_zeros(len(key), classes), zeros + torch.inf
        for rows in _batches(standing, CACHED_VALUES // (self.graph.values_per_row + classes**2)):
            part = problem.take(rows)
            scores[rows] = problem.model.scores(part.x).double()
            margins, bounds = self.by_intervals(part, scores[rows])
            # On a tie, the judge's own answer counts.
            known = judge.clean_answer[rows]
            is_right = known.where(known != NO_ANSWER, scores[rows].argmax(1)) == part.goal.label
            progress.method[rows[is_right & margins.proved]] = Method.INTERVALS
            needed = margins.needed(bounds.centre[-1])
            by_intervals[rows] = needed.where(is_right & ~margins.proved, torch.inf)
        if self.plan.strongest >= Method.CROWN:
            order = by_intervals.argsort(stable=True)
            self._crown_in_turn(problem, scores, order[by_intervals[order].isfinite()], progress)
        return progress

    def _crown_in_turn(
        self, problem: Problem, scores: Tensor, order: Tensor, progress: Progress
    ) -> None:
        """Intervals rank the rows much as CROWN will, so a long run of wide misses is the end."""
        widest = max(walk.width for walk in self.graph.walks.values())
        at_once = CACHED_VALUES // (widest * _FORMS_PER_ROW)
        misses = 0
        for rows in _batches(order, at_once):
            if misses >= self.plan.crown_patience:
                return
            part = problem.take(rows)
            budget = Budget(math.inf, self.plan.seconds * len(rows), problem.model.meter.deadline)
            progress.method[rows] = Method.OUT_OF_BUDGET
            with suppress(Spent):
                margins, bounds = self.by_crown(part, scores[rows], budget)
                progress.method[rows] = torch.where(margins.proved, Method.CROWN, Method.NONE)
                needed = margins.needed(bounds.centre[-1])
                progress.needed[rows] = needed.masked_fill(margins.proved, torch.inf)
                progress.seconds[rows] = budget.elapsed / len(rows)
                for is_wide in (needed > _WIDE_MISS).tolist():
                    misses = misses + 1 if is_wide else 0

    def finish_near_misses(self, judge: Judge, progress: Progress) -> None:
        """If only such rows are open, this is quicker than an attack. It does not branch."""
        is_open = (progress.method <= Method.NONE) & ~judge.success
        if (progress.needed[is_open] <= _WIDE_MISS).all():
            plan = replace(self.plan, strongest=min(self.plan.strongest, Method.CUTS), patience=1)
            Verifier(self.network, plan).refine(judge, progress)

    def refine(self, judge: Judge, progress: Progress) -> None:
        """The dearer methods, on the rows that are nearest to a proof first."""
        plan, problem, failures = self.plan, judge.problem, 0
        order = progress.needed.argsort(stable=True)
        hopeful = ((progress.needed < 1) & (progress.method <= Method.NONE) & ~judge.success)[order]
        work_left = plan.work + plan.mean_work * len(problem)
        for row in _batches(order[hopeful], 1) if plan.strongest >= Method.SLOPES else ():
            if failures >= plan.patience or work_left <= 0:
                return
            seconds = plan.seconds - float(progress.seconds[row])
            budget = Budget(plan.work, seconds, problem.model.meter.deadline)
            part, method = problem.take(row), Method.OUT_OF_BUDGET
            with suppress(Spent):
                margins, bounds = self.by_crown(part, problem.model.scores(part.x), budget)
                method = Refiner(judge, row, bounds, plan.strongest).prove(margins)
            progress.method[row], work_left = method, work_left - budget.used
            progress.seconds[row] += budget.elapsed
            failures = 0 if method > Method.NONE else failures + 1

    def by_intervals(self, part: Problem, scores: Tensor) -> tuple[Margins, Bounds]:
        margins, bounds = self._start(part, Budget(), tighten=False)
        # Where this is skipped, no row is proved even without an allowance.
        if margins.proved.any():
            margins.allowance = margins.between(allowances(self.network, bounds, scores), 1)
        return margins, bounds

    def by_crown(self, part: Problem, scores: Tensor, budget: Budget) -> tuple[Margins, Bounds]:
        margins, bounds = self._start(part, budget, tighten=True)
        margins.allowance = margins.between(allowances(self.network, bounds, scores), 1)
        margins.by_crown(bounds)
        return margins, bounds

    def _start(self, part: Problem, budget: Budget, tighten: bool) -> tuple[Margins, Bounds]:
        margins = Margins.of(self.network.by_logit(part.goal.wanted))
        bounds = Bounds(self.graph, part.x, Reach.of(part.threat, part.x), budget, tighten)
        margins.by_intervals(bounds)
        return margins, bounds


def _batches(rows: Tensor, size: int) -> tuple[Tensor, ...]:
    return rows.split(max(size, 1)) if len(rows) else ()
