"""Bisection, for many rows at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from brinkline.core.rows import indices

_MOST_TRIALS = 64


def search_smallest(
    passes: Callable[[Tensor, Tensor], Tensor],
    first: Tensor,
    limit: Tensor,
    *,
    growth: float,
    tolerance: float,
) -> None:
    """Per entry, close in on the smallest positive value up to `limit` that passes.

    `passes(entries, values)` tries one value for each entry, and keeps whatever it finds.
    Values grow from `first` until one passes, and are then bisected.
    """
    failed, passed = torch.zeros_like(first), torch.full_like(first, torch.inf)
    value = torch.minimum(first, limit)
    for _ in range(_MOST_TRIALS):
        entries = indices((failed < (1 - tolerance) * passed) & (failed < limit) & value.isfinite())
        if len(entries) == 0:
            return
        success = passes(entries, value[entries])
        passed[entries[success]] = value[entries[success]]
        failed[entries[~success]] = value[entries[~success]]
        grown = torch.minimum(failed * growth, limit)
        value = torch.where(passed.isinf(), grown, (failed + passed) / 2)
