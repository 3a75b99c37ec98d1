"""The smallest radius at which FGSM or BIM succeeds, found for each row by bisection."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.rows import indices, per_row
from brinkline.search.batches import first_look, for_each_batch
from brinkline.search.bracket import search_smallest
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
        search_smallest(passes, first, limit, growth=1.2, tolerance=tolerance)
        found = indices(smallest.isfinite())
        judge.submit(rows[found], stepped(found, smallest[found]))

    for_each_batch(judge, attack)


@dataclass
class _IterativeSign(Rule[State]):
    """BIM with a radius of its own for each job, ending at the first success."""

    radii: Tensor
    steps: int

    def start(self, batch: Batch, given: Tensor | None) -> State:
        return State(batch.region.origin)

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return batch.goal.log_odds(logits)

    def advance(self, state: State, batch: Batch, seen: Seen) -> Tensor:
        region, radius = batch.region, self.radii[batch.job]
        norm, origin = region.threat.norm, region.origin
        length = per_row(radius * min(1.0, 2.5 / self.steps), origin)
        change = (state.point - origin).addcmul_(norm.steepest(seen.gradient), length, value=-1)
        change = norm.project(change, radius, region.lower - origin, region.upper - origin)
        state.point = region.clip(origin + change)
        return seen.fooled | (batch.step >= self.steps)


def bim_min(judge: Judge, *, steps: int = 10, tolerance: float = 0.01) -> None:
    problem = judge.problem

    def attack(rows: Tensor) -> None:
        def passes(entries: Tensor, radius: Tensor) -> Tensor:
            jobs = Jobs.on(problem, rows[entries])
            return run(_IterativeSign(radius, steps), judge, jobs, Keep.CLOSEST).score.isfinite()

        region = problem.threat.around(problem.x[rows])
        _, _, estimate = first_look(problem, rows)
        limit = region.reach()
        first = torch.minimum(estimate, limit / 4)
        search_smallest(passes, first, limit, growth=1.5, tolerance=tolerance)

    for_each_batch(judge, attack)
