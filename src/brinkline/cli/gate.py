"""The release gate, and the exit statuses."""

from enum import IntEnum
from typing import TYPE_CHECKING

from brinkline.core.errors import InputError

if TYPE_CHECKING:
    from brinkline.evaluation.results import Stored


class Status(IntEnum):
    DONE = 0
    BELOW_GATE = 1
    BAD_INPUT = 2
    UNTRUSTED = 3
    FAULT = 4  # Python's own 1 would read as a figure below the gate
    INTERRUPTED = 130


def check_gate(fail_under: float | None) -> None:
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise InputError(f"--fail-under is a share from 0 to 1, such as 0.45, not {fail_under:g}")


def decide(result: "Stored", fail_under: float) -> tuple[Status, str]:
    # Doubt means that the truth may be lower still, so it cannot rescue a failed gate.
    if result.figures()["robust_accuracy"] < fail_under:
        return Status.BELOW_GATE, f"Gate failed: accuracy under attack is below {fail_under:.2%}."
    if not result.trustworthy:
        return Status.UNTRUSTED, "Gate undecided: the figure cannot be trusted."
    return Status.DONE, f"Gate passed: accuracy under attack is at least {fail_under:.2%}."
