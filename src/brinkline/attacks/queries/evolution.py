"""An evolution strategy on the boundary: turn each row's direction towards the probes that fool.

The probes' distance is steered so that half of them fool, where a label tells most. So no query
goes to a line search, as it does in HopSkipJump. The probes are far apart, which smooths a
forest's steps and a random model's noise, and they are orthogonal to the direction so far, so that
they measure only what it still lacks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.attacks.queries import directions
from brinkline.attacks.queries.directions import unit
from brinkline.attacks.queries.lines import bisect, farthest
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core.norms import LINF, clip
from brinkline.core.rows import Rows, indices

_PROBES, _LAST_STEPS = 16, 10
# After n queries, one more turns a direction by about RATE / sqrt(n + START_WORTH) radians.
_RATE, _START_WORTH, _COOLING = 2.0, 20, 0.6
_FASTEST = 4.0  # over the root of the number of values
_FINE = (0.15, 0.03)  # likewise, at first and at last
_WIDEST = 0.8  # the probes' spread, beside the distance
_CYCLES = (3.0, 6.0)  # of the probes on an image, at first and at last
_SATURATION = 1.5  # in Linf, an average value of a direction is this many times the distance
_BEYOND_BOX = 2  # how far a direction may point out of the box, in spreads of the probes
_RANDOM_SHARE = 0.7  # of the probes; half may be what noise alone fools, which tells nothing
_CHECK_EVERY = 4
_DRAWN_VALUES, _DRAWN_ROUNDS = 1 << 17, 8
FEW_VALUES = 100  # below this, a probe is often better than the direction it came from


@dataclass
class _Walk(Rows):
    row: Tensor
    direction: Tensor  # of length 1
    distance: Tensor
    gain: Tensor  # of the distance's steering
    error: Tensor  # the share of the last probes that fooled, as -1 to 1
    low: Tensor
    high: Tensor
    most: Tensor  # a limit on the distance, for when nothing fools


def evolve(
    oracle: Oracle, rows: Tensor, start: Tensor, held: int = 0, is_fine: bool = False
) -> Tensor:
    """From the changes `start`, which should be near the boundary. Returns the last directions.

    Each row keeps `held` queries. `is_fine`: the start is all but optimal, so steps are small.
    """
    is_linf, ends = oracle.norm is LINF, unit(start)
    distance = LINF.size(start) if is_linf else start.norm(dim=1)
    gain, error = torch.full_like(distance, 0.01 if is_fine else 0.1), torch.zeros_like(distance)
    low, high = oracle.low[rows], oracle.high[rows]
    most = 4 * distance.clamp_min(distance.median())
    walk = _Walk(rows, ends.clone(), distance, gain, error, low, high, most)
    spare = int(oracle.spare()[rows].median()) - held
    checks = oracle.stops_early / _CHECK_EVERY
    rounds = int((spare - _LAST_STEPS) / (_PROBES + checks))
    places = torch.arange(len(rows), device=rows.device)
    for turn, noise in enumerate(_noises(oracle, rounds)):
        is_open = oracle.spare()[walk.row] >= _PROBES + _LAST_STEPS + held
        if not is_open.all():
            _finish(oracle, walk.take(indices(~is_open)))
            ends[places] = walk.direction
            walk, places = walk.take(indices(is_open)), places[is_open]
            if len(places) == 0:
                return ends
        progress, root = turn / rounds, math.sqrt(oracle.free_values)
        rate = _RATE / math.sqrt(turn * _PROBES + _START_WORTH) * (1 - _COOLING * progress)
        rate = _FINE[0] * (_FINE[1] / _FINE[0]) ** progress / root if is_fine else rate
        _turn(oracle, walk, noise, min(rate, _FASTEST / root))
        if oracle.stops_early and turn % _CHECK_EVERY == _CHECK_EVERY - 1:
            radius = torch.full_like(walk.distance, oracle.radius)
            oracle.fools(walk.row, farthest(oracle, walk.row, walk.direction, radius))
    _finish(oracle, walk)
    ends[places] = walk.direction
    return ends


def _noises(oracle: Oracle, rounds: int) -> Iterator[Tensor]:
    """Each round's probes. Small ones are drawn for several rounds at once, which is cheaper."""
    together = min(max(_DRAWN_VALUES // (_PROBES * oracle.origin.shape[1]), 1), _DRAWN_ROUNDS)
    for turn in range(0, rounds, together):
        count = min(together, rounds - turn)
        cycles = _CYCLES[0] * (_CYCLES[1] / _CYCLES[0]) ** ((turn + count // 2) / rounds)
        yield from directions.smooth(oracle, count * _PROBES, cycles).split(_PROBES)


def _turn(oracle: Oracle, walk: _Walk, noise: Tensor, rate: float) -> None:
    root = math.sqrt(oracle.free_values)
    spread = min(_WIDEST, rate * root)
    along = walk.direction @ noise.T
    margins = torch.empty_like(along)
    keep = oracle.free_values < FEW_VALUES and not oracle.is_random
    for part in oracle.chunks(len(along), _PROBES):
        kept = (1 - spread * along[part])[:, :, None]
        probes = torch.addcmul(spread * noise, kept, walk.direction[part, None])
        changes = _scaled(oracle, probes, walk.distance[part, None, None])
        margins[part] = oracle.ask(walk.row[part], changes, keep)
    fooled = (margins < 0).to(margins)
    weights = _ranks(margins) if oracle.has_scores else 2 * (fooled - fooled.mean(1, keepdim=True))
    pull = weights @ noise - (weights * along).sum(1, keepdim=True) * walk.direction
    turned = torch.add(walk.direction, pull, alpha=rate)
    walk.direction = unit(_near_box(oracle, walk, turned, _BEYOND_BOX * spread / root))
    # Errors of one sign call for bolder steering, and errors that alternate for less.
    error = 2 * (fooled.mean(1) - (_RANDOM_SHARE if oracle.is_random else 0.5))
    walk.gain = (walk.gain * (error * walk.error).exp()).clamp_(1e-4, 0.3)
    walk.distance, walk.error = (walk.distance * (-error * walk.gain).exp()).fmin(walk.most), error
    if oracle.is_random and oracle.has_radius and not oracle.norm.counts:
        walk.distance.clamp_min_(oracle.radius)


def _scaled(oracle: Oracle, direction: Tensor, distance: Tensor) -> Tensor:
    """The change that a direction stands for. It is overwritten."""
    if oracle.norm is LINF:
        direction.mul_(_SATURATION * math.sqrt(oracle.free_values)).clamp_(-1, 1)
    return direction.mul_(distance)


def _near_box(oracle: Oracle, walk: _Walk, direction: Tensor, slack: float) -> Tensor:
    """Values far outside the box would take up the direction's length, and never come back."""
    distance = walk.distance[:, None]
    low, high = walk.low / distance, walk.high / distance
    if oracle.norm is LINF:
        scale = _SATURATION * math.sqrt(oracle.free_values)
        low, high = torch.where(low > -1, low / scale, -1), torch.where(high < 1, high / scale, 1)
    return clip(direction, low - slack, high + slack)


def _ranks(margins: Tensor) -> Tensor:
    """Higher for lower margins, equal for ties, and with a variance of about 1."""
    order = (margins[:, None] - margins[:, :, None]).nan_to_num_(0).sign_()
    return order.mean(2).mul_(math.sqrt(3))


def _finish(oracle: Oracle, walk: _Walk) -> None:
    """Find the boundary along the direction itself, which is nearer than the probes were."""
    paths = [walk.direction] + [4 * walk.direction] * (oracle.norm is LINF)  # nearer to a corner
    for direction in paths:

        def path(distance: Tensor, direction: Tensor = direction) -> Tensor:
            return _scaled(oracle, direction.clone(), distance[:, None])

        near, far = 0.7 * walk.distance, 1.4 * walk.distance
        bisect(oracle, walk.row, path, near, far, _LAST_STEPS // len(paths))
