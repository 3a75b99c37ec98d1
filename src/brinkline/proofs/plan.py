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
    work: float = math.inf  # for each row after CROWN, in products
    # A row is left after CROWN if it needs more than this share of the way to its clean margin.
    most_needed: float = 1
