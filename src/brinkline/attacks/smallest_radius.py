"""The smallest radius at which FGSM or BIM succeeds, found for each row by bracketing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.attacks.first_look import first_look, with_distances
from brinkline.attacks.projected import step_share
from brinkline.core.goal import rounding_noise
from brinkline.core.judge import Judge
from brinkline.core.region import Region
from brinkline.core.rows import indices, per_row
from brinkline.search.bracket import SecantBracket
from brinkline.search.disputes import press_on, run_closest
from brinkline.search.rule import Batch, Jobs, Rule, Seen, State


def fgsm_min(judge: Judge, *, tolerance: float = 0.005) -> None:
    problem = judge.problem
    look, estimate, limit = with_distances(problem, first_look(judge))
    region, goal = problem.threat.around(problem.x[look.row]), problem.goal.take(look.row)
    direction = problem.threat.norm.steepest(look.gradient)
    # A target may win over a short stretch only, so the radius grows slowly from a low start.
    first = torch.minimum(estimate / 2, limit / 32)
    bracket = SecantBracket(first, limit, look.margin, growth=1.2, tolerance=tolerance)

    def stepped(entries: Tensor, radius: Tensor) -> Tensor:
        part, way = region.take(entries), direction.index_select(0, entries)
        return part.clip(torch.addcmul(part.origin, way, per_row(radius, way), value=-1))

    def passes(entries: Tensor, radius: Tensor) -> Tensor:
        logits = problem.surrogate.scores(stepped(entries, radius))
        gap = goal.take(entries).margin(logits) + rounding_noise(logits)
        bracket.gap[entries] = gap.to(radius)
        return gap < 0

    bracket.search(passes)
    found = indices(bracket.passed.isfinite())
    rows, points = look.row[found], stepped(found, bracket.passed[found])
    disputed = ~judge.submit(rows, points)
    press_on(judge, rows[disputed], points[disputed])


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
        length = per_row(radius * step_share(self.steps), origin)
        change = (point - origin).addcmul_(norm.steepest(gradient), length, value=-1)
        change = norm.project(change, radius, region.lower - origin, region.upper - origin)
        return region.clip(change.add_(origin))


def bim_min(judge: Judge, *, steps: int = 10, tolerance: float = 0.01) -> None:
    problem = judge.problem
    look, estimate, limit = with_distances(problem, first_look(judge))
    first = torch.minimum(estimate, limit / 4)
    bracket = SecantBracket(first, limit, look.margin, growth=1.5, tolerance=tolerance)

    def passes(entries: Tensor, radius: Tensor) -> Tensor:
        decisive = bracket.is_closed_by(bracket.value)[entries]
        rule = _IterativeSign(radius, steps, decisive, torch.full_like(radius, torch.inf))
        jobs = Jobs.on(problem, look.row[entries], start=look.gradient.index_select(0, entries))
        outcome = run_closest(rule, judge, jobs)
        bracket.gap[entries] = rule.lowest_gaps
        return outcome.score.isfinite()

    bracket.search(passes)
