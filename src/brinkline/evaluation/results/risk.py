"""The result of `risk`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from brinkline.evaluation.results.stored import Stored, share_of

_THRESHOLDS = (0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(repr=False, eq=False)
class Risk(Stored):
    """A rejecting model's verdicts. `distance` is finite where an error was accepted."""

    clean_right: Tensor  # the class is the label, whether it is accepted or not
    clean_accepted: Tensor
    clean_confidence: Tensor
    tried: Tensor  # the rows that have an example; the next three are the verdicts on those
    right: Tensor
    accepted: Tensor
    confidence: Tensor
    kind = "risk"

    @property
    def clean_risk(self) -> float:
        """E_D: the share of clean rows that are right but rejected, or wrong but accepted."""
        return share_of(self.clean_right != self.clean_accepted)

    @property
    def adversarial_risk(self) -> float:
        """E_A: the share of examples that are wrong and accepted."""
        return share_of((self.accepted & ~self.right)[self.tried])

    @property
    def rejection_rate(self) -> float:
        return share_of(~self.accepted[self.tried])

    def at(self, threshold: float) -> "Risk":
        """As if the model accepted just what has at least this confidence."""
        clean, attacked = self.clean_confidence >= threshold, self.confidence >= threshold
        return replace(self, clean_accepted=clean, accepted=attacked)

    def curve(self, thresholds: Sequence[float] = _THRESHOLDS) -> tuple[list[float], ...]:
        """The thresholds, E_D at each, and E_A at each."""
        moved = [self.at(threshold) for threshold in thresholds]
        return list(thresholds), [m.clean_risk for m in moved], [m.adversarial_risk for m in moved]

    def figures(self) -> dict[str, Any]:
        names = ("clean_risk", "adversarial_risk", "rejection_rate")
        return {name: getattr(self, name) for name in names}
