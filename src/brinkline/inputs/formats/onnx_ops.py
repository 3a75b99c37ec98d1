"""ONNX operators as torch functions.

Inputs come by position and attributes by name, as in the ONNX specification. An attribute that
became an input in a later opset has one parameter for both, and an unknown one raises TypeError.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.inputs.formats import onnx_shapes, onnx_windows

# By their numbers in onnx.TensorProto. Half precision is widened, and bytes are kept as floats,
# so that gradients pass.
_DTYPES = {1: torch.float32, 10: torch.float32, 16: torch.float32, 11: torch.float64}
_DTYPES |= {9: torch.bool, 6: torch.int64, 7: torch.int64}
_BYTE_RANGES = {2: (0, 255), 3: (-128, 127)}


def _cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.float().trunc() if to in _BYTE_RANGES else x.to(_DTYPES[to])


def _div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else torch.clamp(x, min, max)


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    dims = [] if axes is None else onnx_shapes.ints(axes)
    if not dims and noop_with_empty_axes:
        return x
    return function(x, dim=dims or list(range(x.ndim)), keepdim=bool(keepdims))


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _per_channel(values: Tensor, x: Tensor, axis: int = 1) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.numel() > 1 else values


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    return F.batch_norm(x, mean, var, scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, **_stash: int
) -> Tensor:
    # Before opset 21 there is one scale for each group.
    scale, bias = (t.repeat_interleave(x.shape[1] // len(t)) for t in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


def _quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, saturate: int = 1
) -> Tensor:
    zero = torch.zeros((), dtype=torch.uint8, device=x.device) if zero is None else zero
    levels = (x / _per_channel(scale, x, axis)).round() + _per_channel(zero, x, axis)
    return levels.clamp(torch.iinfo(zero.dtype).min, torch.iinfo(zero.dtype).max)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    levels = x.float() if zero is None else x.float() - _per_channel(zero, x, axis)
    return levels * _per_channel(scale, x, axis)


def _before_opset_13(function: Callable[..., Tensor], x: Tensor, axis: int = 1) -> Tensor:
    return function(x.flatten(axis), -1).view_as(x) if x.ndim > 2 else function(x, axis)


_SAME_NAME = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Round Sigmoid Sign Sin Sqrt Tanh Where"
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Mean": torch.mean,
    "Sum": torch.sum,
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": _product,
    "LogSumExp": torch.logsumexp,
    "L1": partial(torch.linalg.vector_norm, ord=1),
    "L2": torch.linalg.vector_norm,
    "SumSquare": lambda x, **how: x.square().sum(**how),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{f"Reduce{name}": partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    **onnx_shapes.OPERATORS,
    **onnx_windows.OPERATORS,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _div,
    "Pow": lambda a, b: torch.pow(a, b).to(a.dtype),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else a % b,
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Mean": lambda *terms: reduce(operator.add, terms) / len(terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.logical_not,
    "IsNaN": torch.isnan,
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    "Identity": lambda x: x,
    "Dropout": lambda x, ratio=None, training_mode=None, seed=0: x,
    "MatMul": operator.matmul,
    "Gemm": _gemm,
    "Einsum": lambda *terms, equation: torch.einsum(equation, *terms),
    "ArgMax": lambda x, axis=0, keepdims=1, select_last_index=0: x.argmax(axis, bool(keepdims)),
    "Relu": F.relu,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: F.relu(x) - slope * F.relu(-x),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: F.celu(x, alpha),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: gamma * F.elu(x, alpha),
    "Gelu": F.gelu,
    "Mish": F.mish,
    "Swish": lambda x, alpha=1.0: F.silu(alpha * x) / alpha,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: torch.clamp(alpha * x + beta, 0, 1),
    "HardSwish": F.hardswish,
    "Clip": _clip,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis, math.ulp(0.0)),
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
}
BEFORE_OPSET_13 = {
    "Softmax": partial(_before_opset_13, torch.softmax),
    "LogSoftmax": partial(_before_opset_13, torch.log_softmax),
}
