"""Closing in on a threshold, for many rows at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.rows import indices

_MOST_TRIALS = 64


class Bracket:
    """Per entry, closes in on the smallest positive value up to `limit` that passes.

    Values grow from `first` until one passes, and are then bisected.
    """

    def __init__(self, first: Tensor, limit: Tensor, *, growth: float, tolerance: float) -> None:
        if tolerance > 1:
            raise InputError(f"tolerance is a share, so at most 1, not {tolerance}")
        self.limit, self.growth, self.tolerance = limit, growth, tolerance
        self.failed, self.passed = torch.zeros_like(first), torch.full_like(first, torch.inf)
        self.value = torch.minimum(first, limit)

    def search(self, passes: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`passes(entries, values)` tries one value for each entry, and keeps whatever it finds."""
        for _ in range(_MOST_TRIALS):
            is_open = ~self.is_closed_by(self.passed) & (self.failed < self.limit)
            entries = indices(is_open & self.value.isfinite())
            if len(entries) == 0:
                return
            success = passes(entries, self.value[entries])
            self.passed[entries[success]] = self.value[entries[success]]
            self.failed[entries[~success]] = self.value[entries[~success]]
            self.value = self._next_value()

    def is_closed_by(self, passing: Tensor) -> Tensor:
        return self.failed >= (1 - self.tolerance) * passing

    def _next_value(self) -> Tensor:
        grown = torch.minimum(self.failed * self.growth, self.limit)
        return torch.where(self.passed.isinf(), grown, (self.failed + self.passed) / 2)


class SecantBracket(Bracket):
    """For trials that also set `gap`, which crosses zero at the threshold and starts as that at 0.

    The next value is where the last two gaps point, as long as that makes quick progress.
    """

    def __init__(
        self, first: Tensor, limit: Tensor, gap: Tensor, *, growth: float, tolerance: float
    ) -> None:
        super().__init__(first, limit, growth=growth, tolerance=tolerance)
        self.gap = gap.clone()
        self._last_value, self._last_gap = torch.zeros_like(first), gap

    def _next_value(self) -> Tensor:
        plain, value, gap = super()._next_value(), self.value, self.gap
        root = value - gap * (value - self._last_value) / (gap - self._last_gap)
        converging = gap.abs() < 0.7 * self._last_gap.abs()
        highest = torch.where(self.passed.isinf(), plain, self.passed)
        trusted = converging & (self.failed < root) & (root <= highest)
        self._last_value, self._last_gap = value, gap.clone()
        # Just past the root, and never so near an end that the trial could not close the bracket.
        near = 1 - 0.9 * self.tolerance
        guess = (root * (1 + self.tolerance / 4)).maximum(self.failed / near)
        return torch.where(trusted, guess.minimum(self.passed * near).minimum(self.limit), plain)
