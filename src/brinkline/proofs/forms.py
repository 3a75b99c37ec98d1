"""Linear forms over a node's values, as a backward walk carries them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

Pair = tuple[int, int]
Image = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Window:
    """The patch of an image that each form depends on. Its corner is place * stride - offset."""

    image: Image
    place: tuple[Tensor, Tensor]  # each shaped (rows, forms)
    stride: Pair = (1, 1)
    offset: Pair = (0, 0)
    size: Pair = (1, 1)

    @cached_property
    def _lines(self) -> tuple[Tensor, ...]:
        return tuple(
            place[:, None] * stride + torch.arange(size, device=place.device)[:, None] - offset
            for place, stride, offset, size in zip(
                self.place, self.stride, self.offset, self.size, strict=True
            )
        )

    def inside(self) -> Tensor:
        """Shaped (rows, 1, height, width, forms): which cells are not padding."""
        y, x = ((at >= 0) & (at < end) for at, end in zip(self._lines, self.image[1:], strict=True))
        return (y[:, :, None] & x[:, None])[:, None]

    @cached_property
    def index(self) -> Tensor:
        """Shaped (rows, cells, forms): each cell's place in the flat image."""
        channels, height, width = self.image
        y, x = self._lines[0].clamp(0, height - 1), self._lines[1].clamp(0, width - 1)
        planes = torch.arange(channels, device=y.device).view(-1, 1, 1, 1) * (height * width)
        return (planes + (y[:, :, None] * width + x[:, None])[:, None]).flatten(1, 3)


@dataclass(frozen=True)
class Forms:
    weights: Tensor  # (rows, values, forms); with a window, only its cells
    window: Window | None = None
    # If each form is one weight times a sign: its place, and the sign. Both are (rows, forms).
    single: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of_values(cls, shape: tuple[int, ...], index: Tensor, sign: Tensor) -> "Forms":
        """One form for each entry of `index`, shaped (rows, forms): that value times `sign`."""
        size, window = math.prod(shape), None
        if (image := as_image(shape)) and size > image[0]:
            size, height, width = image
            window = Window(image, (index // width % height, index % width))
            index = index // (height * width)
        weights = sign.new_zeros(len(index), size, index.shape[1])
        return cls(weights.scatter_(1, index[:, None], sign[:, None]), window, (index, sign))

    def dense(self) -> Tensor:
        if self.window is None:
            return self.weights
        rows, _, forms = self.weights.shape
        whole = self.weights.new_zeros(rows, math.prod(self.window.image), forms)
        return whole.scatter_add_(1, self.window.index, self.weights)

    def align(self, values: Tensor) -> Tensor:
        """Values shaped (rows, values), laid out to multiply the weights."""
        if self.window is None:
            return values[:, :, None]
        index = self.window.index
        return values.expand(len(index), -1).gather(1, index.flatten(1)).view_as(index)

    def holding(self, weights: Tensor) -> "Forms":
        return Forms(weights, self.window)

    def __add__(self, other: "Forms") -> "Forms":
        one, two = self.window, other.window
        if not (one and two and one.image == two.image and one.stride == two.stride):
            return Forms(self.dense() + other.dense())
        if (one.offset, one.size) == (two.offset, two.size):
            return self.holding(self.weights + other.weights)
        top, left = (max(one.offset[i], two.offset[i]) for i in (0, 1))
        bottom, right = (max(w.size[i] - w.offset[i] for w in (one, two)) for i in (0, 1))
        union = replace(one, offset=(top, left), size=(top + bottom, left + right))
        rows, _, forms = self.weights.shape
        total = self.weights.new_zeros(rows, one.image[0], *union.size, forms)
        for weights, window in ((self.weights, one), (other.weights, two)):
            (height, width), y, x = window.size, top - window.offset[0], left - window.offset[1]
            part = total[:, :, y : y + height, x : x + width]
            part.add_(weights.view(part.shape))
        return Forms(total.flatten(1, 3), union)


def dot(weights: Tensor, aligned: Tensor) -> Tensor:
    """Each form's value, shaped (rows, forms), on what `Forms.align` returned."""
    if aligned.shape[2] == 1:
        return (aligned.mT @ weights).squeeze(1)
    return (weights * aligned).sum(1)


def as_image(shape: tuple[int, ...]) -> Image | None:
    """Channels, height and width, for one picture or one signal with its batch dimension."""
    if len(shape) not in (3, 4) or shape[0] != 1:
        return None
    return shape[1], math.prod(shape[2:-1]), shape[-1]


def sum_error(terms: int) -> float:
    """The most that a float32 sum of so many rounded products errs, as a share of their sizes."""
    first_order = (terms + 4) * 2.0**-24
    return first_order / (1 - first_order) if first_order < 1 else math.inf


def marked_first(marked: Tensor) -> tuple[Tensor, Tensor]:
    """The marked places of each row, filled up with others to one length, and which are marked."""
    count = max(int(marked.sum(1).max()), 1)
    index = marked.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
    return index, marked.gather(1, index)
