"""Convolutions, and a walk back through them that stays within each form's window."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.proofs.graphs.forms import Forms, Image, Pair, Window
from brinkline.proofs.graphs.maps import Map, convolve, rows_of, times

_SMALL_MATRIX = 1 << 17  # entries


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
        if window is None or window.place is None or window.image != self.target:
            spread = self._spread(forms.over_whole(self.target).weights, self.target[1:])
            cells = _framed(spread, self.padding, self.source[1:]).flatten(2)
            return Forms(cells, Window(self.source, self.source[1:]))
        size, weights = self._span(window.size), forms.weights
        if forms.single and self.groups == 1:
            weights = rows_of(self._dilated.movedim(1, -1).flatten(1), *forms.single)
        else:
            if forms.spills:
                weights = weights * forms.align(weights.new_ones(1, math.prod(self.target)))
            weights = self._widened(weights, window.size)
        down, across = (window.stride[i] * self.stride[i] for i in (0, 1))
        top, left = (window.offset[i] * self.stride[i] + self.padding[i] for i in (0, 1))
        wider = Window(self.source, size, window.place, (down, across), (top, left))
        forms = Forms(weights, wider, spills=True)
        is_small = math.prod(size) < math.prod(self.source[1:])
        return forms if is_small else forms.over_whole(self.source)

    def _span(self, size: Pair) -> Pair:
        """The inputs, padding included, that so many outputs see."""
        height, width = (
            (size[i] - 1) * self.stride[i] + (self.weight.shape[2 + i] - 1) * self.dilation[i] + 1
            for i in (0, 1)
        )
        return height, width

    @cached_property
    def _dilated(self) -> Tensor:
        kernel = self.weight.new_zeros(*self.weight.shape[:2], *self._span((1, 1)))
        kernel[:, :, :: self.dilation[0], :: self.dilation[1]] = self.weight
        return kernel

    @cached_property
    def _by_phase(self) -> Tensor:
        """A kernel of stride 1, with an output for each input channel and place within a stride."""
        (down, across), (height, width) = self.stride, self._dilated.shape[2:]
        kernel: Tensor = F.pad(self._dilated, (0, -width % across, 0, -height % down))
        kernel = kernel.unflatten(3, (-1, across)).unflatten(2, (-1, down))
        kernel = kernel.unflatten(0, (self.groups, -1)).permute(0, 4, 6, 2, 1, 3, 5).flip(5, 6)
        return kernel.flatten(0, 3).contiguous(memory_format=torch.channels_last)

    @cached_property
    def _matrices(self) -> dict[Pair, Tensor]:
        return {}

    def _widened(self, weights: Tensor, size: Pair) -> Tensor:
        """From windows of that size to the inputs that they see. Small ones get a matrix."""

        def by_convolution(weights: Tensor) -> Tensor:
            return _framed(self._spread(weights, size), (0, 0), self._span(size)).flatten(2)

        cells = weights.shape[2]
        if self.groups > 1 or cells * self.source[0] * math.prod(self._span(size)) > _SMALL_MATRIX:
            return by_convolution(weights)
        if size not in self._matrices:
            self._matrices[size] = by_convolution(torch.eye(cells).to(weights)[None])[
                0
            ].T.contiguous()
        return times(weights, self._matrices[size])

    def _spread(self, weights: Tensor, size: Pair) -> Tensor:
        """The transposed convolution, shaped (rows, forms, height, width, channels).

        As a plain convolution and a shuffle it is up to four times as fast as torch's own.
        """
        kernel, images = self._by_phase, weights.reshape(-1, *size, self.target[0]).movedim(-1, 1)
        if kernel[0].numel() == 1:  # most pooling and slicing
            phases = images.movedim(1, -1)[..., None] * kernel.view(self.groups, -1)
        else:
            padding = [side - 1 for side in kernel.shape[2:]]
            phases = convolve(images, kernel, padding, self.groups).movedim(1, -1)
        height, width = phases.shape[1:3]
        phases = phases.reshape(len(images), height, width, self.groups, *self.stride, -1)
        shape = height * self.stride[0], width * self.stride[1], self.source[0]
        return phases.permute(0, 1, 4, 2, 5, 3, 6).reshape(*weights.shape[:2], *shape)


def _framed(images: Tensor, corner: Pair, size: Pair) -> Tensor:
    """That part of channels-last images, with zeros where they do not reach."""
    (top, left), (height, width) = corner, images.shape[2:4]
    if corner == (0, 0) and size == (height, width):
        return images
    return F.pad(images, (0, 0, -left, left + size[1] - width, -top, top + size[0] - height))
