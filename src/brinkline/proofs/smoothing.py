"""Randomized smoothing (Cohen, Rosenfeld and Kolter 2019).

The smoothed classifier gives the class that the model is likeliest to give under Gaussian noise.
Everything here is about that classifier, and not about the model itself.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.judge import NO_ANSWER

_SELECTION_DRAWS = 100
_NOISE_VALUES = 1 << 21  # drawn at once, whatever the batch size, so that one seed is one result


@dataclass(frozen=True)
class Smoothing:
    answers: Callable[[Tensor], Tensor]  # each row's class, or `NO_ANSWER`
    sigma: float
    draws: int
    alpha: float  # each row's chance of a wrong claim
    reject: int | None = None

    def certify(self, row: Tensor, key: Tensor) -> tuple[int, float]:
        """The class, and an L2 radius within which it cannot change; `NO_ANSWER` to abstain."""
        from scipy.special import betaincinv, ndtri

        generator = _generator(key)
        # Votes that chose the class would overstate its share, so they are not counted.
        ((chosen, _),) = self._votes(row, _SELECTION_DRAWS, generator).most_common(1)
        if chosen in (NO_ANSWER, self.reject):
            return NO_ANSWER, 0
        wins = self._votes(row, self.draws, generator)[chosen]
        # The one-sided bound of Clopper and Pearson.
        share = betaincinv(wins, self.draws - wins + 1, self.alpha) if wins else 0
        return (chosen, self.sigma * float(ndtri(share))) if share > 0.5 else (NO_ANSWER, 0)

    def predict(self, row: Tensor, key: Tensor) -> int:
        """The class, if a two-sided binomial test puts it ahead of the runner-up."""
        from scipy.special import bdtr

        (chosen, wins), *others = self._votes(row, self.draws, _generator(key)).most_common(2)
        losses = sum(count for _, count in others)
        is_clear = 2 * bdtr(losses, wins + losses, 0.5) <= self.alpha
        return chosen if is_clear and chosen != self.reject else NO_ANSWER

    def _votes(self, row: Tensor, draws: int, generator: torch.Generator) -> Counter[int]:
        """The noise is not clipped."""
        at_once, votes = max(_NOISE_VALUES // row.numel(), 1), Counter[int]()
        for done in range(0, draws, at_once):
            noise = row.new_empty(min(at_once, draws - done), *row.shape)
            noisy = noise.normal_(0, self.sigma, generator=generator).add_(row)
            votes.update(self.answers(noisy).tolist())
        return votes


def _generator(key: Tensor) -> torch.Generator:
    # The keyed draws of `core.randomness` share a table, and a certificate needs independent ones.
    return torch.Generator(key.device).manual_seed(int(key) % (1 << 63))
