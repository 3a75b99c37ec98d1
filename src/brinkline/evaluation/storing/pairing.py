"""Whether two runs can be set side by side, row by row."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.storing.record import run_details


@dataclass(frozen=True)
class Outline:
    """What is known of a run before it starts."""

    labels: Tensor
    details: dict[str, Any]

    @classmethod
    def of(cls, setting: Setting, **choices: Any) -> "Outline":
        return cls(setting.whole.goal.label, run_details(setting, choices))

    def other_threat(self, other: "Outline") -> str | None:
        """The reject output and the normalisation belong to the model, so they may differ."""
        first, second = self._threat(), other._threat()
        for key in first | second:
            if key != "reject" and first.get(key) != second.get(key):
                shown = f", {first.get(key)} against {second.get(key)}"
                return f"their threat models differ in {key}{shown if len(shown) < 80 else ''}"
        return None

    def other_rows(self, other: "Outline", by_values: bool) -> str | None:
        if len(self.labels) != len(other.labels):
            return f"they are on other rows, {len(self.labels):,} against {len(other.labels):,}"
        if not self.labels.equal(other.labels):
            return "they are on other rows, or in another order: the labels differ"
        first, second = (run.details["fingerprints"]["data"] for run in (self, other))
        if by_values and first != second:
            return (
                "the labels agree but the values do not. They are on other rows, or on rows read "
                "in another layout or precision"
            )
        return None

    def _threat(self) -> dict[str, Any]:
        is_8_bit = str(self.details["settings"].get("pixels")).startswith("8")
        return {**self.details["threat"], "pixels": "8bit" if is_8_bit else "continuous"}
