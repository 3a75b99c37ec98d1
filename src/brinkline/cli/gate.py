"""The release gate, and the exit statuses."""

from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction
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


@dataclass(frozen=True)
class Decision:
    fail_under: float
    status: Status
    message: str


def read_gate(text: str, flag: str) -> float:
    try:
        share = float(Fraction(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (ValueError, ArithmeticError):
        share = -1
    if not 0 <= share <= 1:
        raise InputError(f"{flag} is a share from 0 to 1, such as 0.45 or 45%, not {text}")
    return share


def decide(result: "Stored", fail_under: float) -> Decision:
    """An evaluation is judged by what the attacks left, and `certify` by what was proved."""
    figures, bar = result.figures(), f"{fail_under * 100:.6g}%"
    name, figure = "accuracy under attack", figures.get("robust_accuracy")
    if result.kind == "certify":
        name, figure = "proved accuracy", figures.get("certified_accuracy") or 0
    if figure is None:
        raise InputError(f"--fail-under judges evaluate and certify, not {result.kind}")
    # Doubt means that the truth may be lower still, so it cannot rescue a failed gate. But proofs
    # that were cut short might yet have reached it.
    if figure < fail_under and (result.finished or result.kind != "certify"):
        return Decision(fail_under, Status.BELOW_GATE, f"Gate failed: {name} is below {bar}.")
    if not result.finished:
        return Decision(fail_under, Status.UNTRUSTED, "Gate undecided: the run is unfinished.")
    if not result.trustworthy:
        message = "Gate undecided: the figure cannot be trusted."
        return Decision(fail_under, Status.UNTRUSTED, message)
    return Decision(fail_under, Status.DONE, f"Gate passed: {name} is at least {bar}.")
