"""Randomized smoothing (Cohen, Rosenfeld and Kolter 2019).

The smoothed classifier gives the class that the model is likeliest to give under Gaussian noise.
Everything here is about that classifier, and not about the model itself.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.judge import NO_ANSWER
from brinkline.core.model import Model

_SELECTION_DRAWS = 100
_NOISE_VALUES = 1 << 21  # drawn at once, whatever the batch size, so that one seed is one result


@dataclass(frozen=True)
class Smoothing:
    model: Model
    sigma: float
    draws: int
    alpha: float  # each row's chance of a wrong claim
    reject: int | None = None

    def certify(self, row: Tensor, key: Tensor) -> tuple[int, float]:
        """The class, and an L2 radius within which it cannot change; `NO_ANSWER` to abstain."""
        from scipy.special import betaincinv, ndtri

        generator = _generator(key)
        # Votes that chose the class would overstate its share, so they are not counted.
        chosen = int(self._votes(row, _SELECTION_DRAWS, generator).argmax())
        wins = int(self._votes(row, self.draws, generator)[chosen])
        share = (
            betaincinv(wins, self.draws - wins + 1, self.alpha) if wins else 0
        )  # Clopper-Pearson
        if share <= 0.5 or not self._is_answer(chosen):
            return NO_ANSWER, 0
        return chosen - 1, self.sigma * float(ndtri(share))

    def predict(self, row: Tensor, key: Tensor) -> int:
        """The class, if a two-sided binomial test puts it ahead of the runner-up."""
        from scipy.special import bdtr

        votes, places = self._votes(row, self.draws, _generator(key)).topk(2)
        is_clear = 2 * bdtr(int(votes[1]), int(votes.sum()), 0.5) <= self.alpha
        return int(places[0]) - 1 if is_clear and self._is_answer(int(places[0])) else NO_ANSWER

    def _votes(self, row: Tensor, draws: int, generator: torch.Generator) -> Tensor:
        """First the count of NaN outputs, then each class's. The noise is not clipped."""
        at_once, counts = max(_NOISE_VALUES // row.numel(), 1), []
        for done in range(0, draws, at_once):
            noise = row.new_empty(min(at_once, draws - done), *row.shape)
            scores = self.model.scores(noise.normal_(0, self.sigma, generator=generator).add_(row))
            places = (scores.argmax(1) + 1).masked_fill_(scores.isnan().any(1), 0)
            counts.append(places.bincount(minlength=scores.shape[1] + 1))
        return torch.stack(counts).sum(0)

    def _is_answer(self, place: int) -> bool:
        return place > 0 and place - 1 != self.reject


def _generator(key: Tensor) -> torch.Generator:
    # The keyed draws of `core.randomness` share a table, and a certificate needs independent ones.
    return torch.Generator(key.device).manual_seed(int(key) % (1 << 63))
