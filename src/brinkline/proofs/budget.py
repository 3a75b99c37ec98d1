"""What one row may cost."""

import math
import time
from dataclasses import dataclass

from brinkline.core.model import OutOfTime

clock = time.monotonic


class Spent(Exception):
    """The row stays unproved."""


@dataclass
class Budget:
    """Work is counted in products, so that a limit on it gives the same verdicts everywhere."""

    work: float = math.inf
    seconds: float = math.inf
    deadline: float = math.inf  # of the whole run, on the monotonic clock

    def __post_init__(self) -> None:
        self.started, self.used = clock(), 0.0

    @property
    def elapsed(self) -> float:
        return clock() - self.started

    @property
    def share_used(self) -> float:
        return max(
            self.used / self.work, self.elapsed / self.seconds if self.seconds > 0 else math.inf
        )

    def spend(self, work: float) -> None:
        self.used += work
        if time.monotonic() > self.deadline:
            raise OutOfTime
        if self.share_used > 1:
            raise Spent
