"""For rows of few features: try the whole ball, and refine the best points of many samples.

Among few features a loss often has several basins, and a descent sees only its own. Nor does it
see what rounding to whole numbers undoes. Here every point is rounded before it is scored.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.judge import Judge
from brinkline.core.norms import LINF, VALUE_COUNT, clip
from brinkline.core.problem import Problem
from brinkline.core.rows import Rows, indices
from brinkline.core.threat import Region

_MOST_FEATURES = 128
_MOST_VALUES = 1 << 20  # of the points that are tried at once
_SAMPLE = 32  # points, of which the best is refined
_TRIALS = 4  # in each round of refining
_LENGTHS = (1, 0.6, 0.35, 0.2, 0.1, 0.05)  # of those rounds' moves, in radii
# Without a radius, the ball is a little smaller than a row's closest example, while that improves.
_SMALLER, _MOST_SWEEPS = 0.98, 12
_SHORTENINGS = (0.1, 0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98)


def sweep(judge: Judge, samples: int) -> bool:
    """Says whether it broke a row or, without a radius, found a closer example."""
    problem, first = judge.problem, judge.distance.clone()
    if problem.x.ndim != 2 or problem.x.shape[1] > _MOST_FEATURES:
        return False
    size = max(_MOST_VALUES // (samples * _SAMPLE * problem.x.shape[1]), 1)
    is_limited, least = problem.threat.eps is not None, int(problem.threat.norm.counts)
    rows = judge.standing() if is_limited else indices(first > least)
    for turn in range(1 if is_limited else _MOST_SWEEPS):
        if len(rows) == 0:
            break
        before = judge.distance[rows]
        with judge.stage("sweep"):
            for part in rows.split(size):
                _refine(judge, part.repeat_interleave(samples), samples, turn)
            rows = rows[(judge.distance[rows] < before) & (judge.distance[rows] > least)]
            if not is_limited and not least:
                shares = problem.x.new_tensor(_SHORTENINGS)[:, None, None]
                shorter = problem.x[rows].lerp(judge.adversarial[rows], shares)
                judge.submit_once(rows.repeat(len(shares)), shorter.flatten(0, 1))
    return bool((judge.distance < first).any())


def _refine(judge: Judge, rows: Tensor, samples: int, turn: int) -> None:
    problem, held = judge.problem, judge.distance.clone()
    sample = torch.arange(len(rows), device=rows.device) % samples
    key = randomness.derive(problem.key[rows], turn * samples + sample)
    point, margin = problem.x[rows], problem.x.new_full(rows.shape, torch.inf)
    for round_, length in enumerate((None, *_LENGTHS)):
        part, count = problem.take(rows), _SAMPLE if length is None else _TRIALS
        place = torch.arange(len(rows) * count, device=rows.device)
        each, own = place // count, _Balls(problem.threat.around(part.x), held[rows], key)
        balls = own.take(each)
        balls.key = randomness.derive(balls.key, round_ * _SAMPLE + place % count)
        points = balls.anywhere()
        if length is not None:
            points = balls.near(point[each], points, own.downhill(part, point)[each], length)
        points = balls.admit(points)
        margins = part.goal.take(each).margin(problem.surrogate.scores(points)).to(margin)
        is_of_use = (balls.region.distance(points) < balls.held) & ~margins.isnan()
        best, chosen = margins.where(is_of_use, torch.inf).view(-1, count).min(1)
        better = indices(best < margin)
        point[better], margin[better] = points[better * count + chosen[better]], best[better]
        fooling = better[margin[better] <= 0]
        judge.submit_once(rows[fooling], point[fooling])
        left = judge.distance[rows] == held[rows]
        rows, key, point, margin = rows[left], key[left], point[left], margin[left]
        if len(rows) == 0:
            return


@dataclass
class _Balls(Rows):
    region: Region
    held: Tensor  # the distance of the closest example so far
    key: Tensor

    @property
    def radius(self) -> Tensor:
        """A count, or else per row and feature the longest change."""
        region, norm = self.region, self.region.threat.norm
        if region.threat.eps is not None:
            return region.eps.expand(self.held.shape if norm.counts else region.origin.shape)
        size = self.held.minimum(region.reach() + norm.counts)
        return size - 1 if norm.counts else (_SMALLER * size)[:, None].expand_as(region.origin)

    def anywhere(self) -> Tensor:
        """A random point, often on the ball's surface or on one of its edges or corners."""
        origin, norm, radius = self.region.origin, self.region.threat.norm, self.radius
        (fall, rise), features = self.region.room(), origin.shape[1]
        if not norm.counts:
            fall, rise = (clip(side, -radius, radius) for side in (fall, rise))
        change = fall.lerp(rise, (1.5 * self._uniform(0, features) - 0.25).clamp(0, 1))
        if norm is LINF:
            return origin + change
        worth = self._uniform(1, features) * (change != 0)
        if norm.counts:
            return origin + VALUE_COUNT.keep_best(change, worth, radius)
        count, share = self._uniform(2, 2).unbind(1)
        change = VALUE_COUNT.keep_best(change, worth, (features + 1) ** count)
        size = norm.size(change / radius.clamp_min(1e-30)).clamp_min(1e-30)
        return origin + change * ((0.4 + 2 * share).clamp_max(1) / size)[:, None]

    def near(self, point: Tensor, other: Tensor, downhill: Tensor, length: float) -> Tensor:
        """`point`, moved some way downhill and some way towards `other`."""
        down, across, coin = self._uniform(3, 3)[..., None].unbind(1)
        levels, moved = self.region.threat.levels, point + 2 * length * down * downhill
        if self.region.threat.norm.counts:
            return torch.where(coin < 0.5, moved, other)
        moved += length * across**2 * (other - point)
        if levels is None:
            return moved
        # So that a move shorter than half a step is not always rounded away.
        shake = (self._uniform(4, point.shape[1]) - 0.5) * (coin < 0.5)
        return moved + torch.where(levels > 0, shake / levels, 0).to(moved)

    def downhill(self, part: Problem, point: Tensor) -> Tensor:
        """A move of one radius against the margin's slope; in L0, of the changed features only."""
        model, region, norm = part.surrogate, self.region, part.threat.norm
        batches = part.all_rows().split(model.meter.batch_size)
        slopes = [model.gradient(point[rows], part.goal.take(rows).margin)[2] for rows in batches]
        slope = region.unblocked(torch.cat(slopes), point)
        if norm.counts:
            fall, rise = region.room()
            return slope.sign() * (fall - rise) / 2 * (point != region.origin)
        radius = self.radius
        return -radius * norm.steepest(radius * slope)

    def admit(self, point: Tensor) -> Tensor:
        region, origin, threat = self.region, self.region.origin, self.region.threat
        if threat.eps is not None or threat.norm.counts:
            return threat.admit(origin, point)
        point = origin + threat.norm.project(point - origin, self.radius[:, 0], *region.room())
        nearest = threat.admit(origin, point)
        if threat.levels is None:
            return nearest
        inner = threat.grid.either_side(origin, point, (region.lower, region.upper))[0]
        return nearest.where((region.distance(nearest) < self.held)[:, None], inner)

    def _uniform(self, salt: int, count: int) -> Tensor:
        return randomness.uniform(randomness.derive(self.key, salt), [count]).to(self.held)
