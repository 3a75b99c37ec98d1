"""Which classes to aim at, when there are too many to try them all."""

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.norms import LINF, dot
from brinkline.core.problem import Problem
from brinkline.core.region import Region
from brinkline.core.rows import per_row
from brinkline.search.batches import Linearised, in_batches, leading_classes

_MEASURED_PER_KEPT = 6
_PROBES = 16
_PROBE_SIZE = 0.01  # as a share of the row's largest value, or of 1
_SECANT_STEPS = 3


def nearest_classes(problem: Problem, rows: Tensor, count: int) -> Tensor:
    """Per row, up to `count` wanted classes, those that seem nearest first."""
    return in_batches(problem.surrogate, rows, lambda part: _nearest(problem.take(part), count))


def _nearest(problem: Problem, count: int) -> Tensor:
    goal, wanted = problem.goal, int(problem.goal.wanted.sum(1).max())
    if wanted <= count:
        return leading_classes(goal, problem.surrogate(problem.x), count)
    here, region = Linearised(problem.surrogate, problem.x), problem.threat.around(problem.x)
    merit, measured = here.logits, _MEASURED_PER_KEPT * count
    if wanted > measured:
        # A low logit can still be near if it is steep. A class goes on by its better rank.
        rough = goal.gaps(merit) / rough_slopes(problem, merit, _PROBES)
        merit = -torch.minimum(_ranks(-merit), _ranks(rough)).to(merit)
    aims = leading_classes(goal, merit, measured)
    gaps = goal.gaps(here.logits).gather(1, aims).to(problem.x)
    pairs = zip(gaps.unbind(1), here.margin_gradients(goal, aims), strict=True)
    distances = torch.stack([_linear_distance(region, *pair) for pair in pairs], 1)
    return aims.gather(1, distances.argsort(stable=True)[:, :count])


def rough_slopes(problem: Problem, logits: Tensor, probes: int) -> Tensor:
    """The slope of the margin to every class at once, up to one factor for each row.

    It takes forward passes alone, each along a random direction. `logits` are the clean rows'.
    """
    region, gaps = problem.threat.around(problem.x), problem.goal.gaps(logits)
    squares = torch.zeros_like(gaps)
    for probe in range(probes):
        point = _nearby(region, randomness.derive(problem.key, probe))
        moved = problem.goal.gaps(problem.surrogate.scores(point)) - gaps
        squares += moved.nan_to_num(0, 0, 0).square()
    return squares.sqrt().clamp_min(1e-20)


def _nearby(region: Region, key: Tensor) -> Tensor:
    """A random point that differs in every value: in the ball, if that has such points."""
    if region.threat.eps is not None and not region.threat.norm.sparse:
        return region.random_point(key)
    size = per_row(_PROBE_SIZE * LINF.size(region.origin).clamp_min(1), region.origin)
    return region.clip(region.origin + size * randomness.signs(key, region.origin.shape[1:]))


def _ranks(values: Tensor) -> Tensor:
    return values.argsort(stable=True).argsort()


def _linear_distance(region: Region, gap: Tensor, gradient: Tensor) -> Tensor:
    """Nearly the smallest change in the box that closes `gap`, if the margin is linear."""
    norm = region.threat.norm
    radius = (gap / norm.slope(gradient)).nan_to_num(0, 0)
    for _ in range(_SECANT_STEPS):
        radius = radius.ceil().clamp_min(1) if norm.counts else radius
        gain = dot(gradient, norm.best_within(-gradient, radius, *region.room())).neg_()
        radius = torch.minimum((radius * gap / gain).nan_to_num(torch.inf), region.reach())
    return radius
