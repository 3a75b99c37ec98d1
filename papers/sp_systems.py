"""The systems that the specialists are compared with, and an attack written for them alone."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from cw_networks import Data
from cw_trials import Subject
from torch import Tensor, nn

import brinkline as bl
from brinkline.defences import Specialists
from brinkline.defences.members import InTurn

_PURE_MEMBERS = 5


class Pure(InTurn):
    """The mean probabilities of several generalists."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).softmax(2).mean(1)


class Vote(nn.Module):
    """The specialists as the paper attacks them: through their averaged probabilities."""

    def __init__(self, ensemble: Specialists) -> None:
        super().__init__()
        self.ensemble = ensemble

    def forward(self, x: Tensor) -> Tensor:
        return self.ensemble.probabilities(x)


@dataclass
class Study:
    title: str
    train: Data
    test: Data
    architecture: str
    epochs: int
    folder: Path
    limits: dict[str, dict[str, Any]]

    def trained(self, recipe: str, seed: int) -> Any:
        place = self.folder / f"{recipe}-{seed}"
        if not (place / "weights.safetensors").exists():
            options = {"architecture": self.architecture, "epochs": self.epochs, "seed": seed}
            bl.train(recipe, self.train, out=place, **options)
        return bl.load_model(place)

    def subject(self, name: str, network: nn.Module, rows: int = 2000) -> Subject:
        test = self.test[0][:rows], self.test[1][:rows]
        return Subject(f"{self.title}, {name}", network, test, self.folder / name, self.limits)

    @cached_property
    def specialists(self) -> Specialists:
        return self.trained("specialists", 0)

    @cached_property
    def systems(self) -> dict[str, nn.Module]:
        """Each rejects below a confidence of 0.5."""
        nets = [self.trained("standard", seed) for seed in range(1, _PURE_MEMBERS + 1)]
        return {
            "Plain CNN": bl.RejectBelow(nets[0], 0.5),
            "Pure ensemble": bl.RejectBelow(Pure(nets), 0.5, probabilities=True),
            "Specialists": self.specialists,
        }


def summed_margins(model: Specialists, data: Data, eps: float, steps: int = 50) -> Tensor:
    """Which rows fall to Linf descent on the margins of all members that know a target, summed.

    It shares no code with the library's searches, and so is a check on them.
    """
    (x, y), classes = data, model.knows.shape[1]
    fooled = torch.zeros(len(x), dtype=torch.bool)
    for offset in range(1, classes):
        rows = (~fooled).nonzero()[:, 0]
        point, velocity = x[rows], torch.zeros_like(x[rows])
        for step in range(steps):
            if len(rows) == 0:
                break
            target = (y[rows] + offset) % classes
            logits = model.members(point.requires_grad_()).masked_fill(~model.knows, -1e4)
            aimed = F.one_hot(target, classes).bool()[:, None]
            margins = logits.masked_fill(aimed, -1e4).amax(2) - (logits * aimed).sum(2)
            loss = (margins.clamp_min(-1) * model.knows.T[target]).sum()
            (gradient,) = torch.autograd.grad(loss, point)
            with torch.no_grad():
                velocity = velocity / 2 + F.normalize(gradient.flatten(1)).view_as(point)
                point = point - eps * (1 - step / steps) * velocity.sign()
                point = point.clamp(x[rows] - eps, x[rows] + eps).clamp(0, 1)
                answer = model(point).argmax(1)
            fooled[rows] = (answer != y[rows]) & (answer != classes)
            left = ~fooled[rows]
            rows, point, velocity = rows[left], point[left], velocity[left]
    return fooled
