"""ONNX operators as torch functions.

Inputs come by position and attributes by name, as in the ONNX specification. An attribute that
became an input in a later opset has one parameter for both, and an unknown one raises TypeError.
None may be passed over: proofs rest on the translation, and its check is on a few rows only.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.inputs.formats.onnx import norms, resize, shapes, windows
from brinkline.inputs.formats.program import Unsupported

# By their numbers in onnx.TensorProto. Half precision is widened, and bytes are kept as floats,
# so that gradients pass.
_DTYPES = {1: torch.float32, 10: torch.float32, 16: torch.float32, 11: torch.float64}
_DTYPES |= {9: torch.bool, 6: torch.int64, 7: torch.int64}
_BYTES = {2: torch.uint8, 3: torch.int8}


def _cast(x: Tensor, to: int) -> Tensor:
    return x.float().trunc() if to in _BYTES else x.to(_DTYPES[to])


def _place_of(
    best: Callable[..., Tensor],
    x: Tensor,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - best(x.flip(axis), axis, bool(keepdims))
    return best(x, axis, bool(keepdims))


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: Any = None,
) -> Tensor:
    if q.ndim != 4:
        raise Unsupported("Attention with its heads side by side has no translation")
    how: Any = {"is_causal": bool(is_causal), "scale": scale, "enable_gqa": k.shape[1] < q.shape[1]}
    return F.scaled_dot_product_attention(q, k, v, mask, **how)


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
    dims = [] if axes is None else shapes.ints(axes)
    if not dims and noop_with_empty_axes:
        return function(x[None], dim=[0], keepdim=False)  # L1, say, still takes the size
    return function(x, dim=dims or list(range(x.ndim)), keepdim=bool(keepdims))


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _per_channel(values: Tensor, x: Tensor, axis: int = 1) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.numel() > 1 else values


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    output_dtype: int = 0,
) -> Tensor:
    if zero is None:
        zero = torch.zeros((), dtype=_BYTES[output_dtype or 2], device=x.device)
    levels = (x / _per_channel(scale, x, axis)).round() + _per_channel(zero, x, axis)
    return levels.clamp(torch.iinfo(zero.dtype).min, torch.iinfo(zero.dtype).max)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    levels = x.float() if zero is None else x.float() - _per_channel(zero, x, axis)
    return levels * _per_channel(scale, x, axis)


def _before_opset_13(function: Callable[..., Tensor], x: Tensor, axis: int = 1) -> Tensor:
    if axis % x.ndim == x.ndim - 1:  # no view may stand between a last softmax and the output
        return function(x, -1)
    return function(x.flatten(axis), -1).view_as(x)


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
    **norms.OPERATORS,
    **shapes.OPERATORS,
    **windows.OPERATORS,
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
    "CastLike": lambda x, like: x.to(like.dtype),
    "Identity": lambda x: x,
    "MatMul": operator.matmul,
    "Gemm": _gemm,
    "Einsum": lambda *terms, equation: torch.einsum(equation, *terms),
    "ArgMax": partial(_place_of, torch.argmax),
    "ArgMin": partial(_place_of, torch.argmin),
    "Attention": _attention,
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
    "Resize": resize.resize,
    "Upsample": resize.upsample,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
}
# The opset that gave an operator its present meaning, and what it meant before.
_EARLIER: dict[str, tuple[int, Callable[..., Any]]] = {
    "Softmax": (13, partial(_before_opset_13, torch.softmax)),
    "LogSoftmax": (13, partial(_before_opset_13, torch.log_softmax)),
    "Resize": (11, resize.upsample),
}


def operators_of(opset: int) -> dict[str, Callable[..., Any]]:
    return OPERATORS | {name: old for name, (since, old) in _EARLIER.items() if opset < since}
