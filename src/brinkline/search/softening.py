"""Gradients that see past dead units.

Robust nets often switch most units off near the data, so the true gradient is blind to the few
large changes that would switch them on. Here the forward pass stays exact, and the backward pass
uses each activation's slope averaged over a neighbourhood of its input.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from brinkline.core.graft import graft
from brinkline.core.history import LeadsTo
from brinkline.core.model import Model
from brinkline.core.rows import per_row
from brinkline.search.scripted import with_relu_slopes

_RELUS = {F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_}
_RELUS |= {torch.ops.aten.relu.default, torch.ops.aten.relu_.default}  # in exported programs
_OTHERS = {
    *(F.leaky_relu, F.prelu, F.relu6, F.hardtanh, F.elu, F.celu, F.selu, F.threshold),
    *(F.gelu, F.silu, F.mish, F.softplus, F.hardswish, F.hardsigmoid),
    *(torch.sigmoid, Tensor.sigmoid, torch.tanh, Tensor.tanh),
    *(torch.clamp, Tensor.clamp, torch.clip, Tensor.clip, torch.clamp_min, Tensor.clamp_min),
    *(Tensor.clamp_, Tensor.clamp_min_, torch.maximum, Tensor.maximum, torch.minimum),
}
_NEW_VARIABLES = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]


def softened(model: Model, softness: Tensor) -> Model:
    """Per row, `softness` is the neighbourhood's width over the mean size of a layer's inputs."""

    def forward(x: Tensor) -> Tensor:
        mode = _Softened(softness, x)
        with mode:
            if model.scripted:
                return with_relu_slopes(model.forward, x, mode.relu_slope)
            return model.forward(x)

    return replace(model, forward=forward)


class _Softened(TorchFunctionMode):
    def __init__(self, softness: Tensor, x: Tensor) -> None:
        super().__init__()
        self.softness = softness
        self.has_variables = False
        self.is_inner = LeadsTo(lambda leaf: leaf is not x and not isinstance(leaf, nn.Parameter))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _NEW_VARIABLES or kwargs.get("requires_grad"):
            self.has_variables = True
        if func is torch.max and len(args) == 2 and isinstance(args[1], Tensor):
            func = torch.maximum
        if func is F.max_pool2d and self._applies(args, kwargs):
            return self._max_pool(*args, **kwargs)
        if not ((func in _RELUS or func in _OTHERS) and self._applies(args, kwargs)):
            return func(*args, **kwargs)
        z, rest = args[0], args[1:]
        plain = z.detach()
        if func in _RELUS:
            slope = self.relu_slope(plain)
        else:
            width = self._width(plain)
            above, below = (func(plain + side * width, *rest, **kwargs) for side in (2, -2))
            slope = above.sub_(below).div_(4 * width).nan_to_num_(0)
        return _WithSlope.apply(z, slope, lambda z: func(z, *rest, **kwargs))

    def relu_slope(self, z: Tensor) -> Tensor:
        if not self._holds_rows(z):
            return (z > 0).to(z.dtype)
        # The floor keeps out subnormal numbers, which are slow.
        return (z / self._width(z)).clamp_min_(-20).sigmoid_()

    def _max_pool(
        self, z: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, **rest: Any
    ) -> Tensor:
        """Some of the gradient goes to the units that lost, as it would under an average."""
        exact: Tensor = F.max_pool2d(z, kernel_size, stride, padding, **rest)
        mean = F.avg_pool2d(z, kernel_size, stride, padding, rest.get("ceil_mode", False))
        if mean.shape != exact.shape:
            return exact
        share = per_row((3 * self._softness_of(z)).clamp_max(1).to(z.dtype), z)
        return graft(exact, torch.lerp(exact, mean, share))

    def _softness_of(self, z: Tensor) -> Tensor:
        # Some nets fold patches or crops into the batch.
        copies = z.shape[0] // self.softness.shape[0]
        return self.softness if copies == 1 else self.softness.repeat_interleave(copies)

    def _applies(self, args: Any, kwargs: dict[str, Any]) -> bool:
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return False
        # A checkpoint runs its layers again, unsoftened, and would hand back the wrong tensors.
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            return False
        others = (*args[1:], *kwargs.values())
        if any(isinstance(other, Tensor) and other.requires_grad for other in others):
            return False
        # A model that optimises something in its forward pass needs its true slopes for that.
        return self._holds_rows(args[0]) and not (self.has_variables and self.is_inner(args[0]))

    def _holds_rows(self, z: Tensor) -> bool:
        return z.ndim > 1 and z.shape[0] % self.softness.shape[0] == 0

    def _width(self, z: Tensor) -> Tensor:
        total = z.abs().sum(list(range(1, z.ndim)), keepdim=True)
        total.mul_(per_row(self._softness_of(z), z)).mul_(z.shape[0] / z.numel())
        # Masked scores hold infinities, which have no size to go by.
        return total.nan_to_num_(1, 1).clamp_min_(1e-20)


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, slope: Tensor, activate: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(slope)
        output = activate(z)
        if output is z:
            ctx.mark_dirty(z)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient, None, None
