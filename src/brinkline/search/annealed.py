"""Rules that run for a set number of steps, with settings that fall along the way."""

from dataclasses import dataclass

from torch import Tensor

from brinkline.search.rule import Batch, Rule, S


@dataclass
class Annealed(Rule[S]):
    """Each pair holds a first and a last value. The values between fall geometrically."""

    steps: int
    pace: tuple[float, float]
    softening: tuple[float, float] | None = None

    def softness(self, state: S, batch: Batch) -> Tensor | None:
        return None if self.softening is None else self._between(self.softening, batch)

    def current_pace(self, batch: Batch) -> Tensor:
        return self._between(self.pace, batch)

    def is_last(self, batch: Batch) -> Tensor:
        return batch.step >= self.steps - 1

    def _between(self, ends: tuple[float, float], batch: Batch) -> Tensor:
        progress = batch.step.to(batch.region.origin.dtype) / max(self.steps - 1, 1)
        return falling(*ends, progress)


def falling(first: float, last: float, progress: Tensor) -> Tensor:
    """Geometrically from `first` to `last`, as `progress` goes from 0 to 1."""
    return first * (last / first) ** progress
