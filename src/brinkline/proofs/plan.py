"""The methods, and how far to go with them."""

import math
from dataclasses import dataclass
from enum import IntEnum


class Method(IntEnum):
    """How a row was proved. Each is tried only on what the earlier ones left open."""

    OUT_OF_BUDGET = -1
    NONE = 0
    INTERVALS = 1
    CROWN = 2
    SLOPES = 3
    CUTS = 4
    BRANCHING = 5
    EXACT = 6  # the solver of a linear model or of trees


@dataclass(frozen=True)
class Plan:
    strongest: Method
    seconds: float = math.inf  # for each row
    room: int = 1 << 26  # for the graph's values and weights
    crown_work: float = math.inf  # on a trial row, in products; past it only intervals are tried
    crown_patience: float = math.inf  # wide misses, one after another, that end CROWN's attempt
    # For the rows that CROWN leaves open:
    work: float = math.inf  # the most for one
    mean_work: float = math.inf  # the most for all, divided by the number of rows in the part
    patience: float = math.inf  # failures, one after another, that end the attempt
