"""For rows of few features: try the whole ball, and refine the best points of many samples.

Among few features a loss often has several basins, and a descent sees only its own. Nor does it
see what rounding to whole numbers undoes. Here every point is rounded before it is scored.
"""

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.evaluation.racing.balls import Balls

_MOST_FEATURES = 128
_MOST_VALUES = 1 << 21  # of the points that are tried at once
# Points, of which the best is refined. On a grid, an example may be one isolated point.
_SAMPLE, _GRID_SAMPLE = 32, 96
_TRIALS = 4  # in each round of refining
_LENGTHS = (1, 0.6, 0.35, 0.2, 0.1, 0.05)  # of those rounds' moves, in radii
_LINES, _DESCENTS = 6, 2  # that tell how far from linear the model is, and how near to falling
_BEND_SLACK = 10
_MOST_SWEEPS = 12  # without a radius, a row is swept again while its example improves
_SHORTENINGS = (0.1, 0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98)


def sweep(judge: Judge, samples: int) -> bool:
    """Says whether it broke a row or, without a radius, found a closer example."""
    problem, first = judge.problem, judge.distance.clone()
    if problem.x.ndim != 2 or problem.x.shape[1] > _MOST_FEATURES:
        return False
    size = max(_MOST_VALUES // (samples * _GRID_SAMPLE * problem.x.shape[1]), 1)
    is_limited, least = problem.threat.eps is not None, int(problem.threat.norm.counts)
    rows = judge.standing() if is_limited else indices(first > least)
    for turn in range(1 if is_limited else _MOST_SWEEPS):
        if len(rows) == 0:
            break
        before = judge.distance[rows]
        with judge.stage("sweep"):
            for part in rows.split(size):
                doubtful = part if turn else part[_in_doubt(judge, part)]
                _refine(judge, doubtful.repeat_interleave(samples), samples, turn)
            rows = rows[(judge.distance[rows] < before) & (judge.distance[rows] > least)]
            if not is_limited and not least:
                shares = problem.x.new_tensor(_SHORTENINGS)[:, None, None]
                shorter = problem.x[rows].lerp(judge.adversarial[rows], shares)
                judge.submit_once(rows.repeat(len(shares)), shorter.flatten(0, 1))
    return bool((judge.distance < first).any())


def _in_doubt(judge: Judge, rows: Tensor) -> Tensor:
    """Descents can be relied on where the gaps bend little beside what is left of them."""
    part = judge.problem.take(rows)
    if part.threat.levels is not None:
        return torch.ones_like(rows, dtype=torch.bool)
    own, point = Balls(part.threat.around(part.x), judge.distance[rows], part.key), part.x
    for _ in range(_DESCENTS):
        point = own.admit(point + own.downhill(part, point))
    each, balls = own.repeated(_LINES, -1)
    ends = balls.admit(balls.anywhere())

    def gaps(points: Tensor, of: Tensor) -> Tensor:
        goal = part.goal.take(of)
        found = goal.gaps(part.surrogate.scores(points)).where(goal.wanted, torch.nan)
        return found.view(len(rows), -1, found.shape[1])

    clean, low = (gaps(points, part.all_rows()) for points in (part.x, point))
    far, halfway = (gaps(points, each) for points in (ends, ends.lerp(part.x[each], 0.5)))
    bend = (clean + far - 2 * halfway).abs().amax(1, keepdim=True)
    return (torch.cat([low, far], 1) <= _BEND_SLACK * bend).flatten(1).any(1)


def _refine(judge: Judge, rows: Tensor, samples: int, turn: int) -> None:
    problem, held = judge.problem, judge.distance.clone()
    sample = torch.arange(len(rows), device=rows.device) % samples
    key = randomness.derive(problem.key[rows], turn * samples + sample)
    point, margin = problem.x[rows], problem.x.new_full(rows.shape, torch.inf)
    size = _SAMPLE if problem.threat.levels is None else _GRID_SAMPLE
    for round_, length in enumerate((None, *_LENGTHS)):
        if len(rows) == 0:
            return
        part, count = problem.take(rows), size if length is None else _TRIALS
        own = Balls(problem.threat.around(part.x), held[rows], key)
        each, balls = own.repeated(count, round_)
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
