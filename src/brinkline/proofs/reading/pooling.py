"""Rules for pooling. A maximum is written with ReLUs, so that it can be branched on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from brinkline.proofs.graphs.activations import RELU
from brinkline.proofs.graphs.convolution import Conv
from brinkline.proofs.graphs.forms import Pair, as_image
from brinkline.proofs.graphs.maps import Dense, Scale
from brinkline.proofs.reading.building import NoRule, Value

_MOST_RESAMPLED = 4096  # values in one channel

aten = torch.ops.aten


def pair(values: Sequence[int], axes: int = 2, neutral: int = 1) -> Pair:
    """An argument for height and width. A signal is an image of height 1."""
    return values[0] if axes == 2 else neutral, values[-1]


def larger(one: Any, other: Any) -> Value:
    if not isinstance(other, Value):
        one, other = other, one
    builder = other.builder
    total: Value = builder.sum((one, 1), (builder.sum((other, 1), (one, -1)).activated(RELU), 1))
    if isinstance(one, Value):
        node = builder.nodes[-1]
        excess = builder.nodes[builder.nodes[node.sources[1]].sources[0]]
        node.larger_of = tuple(excess.sources)
    return total


def average(x: Value, kernel: Any, stride: Any, padding: Any, *rest: Any) -> Value:
    source = as_image(x.shape if len(x.shape) == 4 else (1, *x.shape))
    if source is None:
        raise NoRule("over a stack of images")
    # What it makes of ones shows each window's divisor, whatever the options.
    wanted = aten.avg_pool2d(torch.ones_like(x.names), kernel, stride, padding, *rest)
    ones = x.names.new_ones(source[0], 1, *pair(kernel))
    total = Conv(
        ones,
        source,
        (source[0], wanted.shape[-2], wanted.shape[-1]),
        pair(stride or kernel),
        pair(padding),
    )
    counts = total.forward(x.names.new_ones(1, math.prod(source)))[0]
    return x.through(total, wanted.shape).through(Scale(wanted.flatten() / counts), wanted.shape)


def resampling(operation: Callable[..., Tensor]) -> Callable[..., Value]:
    """For a linear operation on each channel, whose matrix is read off one pixel at a time."""

    def rule(x: Value, *options: Any) -> Value:
        plane = x.shape[-2:]
        if math.prod(plane) > _MOST_RESAMPLED:
            raise NoRule(f"on more than {_MOST_RESAMPLED:,} pixels")
        pixels = torch.eye(math.prod(plane)).to(x.names).view(1, -1, *plane)
        images = operation(pixels, *options)[0]
        dense = Dense(images.flatten(1).T.contiguous(), math.prod(x.shape[:-2]))
        return x.through(dense, (*x.shape[:-2], *images.shape[1:]))

    return rule


def largest(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Value:
    shape = aten.max_pool2d_with_indices(x.names, kernel, stride, padding, dilation, ceil)[0].shape
    for axis in (-1, -2):
        starts = torch.arange(shape[axis]) * pair(stride or kernel)[axis] - pair(padding)[axis]
        taps = starts + torch.arange(pair(kernel)[axis])[:, None] * pair(dilation)[axis]
        x = _largest_of(x, axis, taps, (taps >= 0) & (taps < x.shape[axis]))
    return x


def adaptive_largest(x: Value, size: Sequence[int]) -> Value:
    for axis in (-1, -2):
        edges = torch.arange(size[axis] + 1) * x.shape[axis]
        starts, ends = edges[:-1] // size[axis], -(-edges[1:] // size[axis])
        taps = starts + torch.arange(int((ends - starts).max()))[:, None]
        x = _largest_of(x, axis, taps, taps < ends)
    return x


def largest_along(x: Value, dims: Any = (), keep: bool = False) -> Value:
    dims = [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))
    for axis in dims:
        x = _halved(x, axis)
    return x if keep else x.moved(x.names.squeeze(dims))


def _halved(x: Value, axis: int) -> Value:
    while (size := x.shape[axis]) > 1:
        half = (size + 1) // 2  # the halves of an odd size share one value
        x = larger(*(x.moved(x.names.narrow(axis, start, half)) for start in (0, size - half)))
    return x


def _largest_of(x: Value, axis: int, taps: Tensor, inside: Tensor) -> Value:
    """`taps` is (window, outputs). A tap in the padding repeats one that is not."""
    if not inside.any(0).all():
        raise NoRule("with a window that holds only padding")
    taps = torch.where(inside, taps, taps.gather(0, inside.byte().argmax(0, keepdim=True)))
    values = [x.moved(x.names.index_select(axis, tap)) for tap in taps.to(x.names.device)]
    while len(values) > 1:
        values = [*values[2:], larger(*values[:2])]
    return values[0]
