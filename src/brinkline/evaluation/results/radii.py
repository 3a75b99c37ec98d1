"""The result of randomized smoothing."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from brinkline.evaluation.results.stored import Stored, share_of


@dataclass(repr=False, eq=False)
class Radii(Stored):
    """Randomized smoothing. `answer` is the smoothed classifier's, and -1 where it abstains."""

    radius: Tensor  # in L2: within it the answer, right or wrong, cannot change
    kind = "smoothing"

    @property
    def sigma(self) -> float:
        return float(self.details["settings"]["sigma"])

    @property
    def abstained(self) -> Tensor:
        return self.radius == 0

    @property
    def correct(self) -> Tensor:
        assert self.answer is not None
        return self.answer == self.labels

    @property
    def abstention_rate(self) -> float:
        return share_of(self.abstained)

    @property
    def mean_radius(self) -> float:
        """Over all rows, with 0 for those that are not answered rightly."""
        return share_of(self.radius * self.correct)

    def accuracy_at(self, radius: float) -> float:
        """The share of rows on which the smoothed classifier is certified right within `radius`."""
        return share_of(self.correct & (self.radius > radius))

    def figures(self) -> dict[str, Any]:
        rates = {name: getattr(self, name) for name in ("abstention_rate", "mean_radius")}
        return {"smoothed_accuracy": self.accuracy_at(0), **rates}
