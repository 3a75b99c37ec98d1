"""What a method tells the loop, and what the loop tells it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.goal import ANY_CLASS, Goal
from brinkline.core.problem import Problem
from brinkline.core.region import Region
from brinkline.core.rows import Rows


@dataclass
class Jobs(Rows):
    """Independent searches. A row may have many, such as one per class or per restart."""

    row: Tensor
    aim: Tensor  # the wanted class to head for, or ANY_CLASS
    key: Tensor
    start: Tensor | None = None  # for rules that carry on from a given point

    @classmethod
    def on(
        cls,
        problem: Problem,
        rows: Tensor,
        aim: Tensor | None = None,
        attempt: Tensor | int = 0,
        start: Tensor | None = None,
    ) -> "Jobs":
        """Jobs whose random numbers differ by row, aim and attempt."""
        aim = torch.full_like(rows, ANY_CLASS) if aim is None else aim
        key = randomness.derive(randomness.derive(problem.key[rows], aim), attempt)
        return cls(rows, aim, key, start)

    def __len__(self) -> int:
        return len(self.row)


@dataclass
class Batch(Rows):
    """The jobs that are running now. Rules read it and never write to it."""

    job: Tensor  # position among the jobs given to the loop
    row: Tensor
    aim: Tensor
    key: Tensor
    goal: Goal
    region: Region
    step: Tensor  # how many points the job probed before the current one

    def step_key(self) -> Tensor:
        return randomness.derive(self.key, self.step)


@dataclass
class Seen:
    """What the model said about each job's current point."""

    logits: Tensor
    loss: Tensor
    gradient: Tensor  # of the loss; empty for a rule that uses none
    gap: Tensor  # the margin to the job's aim
    fooled: Tensor  # the goal is met, by more than rounding noise and the rule's confidence


@dataclass
class State(Rows):
    point: Tensor  # where to probe next


S = TypeVar("S", bound=State)


class Rule(ABC, Generic[S]):
    """Says where to probe next. All of its state is per job, so any job can end at any step."""

    uses_gradient = True
    # When a job ends, its state holds one more point, for the judge to try without a gradient.
    ends_on_fresh_point = False
    confidence = 0.0

    @abstractmethod
    def start(self, batch: Batch, given: Tensor | None) -> S:
        """The state of new jobs. `given` holds their starting points, if they have any."""

    def loss(self, state: S, batch: Batch, logits: Tensor) -> Tensor:
        """What the rule lowers, per job."""
        return batch.goal.margin(logits, batch.aim)

    def softness(self, state: S, batch: Batch) -> Tensor | None:
        """Per job, how far to smooth the activations' slopes; None for the true gradient."""
        return None

    def strays(self, state: S, batch: Batch) -> Tensor | None:
        """Which jobs now probe outside the ball on purpose, so that what they see cannot count."""
        return None

    @abstractmethod
    def advance(self, state: S, batch: Batch, seen: Seen) -> Tensor:
        """Update `state`, its next point included, and say which jobs are finished."""
