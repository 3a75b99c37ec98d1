"""A classifier as the rest of the code sees it: scores, gradients and a count of passes."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from brinkline.core.errors import InputError

Forward = Callable[[Tensor], Tensor]
T = TypeVar("T")

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory", re.IGNORECASE)


class OutOfTime(BaseException):
    """Ends a search wherever it is. Not an Exception, which searches and models may swallow."""


@dataclass
class Meter:
    """Shared by every view of one model. A pass is one row forward or backward."""

    batch_size: int
    forward: int = 0
    backward: int = 0
    nan_outputs: int = 0
    deadline: float = math.inf  # on the monotonic clock
    cap: int | None = None  # the most forward passes allowed, when they are paid for

    def affords(self, passes: int) -> bool:
        """Whether a probe that the run can do without is small beside the cap."""
        return self.cap is None or 10 * passes <= self.cap


@dataclass
class Model:
    forward: Forward  # rows to scores, shaped (rows, classes)
    meter: Meter
    differentiable: bool = True
    scripted: bool = False  # has TorchScript parts, whose operations Python does not see
    draws: int = 1  # calls of the user's model in one call of this one
    votes: bool = False  # its scores are the shares of a random model's draws

    def __call__(self, x: Tensor) -> Tensor:
        """One batch, with history if `x` has any."""
        if time.monotonic() > self.meter.deadline:
            raise OutOfTime
        passes, cap = self.meter.forward + len(x) * self.draws, self.meter.cap
        if cap is not None and passes > cap:
            raise InputError(f"the budget of {cap:,} queries in all is too small; raise queries=")
        self.meter.forward = passes
        return self.forward(x)

    @torch.no_grad()
    def scores(self, x: Tensor) -> Tensor:
        """Any number of rows, without history."""
        return self.within_memory(
            lambda: torch.cat([self(part) for part in x.split(self.meter.batch_size)])
        )

    def gradient(self, x: Tensor, loss_of: Forward) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, per-row loss and its gradient for one batch. Missing gradients are zero."""
        with torch.enable_grad():
            x = x.detach().requires_grad_(self.differentiable)
            scores = self(x)
            loss = loss_of(scores)
            return scores.detach(), loss.detach(), self.backward(loss, x)

    def backward(self, loss: Tensor, x: Tensor, keep_graph: bool = False) -> Tensor:
        """The finite gradient of each row's loss with respect to that row."""
        if not (loss.requires_grad and x.requires_grad):
            return torch.zeros_like(x)
        self.meter.backward += len(x) * self.draws
        with torch.enable_grad():
            total = loss.sum()
        (gradient,) = torch.autograd.grad(total, x, retain_graph=keep_graph, materialize_grads=True)
        return gradient.contiguous().nan_to_num_(0, 1e30, -1e30)

    def within_memory(self, action: Callable[[], T]) -> T:
        """Repeat `action` with half the batch size for as long as it runs out of memory."""
        while True:
            try:
                return action()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.meter.batch_size == 1:
                    raise
                self.meter.batch_size //= 2


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return _OUT_OF_MEMORY.search(str(error)) is not None
