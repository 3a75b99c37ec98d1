"""What the three attacks share: Adam on f, in rounds that each job begins and ends by itself."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from brinkline.attacks.carlini_wagner.boxes import BOXES, BoxName
from brinkline.attacks.carlini_wagner.objectives import OBJECTIVES, ObjectiveName
from brinkline.core.goal import rounding_noise
from brinkline.core.norms import LINF
from brinkline.core.region import Region
from brinkline.core.rows import indices, per_row
from brinkline.search.annealed import falling
from brinkline.search.rule import Batch, Rule, Seen, State

TINY = 1e-18  # stands in for zero in a divisor, and its square still fits float32


@dataclass
class Descending(State):
    variable: Tensor
    mean: Tensor  # Adam's two moments
    square: Tensor
    moves: Tensor  # since the moments were last cleared
    age: Tensor  # points probed in this round


D = TypeVar("D", bound=Descending)


@dataclass
class Descent(Rule[D]):
    steps: int
    rate: float
    box: BoxName
    objective: ObjectiveName = "f6"
    confidence: float = 0.0
    # Adam's constants.
    momentum = 0.9
    memory = 0.999
    floor = 1e-8

    def loss(self, state: D, batch: Batch, logits: Tensor) -> Tensor:
        """f before its hinge, with the unwanted classes given a lead of the confidence."""
        lead = 2 * rounding_noise(logits.detach()) + self.confidence
        return OBJECTIVES[self.objective].value(logits + lead[:, None] * ~batch.goal.wanted, batch)

    def _fields(self, batch: Batch, given: Tensor | None) -> dict[str, Any]:
        """The fields of a new `Descending`."""
        point = batch.region.origin if given is None else batch.region.clip(given)
        return {
            "point": point,
            "variable": BOXES[self.box].variable(point, batch.region),
            "mean": torch.zeros_like(point),
            "square": torch.zeros_like(point),
            "moves": filled(batch, 0),
            "age": filled(batch, 0),
        }

    def _weight(self, c: Tensor, seen: Seen) -> Tensor:
        """What multiplies f in the loss: c, or zero beyond the hinge."""
        return c * (seen.loss > 0) if OBJECTIVES[self.objective].hinged else c

    def _descend(self, state: D, batch: Batch, gradient: Tensor, rate: Tensor) -> None:
        """One step of Adam. `rate` is in the data's units, and broadcasts against the points."""
        box = BOXES[self.box]
        gradient = box.pull_back(gradient, state.variable, batch.region)
        state.moves, state.age = state.moves + 1, state.age + 1
        state.mean.lerp_(gradient, 1 - self.momentum)
        state.square.mul_(self.memory).addcmul_(gradient, gradient, value=1 - self.memory)
        correction = (1 - self.memory**state.moves).sqrt() / (1 - self.momentum**state.moves)
        step = (state.mean * (per_row(correction, gradient) * rate)).div_(
            state.square.sqrt().add_(self.floor)
        )
        state.variable, state.point = box.settle(state.variable - step, batch.region)

    def _move_to(self, state: D, batch: Batch, point: Tensor) -> None:
        state.variable, state.point = BOXES[self.box].variable(point, batch.region), point

    def _begin_round(self, state: D, jobs: Tensor) -> None:
        """Clear Adam for the jobs in the mask."""
        chosen = indices(jobs)
        for values in (state.mean, state.square, state.moves, state.age):
            values.index_fill_(0, chosen, 0)


@dataclass
class FastDescent(Descent[D]):
    """Adam with a short memory, on gradients that at first see past dead units."""

    soft: bool = True
    momentum = 0.7
    memory = 0.9
    floor = TINY
    first_softness = 0.4
    last_softness = 0.01

    @abstractmethod
    def scout(self) -> Self:
        """A short run of the same rule, long enough to rank the classes."""

    @abstractmethod
    def _progress(self, state: D) -> Tensor:
        """Per job, from 0 at the start to 1 at the end."""

    def softness(self, state: D, batch: Batch) -> Tensor | None:
        if not self.soft:
            return None
        return falling(self.first_softness, self.last_softness, self._progress(state))


def filled(batch: Batch, value: float) -> Tensor:
    """One number for each job."""
    return batch.region.origin.new_full((len(batch.job),), value)


def span(region: Region) -> Tensor:
    """How far each value can range. Where the box is open, the row's own size stands in."""
    width = region.threat.upper - region.threat.lower
    if width.isfinite().all():
        return width[None]
    size = region.origin.flatten(1).abs().amax(1).clamp_min(1)
    return torch.where(width.isfinite(), width, per_row(size, region.origin))


def widest(region: Region) -> Tensor:
    """The largest span of a row's values."""
    return LINF.size(span(region)[..., None])


def height(seen: Seen, confidence: float) -> Tensor:
    """How far f must fall. The margin steps in for f1, which reaches zero too soon."""
    shortfall = (seen.gap + confidence).clamp(0, 0.5)
    return torch.maximum(seen.loss.to(shortfall), shortfall)
