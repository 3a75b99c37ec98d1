"""Things that a run noticed and the user should know."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    # True when the figure may overstate robustness, so that no gate should pass on it.
    casts_doubt: bool = False
