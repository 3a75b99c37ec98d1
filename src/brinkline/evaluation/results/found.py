"""The results of `attack` and `distance`."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from brinkline.evaluation.results.stored import Stored, share_of


@dataclass(repr=False, eq=False)
class Found(Stored):
    """What one attack found."""

    # The class that each row was pushed towards; None if any wrong one would do.
    targets: Tensor | None = field(default=None, kw_only=True)
    kind = "attack"

    @property
    def success(self) -> Tensor:
        return self.distance < torch.inf

    @property
    def success_rate(self) -> float:
        return share_of(self.success)

    def figures(self) -> dict[str, Any]:
        return {"success_rate": self.success_rate}


@dataclass(repr=False, eq=False)
class Distances(Found):
    """The smallest change found for each row."""

    correct: Tensor  # the model's answer on the clean row is right
    exact: Tensor | None = field(default=None, kw_only=True)  # the distance is the true minimum
    kind = "distance"

    @property
    def median(self) -> float:
        """Over all rows: one that needs no change counts as 0, and an unfooled one as inf."""
        ordered = self.distance.double().sort().values
        return float(ordered[(len(self) - 1) // 2] + ordered[len(self) // 2]) / 2

    def accuracy_at(self, radius: float) -> float:
        """The share of rows that are right, and have no example within `radius`."""
        return share_of(self.correct & ((self.distance > radius) | ~self.success))

    @property
    def curve(self) -> tuple[Tensor, Tensor]:
        """Rising radii from 0, and the accuracy that holds from each one up to the next."""
        falls = self.distance[self.correct].sort().values
        radii = torch.cat([falls.new_zeros(1), falls[falls.isfinite()]]).unique()
        standing = len(falls) - torch.searchsorted(falls, radii, right=True)
        return radii, standing.double() / len(self)

    def figures(self) -> dict[str, Any]:
        median = self.median if math.isfinite(self.median) else None  # JSON has no inf
        return {**super().figures(), "clean_accuracy": share_of(self.correct), "median": median}
