"""A run's whole state in one safetensors file, which is replaced in one step."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim import Optimizer

from brinkline.core.errors import InputError

_FORMAT_VERSION = "1"


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(repr((tensor.dtype, tuple(tensor.shape))).encode())
        hashed.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def write_whole(path: Path, content: bytes) -> None:
    """Whenever the process dies, `path` holds the old content or the new."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], notes: dict[str, str] | None = None
) -> None:
    # Copies, since safetensors refuses tied weights and channels-last ones.
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    write_whole(path, save(plain, notes))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {
                name: file.get_tensor(name) for name in file.offset_keys()
            }, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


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
