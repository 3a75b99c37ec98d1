"""Time and count anything that calls a model, in the same way for brinkline and for a peer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


@dataclass
class Measured(Generic[T]):
    value: T
    seconds: float
    passes: int  # rows forward plus rows backward


def measure(
    model: nn.Module, action: Callable[[], T], clock: Callable[[], float] = time.perf_counter
) -> Measured[T]:
    """Passes are counted by a hook on the model, which copies of the model inherit."""
    passes = 0

    def count(rows: Tensor) -> None:
        nonlocal passes
        passes += len(rows)

    def on_forward(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        count(output)
        if output.requires_grad:
            output.register_hook(count)

    with model.register_forward_hook(on_forward):
        started = clock()
        value = action()
        return Measured(value, clock() - started, passes)
