"""The four linear maps that every affine layer is made of. Values are flat: (rows, values)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.proofs.forms import Forms, Image, Pair, Window


@dataclass(eq=False)
class Map(ABC):
    weight: Tensor

    @abstractmethod
    def forward(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def backward(self, forms: Forms) -> Forms:
        """Forms over the output, as forms over the input."""

    @property
    def products(self) -> int:
        """The multiplications in one pass."""
        return self.weight.numel()

    @property
    def fan_out(self) -> int:
        """The most outputs that one input adds to."""
        return 1

    @cached_property
    def in_float32(self) -> Self:
        return replace(self, weight=self.weight.float())

    @cached_property
    def absolute(self) -> Self:
        return replace(self, weight=self.weight.abs())

    @cached_property
    def squared(self) -> Self:
        return replace(self, weight=self.weight.square())


@dataclass(eq=False)
class Scale(Map):
    """One factor for each value, or one for all."""

    def forward(self, values: Tensor) -> Tensor:
        return values * self.weight

    def backward(self, forms: Forms) -> Forms:
        if self.weight.ndim == 0:
            return forms if self._is_one else forms.holding(forms.weights * self.weight)
        return forms.holding(forms.weights * forms.align(self.weight[None]))

    @cached_property
    def _is_one(self) -> bool:
        return bool(self.weight == 1)


@dataclass(eq=False)
class Pick(Map):
    """Output i is input `index[i]` times `weight[i]`, which is 1 or 0."""

    index: Tensor
    inputs: int

    def forward(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.index) * self.weight

    def backward(self, forms: Forms) -> Forms:
        weights = forms.dense() * self.weight[:, None]
        total = weights.new_zeros(len(weights), self.inputs, weights.shape[2])
        return Forms(total.scatter_add_(1, self.index[:, None].expand_as(weights), weights))

    @property
    def fan_out(self) -> int:
        return int(self.index[self.weight != 0].bincount().max())


@dataclass(eq=False)
class Dense(Map):
    """A matrix (outputs, inputs), applied to each of `repeats` runs of values."""

    repeats: int = 1

    def forward(self, values: Tensor) -> Tensor:
        return (values.unflatten(1, (self.repeats, -1)) @ self.weight.T).flatten(1)

    def backward(self, forms: Forms) -> Forms:
        if forms.single and forms.window is None and self.repeats == 1:
            return Forms(_rows_of(self.weight, *forms.single))
        weights = forms.dense().unflatten(1, (self.repeats, -1))
        return Forms(_times(self.weight.T, weights).flatten(1, 2))

    @property
    def products(self) -> int:
        return self.weight.numel() * self.repeats

    @property
    def fan_out(self) -> int:
        return len(self.weight)


@dataclass(eq=False)
class Conv(Map):
    """`padding` is before the image and may be negative; the two sizes settle what is after it."""

    source: Image
    target: Image
    stride: Pair
    padding: Pair
    dilation: Pair = (1, 1)

    @property
    def groups(self) -> int:
        return self.source[0] // self.weight.shape[1]

    @property
    def products(self) -> int:
        return self.weight.numel() * math.prod(self.target[1:])

    @property
    def fan_out(self) -> int:
        return self.weight.numel() // self.source[0]

    def forward(self, values: Tensor) -> Tensor:
        (top, left), (height, width) = self.padding, self._span(self.target[1:])
        edges = left, width - left - self.source[2], top, height - top - self.source[1]
        images = F.pad(values.unflatten(1, self.source), edges)
        return F.conv2d(
            images, self.weight, None, self.stride, 0, self.dilation, self.groups
        ).flatten(1)

    def backward(self, forms: Forms) -> Forms:
        window = forms.window
        if window is None or window.image != self.target:
            spread = self._spread(forms.dense(), self.target[1:], self.source[1:], self.padding)
            return Forms(spread.flatten(1, 3))
        down, across = (window.stride[i] * self.stride[i] for i in (0, 1))
        top, left = (window.offset[i] * self.stride[i] + self.padding[i] for i in (0, 1))
        size = self._span(window.size)
        wider = Window(self.source, window.place, (down, across), (top, left), size)
        if forms.single and self.groups == 1 and size == self.weight.shape[2:]:
            spread = _rows_of(self.weight.flatten(1), *forms.single).unflatten(1, (-1, *size))
        else:
            spread = self._spread(forms.weights, window.size, size, (0, 0))
        forms = Forms(spread.mul_(wider.inside().to(spread.dtype)).flatten(1, 3), wider)
        return forms if math.prod(size) < math.prod(self.source[1:]) else Forms(forms.dense())

    def _span(self, size: Pair) -> Pair:
        """The inputs, padding included, that so many outputs see."""
        height, width = (
            (size[i] - 1) * self.stride[i] + (self.weight.shape[2 + i] - 1) * self.dilation[i] + 1
            for i in (0, 1)
        )
        return height, width

    def _spread(self, weights: Tensor, size: Pair, onto: Pair, padding: Pair) -> Tensor:
        """The transposed convolution. With forms last it is one product and a sum for each tap,
        several times faster in float64 than torch's own."""
        rows, _, forms = weights.shape
        kernel = self.weight.shape[2:]
        matrix = self.weight.flatten(1).unflatten(0, (self.groups, -1)).mT
        taps = _times(matrix, weights.reshape(rows, self.groups, matrix.shape[2], -1))
        taps = taps.view(rows, self.source[0], *kernel, *size, forms)
        total = weights.new_zeros(rows, self.source[0], *onto, forms)
        down, across = (
            [
                (tap, *_overlap(tap * self.dilation[i] - padding[i], self.stride[i], size[i], end))
                for tap in range(kernel[i])
            ]
            for i, end in enumerate(onto)
        )
        for i, from_y, to_y in down:
            band, part = total[:, :, to_y], taps[:, :, i, :, from_y]
            for j, from_x, to_x in across:
                band[..., to_x, :].add_(part[:, :, j, :, from_x])
        return total


def _rows_of(matrix: Tensor, index: Tensor, sign: Tensor) -> Tensor:
    """The transposed matrix times forms of one weight each."""
    whole = matrix.new_empty(len(index), matrix.shape[1], index.shape[1])
    return torch.mul(matrix[index].mT, sign[:, None], out=whole)


def _times(matrix: Tensor, weights: Tensor) -> Tensor:
    """`matrix @ weights`, without the copies that matmul makes to fold a batch."""
    batch = weights.shape[:2]
    stack = matrix.expand(*batch, -1, -1).flatten(0, 1)
    return torch.bmm(stack, weights.flatten(0, 1)).unflatten(0, batch)


def _overlap(start: int, stride: int, count: int, end: int) -> tuple[slice, slice]:
    """Of `count` steps from `start`: those that land in 0..end, and where they land."""
    first, last = max(0, -(start // stride)), min(count, -((start - end) // stride))
    if last <= first:
        return slice(0), slice(0)
    return slice(first, last), slice(
        start + first * stride, start + (last - 1) * stride + 1, stride
    )
