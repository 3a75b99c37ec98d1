"""Change the slopes of ReLUs that run inside TorchScript.

Their inputs are seen below autograd, and their backward nodes are then overruled by hooks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from brinkline.core.model import Forward

_RELUS = (torch.ops.aten.relu.default, torch.ops.aten.relu_.default)


def with_relu_slopes(forward: Forward, x: Tensor, slope_of: Forward) -> Tensor:
    # An optimised graph has one backward node for many operations.
    with torch.jit.optimized_execution(False), _Slopes(slope_of) as seen:  # type: ignore[attr-defined]
        output = forward(x)
    waiting: list[Any] = [output.grad_fn]
    visited = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        if node.name() == "ReluBackward0":
            _, slope = seen.slopes.get(node._saved_result.data_ptr(), (None, None))
            if slope is not None:
                node.register_hook(partial(_overrule, slope))
    return output


def _overrule(slope: Tensor, _computed: Any, incoming: tuple[Tensor]) -> tuple[Tensor]:
    return (incoming[0] * slope,)


class _Slopes(TorchDispatchMode):
    def __init__(self, slope_of: Forward) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.slope_of = slope_of
        # By the address of each output, which is held so that no other tensor gets it.
        self.slopes: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Operations seen here must not come round again through a function mode.
        with torch._C.DisableTorchFunction():
            slope = self.slope_of(args[0]) if func in _RELUS else None
            output = func(*args, **(kwargs or {}))
            if slope is not None:
                self.slopes[output.data_ptr()] = (output, slope)
        return output
