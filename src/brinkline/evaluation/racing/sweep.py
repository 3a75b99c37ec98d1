"""For rows of few features: try the whole ball, and refine the best points of many samples.

Among few features a loss often has several basins, and a descent sees only its own. Nor does it
see what rounding to whole numbers undoes. Here every point is rounded before it is scored.
"""

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.judge import Judge
from brinkline.core.norms import LINF, VALUE_COUNT, clip
from brinkline.core.problem import Problem
from brinkline.core.rows import indices
from brinkline.core.threat import Region

_MOST_FEATURES = 128
_MOST_VALUES = 1 << 20  # of the points that are tried at once
_SAMPLE = 32  # points, of which the best is refined
_TRIALS = 4  # in each round of refining
_LENGTHS = (1, 0.6, 0.35, 0.2, 0.1, 0.05)  # of those rounds' moves, in radii


def sweep(judge: Judge, samples: int) -> bool:
    """Says whether it broke a row."""
    problem, standing = judge.problem, judge.standing()
    if problem.x.ndim != 2 or problem.x.shape[1] > _MOST_FEATURES or len(standing) == 0:
        return False
    size = max(_MOST_VALUES // (samples * _SAMPLE * problem.x.shape[1]), 1)
    with judge.stage("sweep"):
        for rows in standing.split(size):
            _refine(judge, rows.repeat_interleave(samples), samples)
    return len(judge.standing()) < len(standing)


def _refine(judge: Judge, rows: Tensor, samples: int) -> None:
    problem = judge.problem
    sample = torch.arange(len(rows), device=rows.device) % samples
    key = randomness.derive(problem.key[rows], sample)
    point, margin = problem.x[rows], problem.x.new_full(rows.shape, torch.inf)
    for round_, length in enumerate((None, *_LENGTHS)):
        part, count = problem.take(rows), _SAMPLE if length is None else _TRIALS
        each = torch.arange(len(rows), device=rows.device).repeat_interleave(count)
        tried = part.take(each)
        salt = round_ * _SAMPLE + torch.arange(len(each), device=rows.device) % count
        keys, region = randomness.derive(key[each], salt), problem.threat.around(tried.x)
        points = _anywhere(region, keys)
        if length is not None:
            points = _near(region, keys, point[each], points, _downhill(part, point)[each], length)
        points = problem.threat.admit(tried.x, points)
        margins = tried.goal.margin(problem.surrogate.scores(points)).nan_to_num(torch.inf)
        best, place = margins.to(margin).view(-1, count).min(1)
        better = indices(best < margin)
        point[better], margin[better] = points[better * count + place[better]], best[better]
        fooling = better[margin[better] <= 0]
        judge.submit_once(rows[fooling], point[fooling])
        left = ~judge.success[rows]
        rows, key, point, margin = rows[left], key[left], point[left], margin[left]
        if len(rows) == 0:
            return


def _anywhere(region: Region, key: Tensor) -> Tensor:
    """A random point, often on the ball's surface or on one of its edges or corners."""
    threat, features = region.threat, region.origin.shape[1]
    fall, rise = region.room()
    if not threat.norm.counts:
        fall, rise = (clip(side, -region.eps, region.eps) for side in (fall, rise))
    change = fall.lerp(rise, (1.5 * _uniform(region, key, 0, features) - 0.25).clamp(0, 1))
    if threat.norm is LINF:
        return region.origin + change
    worth = _uniform(region, key, 1, features) * (change != 0)
    if threat.norm.counts:
        return region.origin + VALUE_COUNT.keep_best(change, worth, region.eps.expand(len(key)))
    count, share = _uniform(region, key, 2, 2).unbind(1)
    change = VALUE_COUNT.keep_best(change, worth, (features + 1) ** count)
    size = threat.norm.size(threat.relative(change)).clamp_min(1e-30)
    return region.origin + change * ((0.4 + 2 * share).clamp_max(1) / size)[:, None]


def _near(
    region: Region, key: Tensor, point: Tensor, other: Tensor, downhill: Tensor, length: float
) -> Tensor:
    """`point`, moved some way downhill and some way towards `other`."""
    down, across, loose = _uniform(region, key, 3, 3)[..., None].unbind(1)
    threat = region.threat
    if threat.norm.counts:  # either other values of the same features, or other features
        fall, rise = region.room()
        values = point + length * down * (rise - fall) * downhill * (point != region.origin)
        return torch.where(loose < 0.5, values, other)
    moved = point.lerp(other, length * across**2) + 2 * length * down * downhill
    if threat.levels is None:
        return moved
    # So that a move shorter than half a step is not always rounded away.
    shake = (_uniform(region, key, 4, point.shape[1]) - 0.5) * (loose < 0.5)
    return moved + torch.where(threat.levels > 0, shake / threat.levels, 0).to(moved)


def _downhill(part: Problem, point: Tensor) -> Tensor:
    """A move of one radius against the margin's gradient; in L0, just its signs."""
    model, slopes = part.surrogate, []
    for rows in part.all_rows().split(model.meter.batch_size):
        slopes.append(model.gradient(point[rows], part.goal.take(rows).margin)[2])
    slope = part.threat.around(part.x).unblocked(torch.cat(slopes), point)
    return -slope.sign() if part.threat.norm.counts else -part.threat.steepest(slope)


def _uniform(region: Region, key: Tensor, salt: int, count: int) -> Tensor:
    return randomness.uniform(randomness.derive(key, salt), [count]).to(region.origin)
