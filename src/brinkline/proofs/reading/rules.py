"""How each of torch's own operations is written in the graph. What is not here is refused.

A rule takes the operation's arguments, by position and with defaults filled in. Its in-place
form needs no rule of its own.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from brinkline.proofs.graphs.activations import RELU, TANH
from brinkline.proofs.graphs.convolution import Conv
from brinkline.proofs.graphs.forms import as_image
from brinkline.proofs.graphs.maps import Dense
from brinkline.proofs.reading import pooling
from brinkline.proofs.reading.building import NoRule, Value, builder_of
from brinkline.proofs.reading.pooling import larger, pair


def _sum(*terms: tuple[Any, Any]) -> Value:
    return builder_of(*(side for term in terms for side in term)).sum(*terms)


def _multiply(one: Any, other: Any) -> Value:
    return _sum((other, one) if isinstance(other, Value) else (one, other))


def _divide(x: Any, by: Any, rounding: str | None = None) -> Value:
    if rounding or isinstance(by, Value):
        raise NoRule("with rounding, or by what depends on the input")
    return _sum((x, 1 / x.builder.numbers(by)))


def _product(left: Any, right: Any, bias: Any = None) -> Value:
    if isinstance(left, Value):
        matrix = left.builder.numbers(right)
        shape = (*left.shape[:-1], *matrix.shape[1:])
        dense = Dense(matrix.reshape(len(matrix), -1).T.contiguous(), math.prod(left.shape[:-1]))
        return left.through(dense, shape, bias)
    turned = _product(right.moved(right.names.t()), left.t())
    return turned.moved(turned.names.t())


def _batch_product(left: Any, right: Any) -> Value:
    if left.shape[0] != 1:
        raise NoRule("on a stack of matrices")
    product = _product(
        *(
            each.moved(each.names[0]) if isinstance(each, Value) else each[0]
            for each in (left, right)
        )
    )
    return product.moved(product.names[None])


def _add_product(bias: Any, left: Any, right: Any, beta: float, alpha: float) -> Value:
    if not isinstance(left, Value) and not isinstance(right, Value):
        return _sum((bias, beta), (left.double() @ right.double(), alpha))
    if isinstance(left, Value) and isinstance(bias, Tensor) and beta == alpha == 1:
        return _product(left, right, bias)
    return _sum((bias, beta), (_product(left, right), alpha))


def _convolution(x: Any, weight: Any, bias: Any, *geometry: Any) -> Value:
    stride, padding, dilation, transposed = geometry[:4]
    builder = builder_of(x, weight, bias)
    weight = builder.numbers(weight)
    source = as_image(x.shape)
    if transposed or source is None or not isinstance(x, Value):
        raise NoRule("in three dimensions, transposed, or over a stack of images")
    axes = weight.ndim - 2
    kernel = weight.view(*weight.shape[:2], -1, weight.shape[-1])
    stride, padding, dilation = (
        pair(stride, axes, 1),
        pair(padding, axes, 0),
        pair(dilation, axes, 1),
    )
    height, width = (
        (source[i + 1] + 2 * padding[i] - dilation[i] * (kernel.shape[i + 2] - 1) - 1) // stride[i]
        + 1
        for i in (0, 1)
    )
    conv = Conv(kernel, source, (len(weight), height, width), stride, padding, dilation)
    bias = None if bias is None else builder.numbers(bias).view(-1, *[1] * axes)
    return x.through(conv, (1, len(weight), *(height, width)[-axes:]), bias)


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Value:
    *training, _, eps = rest
    if any(training) or mean is None:
        raise NoRule("with statistics taken from its input")
    builder = builder_of(x, weight, bias, mean, variance)
    weight, bias, mean, variance = (
        builder.numbers(usual if each is None else each).view(-1, *[1] * (len(x.shape) - 2))
        for each, usual in ((weight, 1), (bias, 0), (mean, 0), (variance, 1))
    )
    factor = weight / (variance + eps).sqrt()
    return _sum((x, factor), (mean, -factor), (bias, 1))


def _leaky(x: Any, slope: Any) -> Value:
    slope = builder_of(x, slope).numbers(slope)
    return _sum((x, slope), (x.activated(RELU), 1 - slope))


def _smaller(one: Any, other: Any) -> Value:
    one, other = (_sum((e, -1)) if isinstance(e, Value) else -e for e in (one, other))
    return _sum((larger(one, other), -1))


def _clamp(x: Any, least: Any = None, most: Any = None) -> Value:
    for limit, none, nearer in ((least, -math.inf, larger), (most, math.inf, _smaller)):
        if isinstance(limit, Value) or not (
            limit is None or (torch.as_tensor(limit) == none).all()
        ):
            x = nearer(x, limit)
    assert isinstance(x, Value)
    return x


def _max(x: Any, *rest: Any) -> Value:
    """Along some axes, or of two tensors."""
    of_two = rest and isinstance(rest[0], Tensor | Value)
    return larger(x, *rest) if of_two else pooling.largest_along(x, *rest)


def _total(x: Value, dims: Any = None, keep: bool = False, *_: Any, mean: bool = False) -> Value:
    rank = len(x.shape)
    dims = sorted(dim % rank for dim in dims or range(rank))
    count = math.prod(x.shape[dim] for dim in dims)
    names = x.names.movedim(dims, list(range(rank - len(dims), rank)))
    shape = [1 if dim in dims else n for dim, n in enumerate(x.shape) if keep or dim not in dims]
    row = names.new_full((1, count), 1 / count if mean else 1)
    return x.moved(names).through(Dense(row, names.numel() // count), shape)


RULES: dict[str, Callable[..., Value]] = {
    "add": lambda one, other, alpha=1: _sum((one, 1), (other, alpha)),
    "sub": lambda one, other, alpha=1: _sum((one, 1), (other, -alpha)),
    "rsub": lambda one, other, alpha=1: _sum((one, -alpha), (other, 1)),
    "neg": lambda x: _sum((x, -1)),
    "mul": _multiply,
    "div": _divide,
    "sum": _total,
    "mean": lambda *arguments: _total(*arguments, mean=True),
    "mm": _product,
    "mv": _product,
    "bmm": _batch_product,
    "addmm": _add_product,
    "convolution": _convolution,
    "_convolution": _convolution,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "miopen_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "avg_pool2d": pooling.average,
    "_adaptive_avg_pool2d": pooling.resampling(torch.ops.aten._adaptive_avg_pool2d),
    "upsample_bilinear2d": pooling.resampling(torch.ops.aten.upsample_bilinear2d),
    "max_pool2d_with_indices": pooling.largest,
    "adaptive_max_pool2d": pooling.adaptive_largest,
    "amax": pooling.largest_along,
    "max": _max,
    "relu": lambda x: x.activated(RELU),
    "leaky_relu": _leaky,
    "_prelu_kernel": _leaky,
    "abs": lambda x: _sum((x.activated(RELU), 2), (x, -1)),
    "maximum": larger,
    "minimum": _smaller,
    "clamp": _clamp,
    "hardtanh": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, most: _clamp(x, None, most),
    "tanh": lambda x: x.activated(TANH),
    "sigmoid": lambda x: _sum((_sum((x, 0.5)).activated(TANH), 0.5), (0.5, 1)),
}
