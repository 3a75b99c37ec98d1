"""Bring the operations of TorchScript into Python, where they can be watched and mended."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from brinkline.adapt.arguments import map_tensors, tensors_in
from brinkline.inputs.outputs import unwrap


@dataclass(frozen=True)
class Replayed:
    """Records the operations that a call of the network makes, and then makes them again."""

    network: Callable[..., Any]

    def __call__(self, x: Tensor) -> Tensor:
        with (
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        ):
            first = x.clone()
            with _Tape() as tape:
                last = unwrap(self.network(first), x)
        again = {id(first): x}

        def current(tensor: Tensor) -> Tensor:
            return again.get(id(tensor), tensor)

        for func, inputs, outputs in tape.calls:
            args, kwargs = map_tensors(current, inputs)
            made = tensors_in(func(*args, **kwargs))
            again |= {id(old): new for old, new in zip(tensors_in(outputs), made, strict=True)}
        return current(last)


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Holding every tensor keeps its id from being reused.
        self.calls: list[tuple[Callable[..., Any], Any, Any]] = []

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        outputs = func(*args, **(kwargs or {}))
        self.calls.append((func, (args, kwargs or {}), outputs))
        return outputs
