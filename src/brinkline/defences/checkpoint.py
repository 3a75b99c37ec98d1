"""A run's whole state in one safetensors file, which is replaced in one step."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from brinkline.core.errors import InputError
from brinkline.core.files import read_tensors, write_tensors

_FORMAT_VERSION = "1"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: str  # tells this run from any other
    model: nn.Module
    optimiser: Optimizer
    carried: Mapping[str, Tensor]

    def write(self, steps_done: int) -> None:
        tensors = self._live()
        for index, state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": value for name, value in state.items()}
        notes = {"format_version": _FORMAT_VERSION, "run": self.run, "steps": str(steps_done)}
        write_tensors(self.path, tensors, notes)

    @torch.no_grad()
    def restore(self) -> int:
        """Returns the steps that were done, and zero if there is no file."""
        if not self.path.exists():
            return 0
        (tensors, notes), live = read_tensors(self.path), self._live()
        same = (notes.get("format_version"), notes.get("run")) == (_FORMAT_VERSION, self.run)
        if not same or any(
            n not in tensors or tensors[n].shape != t.shape for n, t in live.items()
        ):
            raise InputError(
                f"{self.path} is from a run with other settings or data; delete it to start afresh"
            )
        for name, tensor in live.items():
            tensor.copy_(tensors.pop(name))
        weights = [weight for group in self.optimiser.param_groups for weight in group["params"]]
        stored = self.optimiser.state_dict()
        for key, value in tensors.items():
            _, index, name = key.split("/")
            weight = weights[int(index)]
            if value.ndim and value.shape == weight.shape:
                # Fused optimisers walk a weight and its state in the same order in memory.
                value = torch.empty_like(weight).copy_(value)
            stored["state"].setdefault(int(index), {})[name] = value
        self.optimiser.load_state_dict(stored)
        return int(notes["steps"])

    def _live(self) -> dict[str, Tensor]:
        groups = {"model": self.model.state_dict(), "carried": self.carried}
        return {f"{kind}/{n}": t for kind, group in groups.items() for n, t in group.items()}
