"""The five warning signs of masked gradients (Athalye et al. 2018). Passing proves nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brinkline.adapt.eot import mean_logits, with_fixed_draws
from brinkline.attacks.projected import ProjectedGradient
from brinkline.attacks.square import SQUARE_RULES
from brinkline.core import randomness
from brinkline.core.judge import Judge
from brinkline.core.norms import LINF
from brinkline.core.problem import Problem
from brinkline.core.rows import group_records, indices
from brinkline.evaluation.effort import Checks
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Batch, Jobs, Rule, State

_LEAD = 0.02  # of the rows, and more than one of them
_CLEARLY = 0.3  # a smaller difference between two chances of a random model may be luck
_RADII = (0.5, 1, 2, 4)
_UNBOUNDED_TRIES = 3


@dataclass(frozen=True)
class Sign:
    name: str
    shows: bool
    evidence: str


class TextbookPgd(ProjectedGradient):
    """On the cross-entropy itself, saturated or not: the attack that masking defeats."""

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return batch.goal.cross_entropy(logits)


def withstands(problem: Problem, points: Tensor) -> Tensor:
    """Per row, the chance that the point does not fool the model: 0 or 1, unless it is random."""
    scores = problem.model.scores(problem.threat.admit(problem.x, points))
    if problem.model.votes:
        return 1 - (scores.nan_to_num() * problem.goal.wanted).sum(1).float()
    return (~problem.goal.is_met(scores)).float()


def end_points(problem: Problem, rule: Rule[Any], attempt: int = 0) -> Tensor:
    """Each row's best point; on a random model, where the best is mostly luck, its last."""
    judge, rows = Judge(problem), problem.all_rows()
    jobs = Jobs.on(problem, rows, attempt=attempt)
    if problem.model.votes:
        return run(rule, judge, jobs, Keep.LAST).point
    points = run(rule, judge, jobs).point
    points[judge.success] = judge.adversarial[judge.success]
    return points


