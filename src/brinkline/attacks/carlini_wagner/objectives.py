"""The paper's seven choices of f, each at most zero once the goal is met."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from brinkline.search.rule import Batch

ObjectiveName = Literal["f1", "f2", "f3", "f4", "f5", "f6", "f7"]


@dataclass(frozen=True)
class Objective:
    """The hinge is kept apart, so that a rule can read the slope on either side of it."""

    value: Callable[[Tensor, Batch], Tensor]
    hinged: bool


def _margin(scores: Tensor, batch: Batch) -> Tensor:
    return batch.goal.margin(scores, batch.aim)


def _log_share(logits: Tensor, batch: Batch) -> Tensor:
    """log F_t. Without a target, t is the class that the job heads for."""
    defended = logits.masked_fill(batch.goal.wanted, -math.inf).max(1).values
    return defended - _margin(logits, batch) - logits.logsumexp(1)


def _softened(margin: Tensor) -> Tensor:
    return F.softplus(margin) - math.log(2)


# As printed, f1 has the wrong sign and f5 takes the logarithm of a negative number.
OBJECTIVES: dict[ObjectiveName, Objective] = {
    "f1": Objective(lambda z, batch: -_log_share(z, batch) - 1, hinged=False),
    "f2": Objective(lambda z, batch: _margin(z.softmax(1), batch), hinged=True),
    "f3": Objective(lambda z, batch: _softened(_margin(z.softmax(1), batch)), hinged=False),
    "f4": Objective(lambda z, batch: 0.5 - _log_share(z, batch).exp(), hinged=True),
    "f5": Objective(lambda z, batch: -_log_share(z, batch) - math.log(2), hinged=True),
    "f6": Objective(_margin, hinged=True),
    "f7": Objective(lambda z, batch: _softened(_margin(z, batch)), hinged=False),
}
