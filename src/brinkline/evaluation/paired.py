"""The difference between two accuracies on the same rows, with its interval.

For answers that are right or wrong, this is Tango's score interval with McNemar's correction for
continuity. It takes the variance from the likeliest distribution on -1..1 that has the mean under
test, never from the sample alone, so it holds when few rows differ or none. Put that way, it needs
no change for rows that hold chances.
"""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

_Z_95 = NormalDist().inv_cdf(0.975)
_HALVINGS = 36


@dataclass(frozen=True)
class Difference:
    """In shares of all rows. `low` and `high` bound the 95% interval."""

    value: float
    low: float
    high: float
    gained: int  # rows that are better
    lost: int  # rows that are worse

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def paired_difference(first: Tensor, second: Tensor) -> Difference:
    """`first` less `second`. Each holds one value from 0 to 1 per row."""
    changes = first.double() - second.double()
    low, high = interval(*changes.unique(return_counts=True))
    gained, lost = int((changes > 0).sum()), int((changes < 0).sum())
    return Difference(float(changes.mean()), float(low), float(high), gained, lost)


def interval(changes: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For the mean of samples in which `changes` occur `counts` times, along the last dimension."""
    return _lowest_mean(changes, counts), -_lowest_mean(-changes, counts)


def _lowest_mean(changes: Tensor, counts: Tensor) -> Tensor:
    kept = (changes * counts).sum(-1) / counts.sum(-1)
    refuted = torch.full_like(kept, -1)
    for _ in range(_HALVINGS):
        middle = (kept + refuted) / 2
        too_low = _is_too_low(middle, changes, counts)
        refuted, kept = torch.where(too_low, middle, refuted), torch.where(too_low, kept, middle)
    return refuted


def _is_too_low(mean: Tensor, changes: Tensor, counts: Tensor) -> Tensor:
    """The score test.

    The likeliest distribution with this mean weighs each row by 1 / (1 + tilt * excess), and puts
    what is left on -1. Its variance is the mean excess over the tilt. So the test needs no solving:
    it asks whether the likeliest tilt is beyond the one that would just refute the mean.
    """
    excess = changes - mean[..., None]
    total = (excess * counts).sum(-1)
    tilt = _Z_95**2 * total / (total - 1).square()
    slope = (counts * excess / (1 + tilt[..., None] * excess)).sum(-1)
    return (total > 1) & (tilt * (1 + mean) < 1) & (slope > 0)