class Signs:
    def __init__(
        self, problem: Problem, rule_of: Callable[[int], Rule[Any]], checks: Checks, is_random: bool
    ) -> None:
        """`rule_of` makes the white-box attack from its number of steps."""
        self.problem, self.rule_of, self.checks = problem, rule_of, checks
        self.is_random = is_random
        self.scorer = problem.surrogate
        if is_random:
            # On the same draws, or their noise would drown a small radius. Not those of Square.
            self.scorer = with_fixed_draws(mean_logits(problem.surrogate, 8), seed=1)
        self.tries: list[tuple[Tensor, Tensor]] = []  # rows, and points within the radius

    def check(self, so_far: Tensor | None = None) -> list[Sign]:
        """`so_far` holds the chances that another white-box attack has left."""
        self.points = end_points(self.problem, self.rule_of(self.checks.steps))
        self.alone = self._tried(self.problem.all_rows(), self.points)
        self.white = self.alone if so_far is None else self.alone.minimum(so_far.to(self.alone))
        self.rows = indices(self.white > 0.5)
        tests = (self._one_step, self._black_box, self._unbounded, self._corners, self._radii)
        return [test() for test in tests]

    def _one_step(self) -> Sign:
        wins = self._wins(lambda part: end_points(part, self.rule_of(1)))
        return self._lead("One step beats many", wins, "one step", _LEAD)

    def _black_box(self) -> Sign:
        def square(part: Problem) -> Tensor:
            rule = SQUARE_RULES[part.threat.norm](self.checks.queries, first_share=0.3)
            if not self.is_random:
                return end_points(part, rule)
            fixed = replace(part, surrogate=with_fixed_draws(part.surrogate))
            return run(rule, Judge(fixed), Jobs.on(fixed, fixed.all_rows()), Keep.LOWEST_GAP).point

        name, wins = "Black box beats white box", self._wins(square)
        if self.is_random and len(self.rows) >= 3:
            # So few queries seldom break a noisy model outright, so their progress counts too.
            part = self.problem.take(self.rows)
            ends = self.points[self.rows], self.tries[-1][1], part.x
            # The noise is zero, unless the model has a generator of its own.
            by_gradient, by_square, noise = self._closed(part, *ends)
            ahead = int((by_square > 1.15 * by_gradient + 2 * noise.abs().mean()).sum())
            if 2 * ahead > len(part):
                return Sign(name, True, f"Square got further on {ahead} of {len(part)} rows")
        return self._lead(name, wins, "Square", _LEAD)

    def _unbounded(self) -> Sign:
        threat, x = self.problem.threat, self.problem.x
        width = torch.where((threat.upper - threat.lower).isinf(), 4 * x.abs().max(), 0)
        width = width + (threat.upper - threat.lower).nan_to_num(posinf=0)
        left = replace(self.problem, threat=replace(threat, norm=LINF, eps=width.double()))
        left = left.take(self.rows)
        for attempt in range(_UNBOUNDED_TRIES):
            if len(left):
                points = end_points(left, self.rule_of(self.checks.steps << attempt), attempt)
                left = left.take(indices(withstands(left, points) > 0.5))
        evidence = f"{len(left)} of {len(self.problem)} rows stood with no limit on the change"
        return Sign("Unbounded attack fails", len(left) > 0, evidence)

    def _corners(self) -> Sign:
        def lowest_corner(part: Problem) -> Tensor:
            best, lowest = part.x.clone(), part.x.new_full((len(part),), torch.inf)
            jobs = torch.arange(len(part) * self.checks.corners, device=best.device)
            for job in jobs.split(part.surrogate.meter.batch_size):
                rows = job % len(part)
                tried = part.take(rows)
                region, key = tried.threat.around(tried.x), randomness.derive(tried.key, job)
                signs = randomness.signs(key, best.shape[1:]).to(best)
                point = region.project(tried.x + region.steepest(signs))
                margin = tried.goal.margin(part.surrogate.scores(point)).to(lowest)
                lower = group_records(rows, margin, lowest)
                best[rows[lower]], lowest[rows[lower]] = point[lower], margin[lower]
            return best

        return self._lead("Random search wins", self._wins(lowest_corner), "noise", _LEAD / 2)

    def _radii(self) -> Sign:
        problem, threat = self.problem, self.problem.threat
        assert threat.eps is not None
        chances, ends = [], []
        for factor in _RADII:
            scaled = replace(problem, threat=replace(threat, eps=threat.eps * factor))
            rule = self.rule_of(self.checks.steps)
            ends.append(self.points if factor == 1 else end_points(scaled, rule))
            chances.append(self.alone if factor == 1 else withstands(scaled, ends[-1]))
        left = torch.stack(chances)
        drops = bool((left.diff(dim=0).sum(1) > self._slack(_LEAD) * (1 + self.is_random)).any())
        last = indices(left[-1] > 0.5)
        if flat := bool(len(last) > 1 and left[0].sum() - left[-1].sum() < 0.5):
            # A radius too small to break anything still moves the margins, and a larger one more.
            least, most = self._closed(problem.take(last), ends[0][last], ends[-1][last])
            flat = bool(most.sum() <= 1.5 * least.sum())
        shares = ", ".join(f"{share:.0%}" for share in 1 - left.mean(1))
        evidence = f"success was {shares} at half, once, twice and four times the radius"
        return Sign("Success ignores the radius", drops or flat, evidence)

    def _closed(self, part: Problem, *ends: Tensor) -> list[Tensor]:
        """For each set of points, how much of each row's margin it takes away."""
        before, *after = (part.goal.margin(self.scorer.scores(x)) for x in (part.x, *ends))
        return [(before - margin).nan_to_num(0, 0, 0) for margin in after]

    def _wins(self, search: Callable[[Problem], Tensor]) -> float:
        """How many more rows fall to another search."""
        if len(self.rows) == 0:
            return 0.0
        gain = self.white[self.rows] - self._tried(self.rows, search(self.problem.take(self.rows)))
        return float(gain[gain > _CLEARLY].sum())

    def _tried(self, rows: Tensor, points: Tensor) -> Tensor:
        self.tries.append((rows, points))
        return withstands(self.problem.take(rows), points)

    def _lead(self, name: str, wins: float, rival: str, share: float) -> Sign:
        evidence = f"{rival} broke {wins:.0f} of the {len(self.rows)} rows that gradients left"
        return Sign(name, wins > self._slack(share), evidence)

    def _slack(self, share: float) -> float:
        return max(1.0, share * len(self.problem))
