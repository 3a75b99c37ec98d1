"""The one knob."""

from dataclasses import dataclass

from brinkline.core.errors import InputError


@dataclass(frozen=True)
class Effort:
    passes: int  # the most that the race may spend after scouting, per standing row
    rounds: int
    width: int  # classes kept in the race, per row


EFFORTS = {
    "quick": Effort(passes=100, rounds=3, width=4),
    "standard": Effort(passes=600, rounds=8, width=10),
    "thorough": Effort(passes=5000, rounds=24, width=20),
}


def read_effort(name: str) -> Effort:
    if str(name).lower() not in EFFORTS:
        raise InputError(f"unknown effort {name!r}; choose from {', '.join(EFFORTS)}")
    return EFFORTS[name.lower()]
