"""Linear maps. These and `Conv` make up every affine layer. Values are flat: (rows, values)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.proofs.graphs.forms import Forms

_WORTH_CONVOLVING = 1 << 23  # products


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
            return (
                forms
                if self._is_one
                else Forms(forms.weights * self.weight, forms.window, forms.spills)
            )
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
        weights = forms.dense() * self.weight
        total = weights.new_zeros(*weights.shape[:2], self.inputs)
        return Forms(total.scatter_add_(2, self.index.expand_as(weights), weights))

    @property
    def fan_out(self) -> int:
        return int(self.index[self.weight != 0].bincount().max())


@dataclass(eq=False)
class Dense(Map):
    """A matrix (outputs, inputs), applied to each of `repeats` runs of values."""

    repeats: int = 1

    def forward(self, values: Tensor) -> Tensor:
        return (torch.unflatten(values, 1, (self.repeats, -1)) @ self.weight.T).flatten(1)

    def backward(self, forms: Forms) -> Forms:
        if forms.single and forms.window is None and self.repeats == 1:
            return Forms(rows_of(self.weight, *forms.single))
        weights = forms.dense().unflatten(2, (self.repeats, -1))
        return Forms(times(weights, self._transposed).flatten(2))

    @cached_property
    def _transposed(self) -> Tensor:
        return self.weight.T.contiguous()

    @property
    def products(self) -> int:
        return self.weight.numel() * self.repeats

    @property
    def fan_out(self) -> int:
        return len(self.weight)


def times(weights: Tensor, transposed: Tensor) -> Tensor:
    """`F.linear`. In float32, a convolution is up to twice as fast as torch's matrix product."""
    if weights.dtype is not torch.float32 or weights.numel() * len(transposed) < _WORTH_CONVOLVING:
        return F.linear(weights, transposed)
    image = weights.reshape(1, -1, 1, weights.shape[-1]).movedim(-1, 1)
    product = convolve(image, transposed[..., None, None], [0, 0])
    return product.movedim(1, -1).reshape(*weights.shape[:-1], -1)


def convolve(images: Tensor, kernel: Tensor, padding: list[int], groups: int = 1) -> Tensor:
    """In float32 it names oneDNN's direct method, since other back ends round differently."""
    if images.dtype is torch.float32:
        return torch.mkldnn_convolution(images, kernel, None, padding, [1, 1], [1, 1], groups)
    return F.conv2d(images, kernel, padding=padding, groups=groups)


def rows_of(matrix: Tensor, index: Tensor, sign: Tensor) -> Tensor:
    """Forms of one weight each, times the matrix."""
    return F.embedding(index, matrix).mul_(sign[..., None])
