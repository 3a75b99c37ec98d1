"""The one knob."""

from dataclasses import dataclass

from brinkline.core.errors import InputError


@dataclass(frozen=True)
class Checks:
    """The size of the tests for the five warning signs."""

    rows: int  # at most
    share: float  # of the rows, at most
    steps: int
    queries: int
    corners: int
    always: bool = False  # or else only on suspicion


@dataclass(frozen=True)
class Effort:
    # The most that the race may spend after scouting, per standing row, on each kind of loss.
    smooth_passes: int
    rugged_passes: int
    rounds: int
    width: int  # classes kept in the race, per row
    least_reach: float  # a search that breaks nothing and closes less than this retires
    queries: int  # per standing row, where gradients fail
    draws: int  # multiplies the draws behind each step on a random model
    checks: Checks


_BRIEF = Checks(rows=32, share=0.25, steps=15, queries=200, corners=50)
_FULL = Checks(rows=200, share=1, steps=100, queries=1000, corners=1000, always=True)
EFFORTS = {
    "quick": Effort(30, 150, 2, width=4, least_reach=0.2, queries=500, draws=1, checks=_BRIEF),
    "standard": Effort(
        150, 420, 4, width=10, least_reach=0.08, queries=5000, draws=1, checks=_BRIEF
    ),
    "thorough": Effort(
        1500, 6000, 18, width=20, least_reach=0, queries=20000, draws=5, checks=_FULL
    ),
}


def read_effort(name: str) -> Effort:
    if str(name).lower() not in EFFORTS:
        raise InputError(f"unknown effort {name!r}; choose from {', '.join(EFFORTS)}")
    return EFFORTS[name.lower()]
