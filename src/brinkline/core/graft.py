"""One tensor's values with another's gradient."""

from typing import Any

import torch
from torch import Tensor


def graft(values: Tensor, twin: Tensor) -> Tensor:
    """`values` differentiated as `twin`; bit-exact, unlike `twin + (values - twin).detach()`."""
    grafted: Tensor = _Graft.apply(values.detach(), twin)
    return grafted


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, twin: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
