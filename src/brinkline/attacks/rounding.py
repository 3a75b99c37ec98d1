"""Examples on a grid, such as real 8-bit images: round, and repair greedily what rounding undid."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.norms import LINF, VALUE_COUNT
from brinkline.core.region import Region
from brinkline.core.rows import indices, per_row
from brinkline.core.threat import Threat
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Batch, Jobs, Rule, Seen, State

_STEPS = 40
_CONFINED_STEPS = 15
# Where the repair fails, it starts again from the change made longer by these shares.
_STRETCHES = (0, 0.02, 0.05, 0.15, 0.5, 2, 10)


@dataclass
class _OnGrid(State):
    level: Tensor
    slope: Tensor  # a running mean, or the moves would go to and fro across a kink
    # The levels that keep the distance that the example had.
    lowest: Tensor
    highest: Tensor


@dataclass
class _Repair(Rule[_OnGrid]):
    """Move by one level the values that gain most margin for the change that they add."""

    confidence: float = 0.0

    def start(self, batch: Batch, given: Tensor | None) -> _OnGrid:
        assert given is not None
        region, norm = batch.region, batch.region.threat.norm
        exact, home = _levels(given, region), _levels(region.origin, region)
        room = torch.full_like(given, torch.inf)
        if norm is LINF:
            room = per_row(LINF.size(exact - home).ceil(), given)
        elif norm.counts:
            room = room.masked_fill(given == region.origin, 0)
        level, home = exact.round(), home.round()
        return _OnGrid(
            _point(level, region), level, torch.zeros_like(given), home - room, home + room
        )

    def advance(self, state: _OnGrid, batch: Batch, seen: Seen) -> Tensor:
        state.slope = state.slope.lerp(
            seen.gradient, per_row(1 / (batch.step + 1), seen.gradient).to(state.slope)
        )
        region, way = batch.region, -state.slope.sign()
        level = state.level + way
        moved = _point(level, region)
        confined = per_row(batch.step < _CONFINED_STEPS, level)
        allowed = ~confined | ((state.lowest <= level) & (level <= state.highest))
        gain = (state.point - moved) * state.slope * (allowed & (region.clip(moved) == moved))
        # A step back towards the row is free; a step away adds this to the squared distance.
        cost = (2 * way * (state.level - _levels(region.origin, region)) + 1).clamp_min(1)
        order = (gain / cost).flatten(1).argsort(dim=1, descending=True, stable=True)
        gained = gain.flatten(1).gather(1, order).cumsum(1)
        # Close half of the gap at a time: a large one takes few steps, a small one a single value.
        count = 1 + (gained < (seen.gap + self.confidence)[:, None] / 2).sum(1)
        state.level = state.level + VALUE_COUNT.keep_best(way * (gain > 0), gain / cost, count)
        state.point = _point(state.level, region)
        return seen.fooled | (batch.step + 1 >= _STEPS)


def round_and_repair(exact: Judge, threat: Threat, confidence: float = 0.0) -> Judge:
    """A judge that holds the examples on the grid of `threat`. One beyond repair is dropped."""
    problem = replace(exact.problem, threat=threat)
    judge = Judge(problem)
    for stretch in _STRETCHES:
        rows = indices(exact.success & ~judge.success)
        region = problem.threat.around(problem.x[rows])
        start = region.clip(region.origin.lerp(exact.adversarial[rows], 1 + stretch))
        run(_Repair(confidence), judge, Jobs.on(problem, rows, start=start), Keep.CLOSEST)
    return judge


def _levels(point: Tensor, region: Region) -> Tensor:
    return (point - region.threat.grid_start) * _levels_per_unit(region)


def _point(level: Tensor, region: Region) -> Tensor:
    point = region.threat.on_grid(level / _levels_per_unit(region) + region.threat.grid_start)
    # A value that stays at its level must not differ from the row by rounding.
    return torch.where((level - _levels(region.origin, region)).abs() < 1e-3, region.origin, point)


def _levels_per_unit(region: Region) -> Tensor:
    assert region.threat.levels is not None
    return region.threat.levels.to(region.origin)
