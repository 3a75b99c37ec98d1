"""The results of `evaluate` and `certify`."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from brinkline.evaluation.curve import SHARES
from brinkline.evaluation.results.stored import Stored, share_of

_Z_95 = 1.959964


@dataclass(repr=False, eq=False)
class Result(Stored):
    """An evaluation."""

    # The chance of a right answer, clean and under attack: 0 or 1, unless the model is random.
    clean_chance: Tensor
    robust_chance: Tensor
    _: KW_ONLY
    proved: Tensor | None = None  # None if no proof was tried or applies
    # The least share of the radius at which a row was fooled; NaN for rows outside the sample.
    fooled_at: Tensor | None = None
    kind = "evaluation"

    def __post_init__(self) -> None:
        if (both := self.certified & self.broken).any():
            raise RuntimeError(
                f"row {int(both.nonzero()[0])} is both proved and broken. This is a fault in "
                "brinkline, and none of this run's proofs can be relied on"
            )

    @property
    def correct(self) -> Tensor:
        return self.clean_chance > 0.5

    @property
    def broken(self) -> Tensor:
        """Wrong when clean, or a checked example exists."""
        return self.robust_chance <= 0.5

    @property
    def certified(self) -> Tensor:
        return torch.zeros_like(self.broken) if self.proved is None else self.proved

    @property
    def clean_accuracy(self) -> float:
        return share_of(self.clean_chance)

    @property
    def robust_accuracy(self) -> float:
        """What the attacks left standing: an upper bound on the truth."""
        return share_of(self.robust_chance)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, for the rows as a sample of all such data."""
        share, weight = self.robust_accuracy, _Z_95**2 / len(self)
        centre = (share + weight / 2) / (1 + weight)
        half = math.sqrt(weight * (share * (1 - share) + weight / 4)) / (1 + weight)
        return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))

    @property
    def certified_accuracy(self) -> float | None:
        """What was proved: a lower bound on the truth. None if no proof was tried or applies."""
        return None if self.proved is None else share_of(self.proved)

    @property
    def curve(self) -> tuple[Tensor, Tensor]:
        """Radii from 0 to `eps`, and the accuracy that the attacks leave at each.

        With a radius per feature they are shares of it. The inner points come from a shorter
        search on a sample of the broken rows.
        """
        shares, standing = [0.0, 1.0], [1.0, 0.0]
        if self.fooled_at is not None and len(sample := self.fooled_at[~self.fooled_at.isnan()]):
            shares[1:1], standing[1:1] = SHARES, [share_of(sample > share) for share in SHARES]
        eps, fallen = self.details["threat"]["eps"], self.clean_accuracy - self.robust_accuracy
        radii, left = torch.tensor([shares, standing], dtype=torch.float64)
        return radii * (eps if isinstance(eps, float) else 1), self.robust_accuracy + fallen * left

    def figures(self) -> dict[str, Any]:
        names = ("clean_accuracy", "robust_accuracy", "robust_interval", "certified_accuracy")
        return {name: getattr(self, name) for name in names}


class Proofs(Result):
    """What `certify` proved. Its upper bound comes from a quick attack only."""

    kind = "certify"
