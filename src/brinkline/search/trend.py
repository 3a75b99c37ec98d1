"""When a random search has no hope of closing its gap, told from its scores alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.rows import Rows

# A search on a plateau has no trend, and may yet fall off its edge.
_LEAST_QUERIES, _LEAST_GAINS = 32, 8
# Early progress is too uneven to foretell the end of a shorter search than this.
_SHORTEST_HORIZON = 1000
_OPTIMISM, _LUCK = 2, 0.5


@dataclass
class Trend(Rows):
    highest: Tensor  # of the gaps seen, the clean row's included
    lowest: Tensor
    gains: Tensor  # how many queries improved on the best

    @classmethod
    def starting_at(cls, clean_gap: Tensor) -> "Trend":
        return cls(clean_gap.clone(), clean_gap.clone(), torch.zeros_like(clean_gap))

    def note(self, gap: Tensor, improved: Tensor) -> None:
        self.highest, self.lowest = self.highest.maximum(gap), self.lowest.minimum(gap)
        self.gains = self.gains + improved

    def is_hopeless(self, spent: Tensor, queries: int) -> Tensor:
        """Progress grows about as the root of the queries. Would far more still fall short?"""
        to_come = (max(queries, _SHORTEST_HORIZON) / spent).sqrt() - 1
        hoped = (_OPTIMISM * to_come + _LUCK) * (self.highest - self.lowest)
        return (self.lowest > hoped) & (spent >= _LEAST_QUERIES) & (self.gains >= _LEAST_GAINS)
