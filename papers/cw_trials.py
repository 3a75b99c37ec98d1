"""Run an attack on one network's test rows, once: finished runs are kept in a folder."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from cw_networks import Data
from torch import Tensor, nn

import brinkline as bl


@dataclass
class Subject:
    title: str
    network: nn.Module
    test: Data
    folder: Path  # this network's finished runs
    limits: dict[str, dict[str, Any]]  # by method, options laid over those of each run

    @cached_property
    def right(self) -> Tensor:
        x, y = self.test
        return answers(self.network, x) == y

    def rows(self, count: int) -> Data:
        """The first test images that the network gets right."""
        x, y = self.test
        return x[self.right][:count], y[self.right][:count]

    def followed_by(self, name: str, after: Callable[[Tensor], Tensor]) -> "Subject":
        """The same network with `after` applied to its logits."""
        return replace(self, network=_Then(self.network, after), folder=self.folder / name)

    def attack(self, data: Data, method: str, **options: Any) -> bl.Found:
        options |= self.limits.get(method, {})
        plain = {key: v.tolist() if isinstance(v, Tensor) else v for key, v in options.items()}
        asked = repr((data[1].tolist(), sorted(plain.items())))
        place = self.folder / f"{method}-{hashlib.sha256(asked.encode()).hexdigest()[:12]}"
        if not (place / "result.json").exists():
            found = bl.attack(self.network, data, method, **options)
            found.save(place)
            print(f"{self.title}, {method}: {found.cost.seconds:.0f} s", file=sys.stderr)
        return bl.load(place)

    def every_target(self, data: Data, method: str, **options: Any) -> bl.Found:
        """Nine results for each row, in the order of their targets after the label.

        One such run gives both the best and the worst case.
        """
        x, y = (values.repeat_interleave(9, 0) for values in data)
        targets = (y + 1 + torch.arange(len(y)) % 9) % 10
        return self.attack((x, y), method, targets=targets, **options)


class _Then(nn.Module):
    def __init__(self, network: nn.Module, after: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.after = network, after

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.network(x))


@torch.no_grad()
def answers(network: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([network(part).argmax(1) for part in x.split(128)])
