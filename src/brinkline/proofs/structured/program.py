"""Mixed-integer linear programs, built a block at a time, for SciPy's solver."""

import math
import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # its subpackages load on first use

from brinkline.core.streams import output_sent_to
from brinkline.proofs.structured.room import Room

# The solver's own tolerance. Programs are scaled to about 1, and loosened by this much, so that
# "infeasible" is not said of a case on the edge.
TOLERANCE = 1e-6
_TINY = 1e-9  # its small_matrix_value
_OPTIMAL, _INFEASIBLE = 0, 2
_FIRST_TANGENTS = (0.03, 0.1, 0.25, 0.5, 1)


@dataclass(frozen=True)
class Solution:
    values: np.ndarray | None
    bound: float  # no solution costs less: inf if there is none, -inf if time ran out first


class Program:
    def __init__(self) -> None:
        self._variables: list[np.ndarray] = []
        self._entries: list[list[np.ndarray]] = []
        self._limits: list[np.ndarray] = []
        self.width = self._height = 0

    def variables(self, count: int, low: Any = 0, high: Any = 1, whole: Any = False) -> np.ndarray:
        self._variables.append(np.stack([np.broadcast_to(v, count) for v in (low, high, whole)]))
        self.width += count
        return np.arange(self.width - count, self.width)

    def require(self, count: int, *terms: Any, low: Any = -np.inf, high: Any = np.inf) -> None:
        """`count` sums. Each term holds (which sum, variable, factor), in arrays that broadcast."""
        for term in terms:
            row, column, factor = (each.ravel() for each in np.broadcast_arrays(*term))
            self._entries.append([row + self._height, column, factor])
        self._limits.append(np.stack([np.broadcast_to(v, count) for v in (low, high)]))
        self._height += count

    def solve(self, variables: np.ndarray, cost: Any, deadline: float, best: bool) -> Solution:
        """The cheapest solution if `best`, and otherwise the first found."""
        objective = np.zeros(self.width)
        objective[variables] = cost
        low, high, whole = np.concatenate(self._variables, 1)
        given = objective, scipy.optimize.Bounds(low, high), self._sums(np.maximum(-low, high))
        # Fractions are several times quicker, and seldom allow what whole numbers do not.
        relaxed = _call_solver(*given, np.zeros_like(whole), deadline, best)
        values = np.zeros(self.width) if relaxed.values is None else relaxed.values
        if relaxed.bound > -math.inf and (abs(values - values.round()) * whole < 1e-9).all():
            return relaxed
        return _call_solver(*given, whole, deadline, best)

    def _sums(self, largest: np.ndarray) -> Any:
        """The solver takes tiny factors for zero, so the limits give way by what those can add."""
        row, column, factor = map(np.concatenate, zip(*self._entries, strict=True))
        is_tiny = (factor != 0) & (abs(factor) <= _TINY)
        lost = abs(factor[is_tiny]) * largest[column[is_tiny]]
        lost = np.bincount(row[is_tiny], lost, self._height)
        places = row.astype(np.int32), column.astype(np.int32)  # SciPy 1.11 takes no others
        matrix = scipy.sparse.csc_array((factor.astype(float), places), (self._height, self.width))
        low, high = np.concatenate(self._limits, 1)
        return scipy.optimize.LinearConstraint(matrix, low - lost, high + lost)


def _call_solver(
    objective: np.ndarray, bounds: Any, sums: Any, whole: np.ndarray, deadline: float, best: bool
) -> Solution:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        return Solution(None, -math.inf)
    options = {
        "time_limit": min(seconds, 1e9),
        "mip_rel_gap": TOLERANCE if best else 1e9,
        "presolve": False,  # it costs more than it saves on what pruning leaves
    }
    # Some releases of the solver print a line of their own debugging, whatever they are told.
    with open(os.devnull, "w") as nowhere, output_sent_to(nowhere.fileno()):
        result = scipy.optimize.milp(
            objective, integrality=whole, bounds=bounds, constraints=sums, options=options
        )
    # SciPy gives the same status to a program that the solver refuses to read.
    if result.status == _INFEASIBLE and "infeasible" in result.message:
        return Solution(None, math.inf)
    if result.status != _OPTIMAL:
        return Solution(result.x, -math.inf)
    return Solution(result.x, result.mip_dual_bound if whole.any() else result.fun)


class Ball:
    """A row's change as variables of a program. `sizes` sum to its budget over that of `scale`."""

    def __init__(self, program: Program, room: Room, scale: float) -> None:
        self.program, self.room = program, room
        self.free = free = np.flatnonzero(room.low < room.high)
        low, high = (room.low - room.origin)[free], (room.high - room.origin)[free]
        length = high - low if room.power == 0 else scale * room.unit[free]
        # Steps too fine for the solver's tolerance are left to `point`, which rounds.
        count, is_whole = len(free), (room.levels[free] > 0) & (length * TOLERANCE < 1)
        self.step = np.where(is_whole, 1 / room.levels[free].clip(1), length)
        low, high = (
            np.where(is_whole, np.round(v / self.step), v / self.step) for v in (low, high)
        )
        self.moves = program.variables(count, low, high, is_whole)
        self.ratio, each = self.step / length, np.arange(count)
        if room.power == 0:
            self.sizes = program.variables(count, whole=True)
            program.require(count, (each, self.moves, 1), (each, self.sizes, -high), high=0)
            program.require(count, (each, self.moves, 1), (each, self.sizes, -low), low=0)
            self.weight = 1 / max(scale, 0.5)  # with a radius of 0, no change fits
            return
        self.sizes = program.variables(1 if room.power == math.inf else count, high=np.inf)
        self.weight = 1.0
        for way in (-1, 1):
            if room.power == 2:
                for place in _FIRST_TANGENTS:
                    self._touch(each, np.full(count, way * place))
            else:
                terms = (each, self.moves, way * self.ratio), (each, self.sizes, -1)
                program.require(count, *terms, high=0)

    @staticmethod
    def can_describe(room: Room) -> bool:
        return room.power > 0 or bool(np.isfinite(room.high - room.low).all())

    def limit(self, share: float) -> None:
        self.program.require(1, (0, self.sizes, self.weight), high=share + TOLERANCE)

    def factors(self, pulls: np.ndarray) -> np.ndarray:
        return pulls[:, self.free] * self.step  # type: ignore[no-any-return]

    def point(self, values: np.ndarray) -> np.ndarray:
        room, moves = self.room, values[self.moves]
        point = room.origin.copy()
        point[self.free] += self.step * (
            moves * (values[self.sizes] > 0.5) if room.power == 0 else moves
        )
        return room.nearest(point).clip(room.low, room.high)

    def tighten(self, values: np.ndarray) -> bool:
        """Squares are bounded by tangents: add those at `values`. Says whether any was needed."""
        if self.room.power != 2:
            return False
        place = values[self.moves] * self.ratio
        short = place**2 - values[self.sizes]
        loose = np.flatnonzero(short > TOLERANCE)
        self._touch(loose, place[loose])
        return len(loose) > 0

    def _touch(self, chosen: np.ndarray, place: np.ndarray) -> None:
        each = np.arange(len(chosen))
        slope = (each, self.moves[chosen], 2 * place * self.ratio[chosen])
        self.program.require(len(chosen), slope, (each, self.sizes[chosen], -1), high=place**2)
