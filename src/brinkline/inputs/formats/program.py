"""A stored graph as a torch module, with each operation a submodule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


class Unsupported(Exception):
    """The graph holds something that has no translation here."""


class Operation(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


class Reshape(Operation):
    """Its first input, in another shape."""


class Stretch(Operation):
    """Its first input, broadcast to a larger shape."""


class Join(Operation):
    """Its inputs, side by side."""


@dataclass(frozen=True)
class Step:
    layer: nn.Module
    inputs: Sequence[str]  # "" stands for an input that is left out
    outputs: Sequence[str]


class Program(nn.Module):
    """Runs the steps that `outputs` depend on, and those that say they have other effects."""

    def __init__(
        self,
        inputs: Sequence[str],
        constants: Mapping[str, Any],
        steps: Iterable[Step],
        outputs: Sequence[str],
    ) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        needed, kept = set(outputs), list[Step]()
        for step in reversed(list(steps)):
            if needed & set(step.outputs) or getattr(step.layer, "has_effects", False):
                kept.insert(0, step)
                needed.update(step.inputs)
        self.layers = nn.ModuleList(step.layer for step in kept)
        last_use = {name: place for place, step in enumerate(kept) for name in step.inputs}
        self.wiring = [
            (step.inputs, step.outputs, {n for n in step.inputs if n and last_use[n] == place})
            for place, step in enumerate(kept)
        ]
        for _, _, spent in self.wiring:
            spent.difference_update(outputs)
        self.constant_names = [name for name in constants if name in needed]
        for place, name in enumerate(self.constant_names):
            self.register_buffer(f"constant_{place}", constants[name].detach())
        self.eval().requires_grad_(False)

    def forward(self, *inputs: Any) -> Any:
        values: dict[str, Any] = dict(zip(self.constant_names, self._buffers.values(), strict=True))
        values.update(zip(self.inputs, inputs, strict=True))
        values[""] = None
        for layer, (given, made, spent) in zip(self.layers, self.wiring, strict=True):
            values.update(named(made, layer(*[values[name] for name in given])))
            for name in spent:
                del values[name]
        results = [values[name] for name in self.outputs]
        return results[0] if len(results) == 1 else tuple(results)


def named(names: Sequence[str], result: Any) -> dict[str, Any]:
    results = result if isinstance(result, tuple | list) else [result]
    return {name: value for name, value in zip(names, results, strict=False) if name}


def holding(layer: nn.Module, **tensors: Tensor | None) -> nn.Module:
    """A layer that was made on the meta device, with these as its weights."""
    for name, tensor in tensors.items():
        is_weight = tensor is not None and name in layer._parameters
        setattr(layer, name, nn.Parameter(tensor, False) if is_weight else tensor)  # type: ignore[arg-type]
    return layer


def dense(weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    return holding(layer, weight=weight.contiguous(), bias=bias)


def convolution(weight: Tensor, bias: Tensor | None, groups: int, **shape: Any) -> nn.Module:
    size: Any = tuple(weight.shape[2:])
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(size) - 1]
    layer = kind(weight.shape[1] * groups, len(weight), size, groups=groups, device="meta", **shape)
    return holding(layer, weight=weight, bias=bias)


def probe_rows(rows: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Fixed noise, at the scales that data comes in, for comparing two forms of a model."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(rows, *shape, generator=generator, device="cpu")
    noise[1::4] = (noise[1::4] > 0.8).float()
    noise[2::4] = noise[2::4] * 4 - 2
    noise[3::4] = noise[3::4] * 0.2 + torch.linspace(0, 0.8, shape[-1], device="cpu")
    return noise.to(dtype)


def difference(found: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of the size of its row's outputs."""
    found, expected = (t.reshape(len(t), -1) for t in (found, expected))
    if found.shape != expected.shape or not torch.equal(found.isnan(), expected.isnan()):
        return float("inf")
    found, expected = (t.double().nan_to_num() for t in (found, expected))
    # An offset that all scores share must not hide an error, beyond the rounding that it brings.
    sizes = expected.abs()
    if expected.shape[1] > 1:
        sizes = sizes.minimum(expected.amax(1, True) - expected.amin(1, True) + sizes / 100)
    size = sizes.amax(1).clamp_min(sizes.mean()).clamp_min(1e-30)
    return float(((found - expected).abs().amax(1) / size).max())
