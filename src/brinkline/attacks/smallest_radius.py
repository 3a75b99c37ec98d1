"""The smallest radius at which FGSM or BIM succeeds, found for each row by bracketing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.rows import indices, per_row
from brinkline.core.threat import Region
from brinkline.search.batches import first_look, for_each_batch
from brinkline.search.bracket import Bracket, SecantBracket
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Batch, Jobs, Rule, Seen, State


def fgsm_min(judge: Judge, *, tolerance: float = 0.005) -> None:
    problem = judge.problem

    def attack(rows: Tensor) -> None:
        region, goal = problem.threat.around(problem.x[rows]), problem.goal.take(rows)
        _, gradient, estimate = first_look(problem, rows)
        direction = problem.threat.norm.steepest(gradient)
        smallest = torch.full_like(estimate, torch.inf)

        def stepped(entries: Tensor, radius: Tensor) -> Tensor:
            part = region.take(entries)
            return part.clip(part.origin - per_row(radius, direction) * direction[entries])

        def passes(entries: Tensor, radius: Tensor) -> Tensor:
            fooled = goal.take(entries).is_clearly_met(problem.surrogate(stepped(entries, radius)))
            smallest[entries[fooled]] = radius[fooled]
            return fooled

        # A target may win over a short stretch only, so the radius grows slowly from a low start.
        limit = region.reach()
        first = torch.minimum(estimate / 2, limit / 32)
        Bracket(first, limit, growth=1.2, tolerance=tolerance).search(passes)
        found = indices(smallest.isfinite())
        judge.submit(rows[found], stepped(found, smallest[found]))

    for_each_batch(judge, attack)


@dataclass
class _IterativeSign(Rule[State]):
    """BIM from its second point on. The tensors hold one entry for each job."""

    radii: Tensor
    steps: int
    may_stop: Tensor  # at the first success; other jobs run on, to learn their lowest gap
    lowest_gaps: Tensor

    def start(self, batch: Batch, given: Tensor | None) -> State:
        """`given` is the gradient at the clean rows, which every radius shares."""
        assert given is not None
        return State(self._step(batch.region, batch.region.origin, given, self.radii[batch.job]))

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return batch.goal.log_odds(logits)

    def advance(self, state: State, batch: Batch, seen: Seen) -> Tensor:
        job = batch.job
        self.lowest_gaps[job] = self.lowest_gaps[job].fmin(seen.gap)
        state.point = self._step(batch.region, state.point, seen.gradient, self.radii[job])
        return (seen.fooled & self.may_stop[job]) | (batch.step + 1 >= self.steps)

    def _step(self, region: Region, point: Tensor, gradient: Tensor, radius: Tensor) -> Tensor:
        norm, origin = region.threat.norm, region.origin
        length = per_row(radius * min(1.0, 2.5 / self.steps), origin)
        change = (point - origin).addcmul_(norm.steepest(gradient), length, value=-1)
        change = norm.project(change, radius, region.lower - origin, region.upper - origin)
        return region.clip(change.add_(origin))


def bim_min(judge: Judge, *, steps: int = 10, tolerance: float = 0.01) -> None:
    problem = judge.problem

    def attack(rows: Tensor) -> None:
        limit = problem.threat.around(problem.x[rows]).reach()
        margin, gradient, estimate = first_look(problem, rows)
        first = torch.minimum(estimate, limit / 4)
        bracket = SecantBracket(first, limit, margin, growth=1.5, tolerance=tolerance)

        def passes(entries: Tensor, radius: Tensor) -> Tensor:
            decisive = bracket.is_closed_by(bracket.value)[entries]
            rule = _IterativeSign(radius, steps, decisive, torch.full_like(radius, torch.inf))
            jobs = Jobs.on(problem, rows[entries], start=gradient.index_select(0, entries))
            outcome = run(rule, judge, jobs, Keep.CLOSEST)
            bracket.gap[entries] = rule.lowest_gaps
            return outcome.score.isfinite()

        bracket.search(passes)

    for_each_batch(judge, attack)
