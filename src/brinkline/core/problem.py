"""Rows to attack, with everything that an attack needs to know about them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.goal import Goal
from brinkline.core.model import Model
from brinkline.core.rows import Rows
from brinkline.core.threat import Threat


@dataclass
class Problem(Rows):
    x: Tensor
    goal: Goal
    key: Tensor  # the row's random key, from the seed and its place in the user's data
    threat: Threat
    model: Model  # the user's own; only the judge believes it
    surrogate: Model  # gives logits to the searches, and may cheat to be fast or smooth

    def __len__(self) -> int:
        return len(self.x)

    def all_rows(self) -> Tensor:
        return torch.arange(len(self), device=self.x.device)
