"""The changes allowed to one row, and the smallest that reaches a half-space."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

# The judge allows a millionth of a millionth over the radius, so proofs cover a little more.
COVER = 1 + 1e-11
PRECISION = 5e-5  # of a smallest change


@dataclass(frozen=True)
class Room:
    origin: np.ndarray
    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray  # per feature, the change that has size 1
    levels: np.ndarray  # as in `Grid`
    power: float  # of the norm: 0, 1, 2 or inf

    def row(self, place: int) -> "Room":
        """One of a batch. Only `within` and `slopes` work on the batch itself."""
        return replace(self, origin=self.origin[place], low=self.low[place], high=self.high[place])

    def costs(self, change: np.ndarray, features: np.ndarray | slice = slice(None)) -> np.ndarray:
        """What adds up to `budget` over the features. In Linf only the largest counts."""
        size: np.ndarray = abs(change) / self.unit[features]
        return np.sign(size) if self.power == 0 else size**2 if self.power == 2 else size

    def budget(self, radius: float) -> float:
        return radius**2 if self.power == 2 else radius

    def size(self, change: np.ndarray) -> float:
        costs = self.costs(change)
        total = float(costs.max() if self.power == math.inf else costs.sum())
        return math.sqrt(total) if self.power == 2 else total

    def holds(self, point: np.ndarray, radius: float) -> bool:
        return self.size(point - self.origin) <= radius * (1 + 1e-13)

    def below(self, size: float, precision: float = PRECISION) -> float:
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

    def smallest(self, pull: np.ndarray, need: float) -> np.ndarray | None:
        """The smallest change that gains `need` along `pull`, grid aside; None if none does."""
        change, room = np.zeros_like(pull), self._along(pull) / self.unit
        if need <= 0:
            return change
        free = np.flatnonzero((pull != 0) & (room > 0))
        rate, room = abs(pull[free]) * self.unit[free], room[free]
        if rate @ room < need:
            return None
        # In L0 and L1 the features go to their limits in turn, and otherwise all move together.
        speed = rate if self.power == 2 else np.ones_like(rate)
        order = np.argsort({0: -rate * room, 1: -rate}.get(int(min(self.power, 2)), room / speed))
        free, rate, room, speed = free[order], rate[order], room[order], speed[order]
        left = need - np.concatenate([[0], np.cumsum(rate * room)[:-1]])
        if self.power < 2:
            taken = left / rate
        else:
            taken = speed * (left / np.cumsum((rate * speed)[::-1])[::-1]).max()
        change[free] = taken.clip(0, room) * self.unit[free] * np.sign(pull[free])
        return change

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
    deadline: float  # on the monotonic clock
    fools: Callable[[np.ndarray], bool]  # asks the judge, which is slow: for ties


@dataclass
class Answer:
    floor: float  # proved: no example has a size of this or less
    points: list[np.ndarray] = field(
        default_factory=list
    )  # for the judge, the closest sure one last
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
            return self.size <= question.radius * (1 + 1e-13) or self.floor >= question.radius
        return self.floor >= min(question.room.below(self.size), question.radius)
