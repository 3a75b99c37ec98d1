"""Measure each row's gradient from scores, from its lowest frequency up, and go where it points.

One query gives the slope of every class along one cosine, where a random search learns from it
only whether one move was good. That pays for as long as the model is nearly linear in the ball,
which each round checks. Linf only: in L2 the evolution strategy does as well.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.attacks.queries import directions
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core.rows import Rows, indices
from brinkline.search.batches import leading_classes

_CLASSES = 4
_SHARE = 0.8  # of the budget, at most
_FIRST_ROUND, _SHORTEST_ROUND, _GROWTH = 32, 8, 0.6
_WHITE_PROBES, _MOST_AT_ONCE = 8, 64
# The share of a foretold gain that may be in error: to go on, and to rule a row out.
_USEFUL, _LINEAR = 0.4, 0.25
_SAFETY = 1.25


@dataclass
class _Fit(Rows):
    """For each row, a linear model of the gaps to a few classes."""

    row: Tensor
    middle: Tensor  # of the box that the ball and the bounds leave, so that no probe is clipped
    amplitude: Tensor  # half of its sides
    aim: Tensor
    gap: Tensor  # at the middle
    slope: Tensor  # (rows, classes, values), in amplitudes
    power: Tensor  # the mean squared slope along any one direction, from white noise


def follow_slopes(oracle: Oracle, screens: bool = False) -> Tensor | None:
    """Returns each row's best change, if the slopes held.

    `screens`: the oracle gives up rows that the whole budget could not reach.
    """
    rows, values = indices(oracle.spare() > 0), oracle.origin.shape[1]
    budget = int(oracle.spare()[rows].median()) if len(rows) else 0
    most = min(int(budget * _SHARE), values)
    count = min(_FIRST_ROUND, budget // 8, values)
    if count < _SHORTEST_ROUND or oracle.is_random:
        return None
    rows = indices(oracle.spare() > count + _WHITE_PROBES + 2)
    fit, known = _start(oracle, rows, screens), 0
    best, lowest = torch.zeros_like(oracle.origin), torch.full_like(oracle.size, torch.inf)
    while count > 0 and len(fit.row):
        latest = _measure(oracle, fit, range(known, known + count))
        gains = torch.linalg.vector_norm(fit.slope, 1, dim=2)
        change, margin, error = _try_corner(oracle, fit, gains)
        better = indices(margin < lowest[fit.row])
        best[fit.row[better]], lowest[fit.row[better]] = change[better], margin[better]
        if error.median() >= _USEFUL:
            return best if known else None
        if screens and known and (error < _LINEAR).float().mean() >= 0.75:
            unseen = min(budget, values) - known - count
            reach = _reach(fit, gains, unseen * latest.maximum(fit.power))
            oracle.give_up(fit.row[(fit.gap > reach).all(1) & (error < _LINEAR)])
        known += count
        count = min(max(int(known * _GROWTH), count), most - known)
        fit = fit.take(indices(oracle.spare()[fit.row] >= count + 2))
    return best


def _start(oracle: Oracle, rows: Tensor, screens: bool) -> _Fit:
    low, high = oracle.low[rows].clamp_min(-1), oracle.high[rows].clamp_max(1)
    middle, amplitude = (low + high) / 2, (high - low) / 2
    goal = oracle.problem.goal.take(rows)
    gaps = goal.gaps(oracle.scores(rows, middle[:, None])[:, 0]).to(middle)
    aim = leading_classes(goal, -gaps, _CLASSES)
    gap, slope = gaps.gather(1, aim), middle.new_zeros(*aim.shape, middle.shape[1])
    fit = _Fit(rows, middle, amplitude, aim, gap, slope, torch.zeros_like(gap))
    if screens:
        signs = directions.white(oracle, _WHITE_PROBES).sign()
        fit.power = _rises(oracle, fit, signs).square().mean(2) / oracle.free_values
    return fit


def _measure(oracle: Oracle, fit: _Fit, ranks: range) -> Tensor:
    """Add the slopes along these cosines to the fit. Returns their mean square."""
    total = torch.zeros_like(fit.gap)
    for first in ranks[::_MOST_AT_ONCE]:
        waves = directions.cosines(oracle, first, min(first + _MOST_AT_ONCE, ranks.stop))
        lengths = waves.norm(dim=1)
        slopes = _rises(oracle, fit, waves) / lengths
        fit.slope.flatten(0, 1).addmm_(slopes.flatten(0, 1), waves / lengths[:, None])
        total += slopes.square().sum(2)
    return total / len(ranks)


def _rises(oracle: Oracle, fit: _Fit, waves: Tensor) -> Tensor:
    """How far each wave raises each gap, shaped (rows, classes, waves)."""
    rises = []
    for part in oracle.chunks(len(fit.row), len(waves)):
        rows, aim = fit.row[part], fit.aim[part, None].expand(-1, len(waves), -1)
        probes = torch.addcmul(fit.middle[part, None], fit.amplitude[part, None], waves)
        scores = oracle.scores(rows, probes)
        goal = oracle.problem.goal.take(rows.repeat_interleave(len(waves)))
        gaps = goal.gaps(scores.flatten(0, 1)).view_as(scores).gather(2, aim).to(waves)
        rises.append(gaps.mT - fit.gap[part, :, None])
    return torch.cat(rises).nan_to_num_(0, 0, 0)


def _try_corner(oracle: Oracle, fit: _Fit, gains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The best change by the fit, its margin, and the fit's error as a share of the gain.

    A rugged model often falls as foretold, but then it falls at the opposite corner too.
    """
    foretold, nearest = (fit.gap - gains).min(1)
    uphill = fit.slope.take_along_dim(nearest[:, None, None], 1).sign_() * fit.amplitude[:, None]
    corners = fit.middle[:, None] + torch.cat([-uphill, uphill], 1)
    margin, opposite = oracle.ask(fit.row, corners).unbind(1)
    middle = fit.gap.amin(1)
    missed = (margin - foretold) / (middle - foretold)
    bent = (opposite + margin - 2 * middle) / (opposite - margin)
    return corners[:, 0], margin, torch.maximum(missed.abs(), bent.abs()).nan_to_num_(torch.inf)


def _reach(fit: _Fit, gains: Tensor, power_to_come: Tensor) -> Tensor:
    """A gain grows as the length of the known gradient does."""
    known = torch.linalg.vector_norm(fit.slope, dim=2).square()
    reach: Tensor = _SAFETY * gains * (1 + power_to_come / known).sqrt()
    return reach
