"""The changes allowed to a row or a batch of rows, and the smallest that reaches a half-space."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

# The judge allows a millionth of a millionth over the radius, so proofs cover a little more.
COVER = 1 + 1e-11
_SPARE = 1 + 1e-13  # the part of that allowance which an example may use
PRECISION = 5e-5  # of a smallest change


@dataclass(frozen=True)
class Room:
    origin: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray  # per feature, the change that has size 1
    levels: np.ndarray  # as in `Grid`
    power: float  # of the norm: 0, 1, 2 or inf

    def take(self, rows: int | np.ndarray | None) -> "Room":
        return replace(self, origin=self.origin[rows], low=self.low[rows], high=self.high[rows])

    def costs(self, change: np.ndarray, features: np.ndarray | slice = slice(None)) -> np.ndarray:
        """What adds up to `budget` over the features. In Linf only the largest counts."""
        size: np.ndarray = abs(change) / self.unit[features]
        return np.sign(size) if self.power == 0 else size**2 if self.power == 2 else size

    def budget(self, radius: float) -> float:
        return radius**2 if self.power == 2 else radius

    def size(self, change: np.ndarray) -> Any:
        costs = self.costs(change)
        total = costs.max(-1) if self.power == math.inf else costs.sum(-1)
        return np.sqrt(total) if self.power == 2 else total

    def holds(self, point: np.ndarray, radius: float) -> Any:
        return self.size(point - self.origin) <= radius * _SPARE

    def below(self, size: Any, precision: float = PRECISION) -> Any:
        """The largest size that counts as smaller."""
        return size - 1 if self.power == 0 else size * (1 - precision)

    def within(self, radius: float) -> "Room":
        """With the box cut down to the ball's."""
        reach = (math.inf if radius >= 1 else 0) if self.power == 0 else radius * COVER * self.unit
        steps = self.levels.clip(1)
        reach = np.where(self.levels > 0, np.floor(reach * steps) / steps * COVER, reach)
        low, high = (self.nearest(self.origin + way * reach) for way in (-1, 1))
        return replace(self, low=np.maximum(self.low, low), high=np.minimum(self.high, high))

    def nearest(self, point: np.ndarray) -> np.ndarray:
        if not self.levels.any():
            return point
        steps = self.levels.clip(1)
        return np.where(self.levels > 0, np.round(point * steps) / steps, point)

    def moved(self, change: np.ndarray) -> np.ndarray:
        """The point, with any value between two of the grid's taken to the farther."""
        if not self.levels.any():
            return (self.origin + change).clip(self.low, self.high)  # type: ignore[no-any-return]
        steps = self.levels.clip(1)
        whole = np.sign(change) * np.ceil(abs(change) * steps - 1e-6) / steps
        point = self.nearest(self.origin + np.where(self.levels > 0, whole, change))
        return point.clip(self.low, self.high)

    def most_gain(self, pulls: np.ndarray, radius: float) -> np.ndarray:
        """For each row of `pulls`, no change within `radius` gains more along it."""
        gains = abs(pulls) * np.where(pulls == 0, 0, self._along(pulls))
        if self.power == 0:
            return np.sort(gains)[:, ::-1][:, : int(min(radius, len(self.unit)))].sum(1)  # type: ignore[no-any-return]
        slope = self.slopes(pulls * (gains > 0))
        return np.minimum(gains.sum(1), np.where(slope > 0, radius, 0) * slope) * COVER  # type: ignore[no-any-return]

    def slopes(self, pulls: np.ndarray) -> np.ndarray:
        """The dual norm of each row."""
        dual = {2: 2, math.inf: 1}.get(self.power, math.inf)
        return np.linalg.norm(pulls * self.unit, dual, axis=1)  # type: ignore[no-any-return]

    def smallest(self, pull: np.ndarray, need: Any) -> np.ndarray:
        """The smallest change that gains `need` along `pull`, grid aside; NaN if none does.

        `need` may have one more axis than the batch, in front.
        """
        need, room = np.asarray(need)[..., None], self._along(pull) / self.unit
        is_free = (pull != 0) & (room > 0)
        rate, room = abs(pull) * self.unit * is_free, np.where(is_free, room, 0)
        # In L0 and L1 the features go to their limits in turn, and otherwise all move together.
        speed, most = rate if self.power == 2 else is_free, rate * room
        with np.errstate(divide="ignore", invalid="ignore"):
            turn = room / speed if self.power >= 2 else -rate if self.power else -most
            order = turn.argsort()
            rows = np.arange(0, order.size, len(self.unit)).reshape(*order.shape[:-1], 1)
            order += rows  # as places in the flattened batch
            before = np.zeros_like(most)
            np.cumsum(most.take(order[..., :-1]), -1, out=before[..., 1:])
            if self.power < 2:
                before.put(order, before.copy())
                taken = (need - before) / rate
            else:
                pace = (rate * speed).take(order[..., ::-1]).cumsum(-1)[..., ::-1]
                taken = speed * np.where(pace > 0, (need - before) / pace, 0).max(-1, keepdims=True)
        change = np.fmin(taken.clip(0), room) * np.copysign(self.unit, pull)
        return np.where(most.sum(-1, keepdims=True) < need, np.nan, change)

    def floor(self, smallest: np.ndarray) -> Any:
        """A size that is too small for what such a change gains."""
        size = self.size(smallest)
        floor = np.where(size > 0, self.below(size, COVER - 1), -1)
        return np.where(np.isnan(size), np.inf, floor)[()]

    def _along(self, pull: np.ndarray) -> np.ndarray:
        return np.where(pull > 0, self.high - self.origin, self.origin - self.low)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Question:
    """Is there an example for this row within `radius`? With `nearest`: which is the closest?"""

    room: Room
    prepared: np.ndarray  # the row as the last step of the pipeline sees it
    wanted: np.ndarray  # bool per class
    radius: float
    nearest: bool
    deadline: float = math.inf  # on the monotonic clock
    fools: Callable[[np.ndarray], bool] = lambda point: False  # asks the slow judge, for ties

    def take(self, rows: int | np.ndarray | None) -> "Question":
        room, prepared, wanted = self.room.take(rows), self.prepared[rows], self.wanted[rows]
        return replace(self, room=room, prepared=prepared, wanted=wanted)


@dataclass
class Answer:
    floor: float  # proved: no example has a size of this or less
    points: list[np.ndarray] = field(default_factory=list)  # the closest sure one comes last
    size: float = math.inf  # of the closest of them that is sure to be an example

    def offer(self, room: Room, point: np.ndarray) -> None:
        if (size := room.size(point - room.origin)) < self.size:
            self.points.append(point)
            self.size = size

    def offer_tie(self, point: np.ndarray) -> None:
        """Within rounding of the boundary, only the judge can tell."""
        self.points.insert(0, point)

    def is_settled(self, question: Question) -> bool:
        if not question.nearest:
            return self.size <= question.radius * _SPARE or self.floor >= question.radius
        return bool(self.floor >= min(question.room.below(self.size), question.radius))
