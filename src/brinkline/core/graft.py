"""One tensor's values with another's gradient."""

from typing import Any

import torch
from torch import Tensor


def graft(values: Tensor, twin: Tensor) -> Tensor:
    """Exactly `values`, which `twin + (values - twin).detach()` is not, differentiated as `twin`."""
    grafted: Tensor = _Graft.apply(values.detach(), twin)
    return grafted


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, twin: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
