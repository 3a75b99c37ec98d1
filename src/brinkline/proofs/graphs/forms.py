"""Linear forms over a node's values, as a backward walk carries them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]
Image = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Window:
    """The patch of an image that each form depends on, with its cells in channels-last order.

    Its corner is place * stride - offset. With no `place`, it is the whole image for every form.
    """

    image: Image
    size: Pair
    place: tuple[Tensor, Tensor, Tensor] | None = None  # y, x and row, each shaped (rows, forms)
    stride: Pair = (1, 1)
    offset: Pair = (0, 0)

    def cut(self, values: Tensor) -> Tensor:
        """From (rows or 1, values) to (rows, forms, cells), with zeros outside the image."""
        images: Tensor = values.unflatten(1, self.image).movedim(1, -1)
        if self.place is None:
            return images.flatten(1)[:, None]
        margins, in_image, in_all = self._lines
        padded, starts = F.pad(images, (0, 0, *margins)), in_image if len(values) == 1 else in_all
        lines = padded.flatten().unfold(0, self.size[1] * self.image[0], 1)
        return lines.index_select(0, starts.flatten()).view(*starts.shape[:2], -1)

    def pasted(self, weights: Tensor) -> Tensor:
        """The other way round: from (rows, forms, cells) to (rows, forms, values)."""
        if self.place is None:
            return torch.unflatten(weights, 2, (*self.size, -1)).movedim(-1, 2).flatten(2)
        size = math.prod(self.image)
        places = self.cut(torch.arange(1, size + 1, device=weights.device)[None])
        whole = weights.new_zeros(*weights.shape[:2], size + 1)
        return whole.scatter_(2, places, weights)[:, :, 1:]

    @cached_property
    def _lines(self) -> tuple[list[int], Tensor, Tensor]:
        """Padding that holds every window, and each line's start in one padded image and in all."""
        assert self.place
        (channels, height, width), device = self.image, self.place[0].device
        y, x = (self.place[i] * self.stride[i] - self.offset[i] for i in (0, 1))
        left, top = (max(-int(corner.min()), 0) for corner in (x, y))
        bottom = max(int(y.max()) + self.size[0] - height, 0)
        right = max(int(x.max()) + self.size[1] - width, 0)
        line = (left + width + right) * channels
        corner = (y + top) * line + (x + left) * channels
        starts = corner[:, :, None] + torch.arange(self.size[0], device=device) * line
        earlier_rows = self.place[2][:, :, None] * ((top + height + bottom) * line)
        return [left, right, top, bottom], starts, starts + earlier_rows


@dataclass(frozen=True)
class Forms:
    weights: Tensor  # (rows, forms, values); with a window, only its cells
    window: Window | None = None
    spills: bool = False  # cells outside the image may hold weights, which count for nothing
    # If each form is one weight times a sign: its place, and the sign. Both are (rows, forms).
    single: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of_values(cls, shape: tuple[int, ...], index: Tensor, sign: Tensor) -> "Forms":
        """One form for each entry of `index`, shaped (rows, forms): that value times `sign`.

        An index may run on into later rows, if the walk stays in windows.
        """
        size, window = math.prod(shape), None
        if (image := as_image(shape)) and size > image[0]:
            row = index // size + torch.arange(len(index), device=index.device)[:, None]
            size, height, width = image
            window = Window(image, (1, 1), (index // width % height, index % width, row))
            index = index // (height * width) % size
        weights = sign.new_zeros(*index.shape, size).scatter_(2, index[..., None], sign[..., None])
        return cls(weights, window, single=(index, sign))

    def dense(self) -> Tensor:
        return self.weights if self.window is None else self.window.pasted(self.weights)

    def over_whole(self, image: Image) -> "Forms":
        if self.window and self.window.place is None and self.window.image == image:
            return self
        cells = self.dense().unflatten(2, image).movedim(2, -1).flatten(2)
        return Forms(cells, Window(image, image[1:]))

    def align(self, values: Tensor) -> Tensor:
        """Values shaped (rows, values), laid out to multiply the weights."""
        return values[:, None] if self.window is None else self.window.cut(values)

    def holding(self, weights: Tensor) -> "Forms":
        """For weights that were multiplied by aligned values, which clears what spilled."""
        return Forms(weights, self.window)

    def __add__(self, other: "Forms") -> "Forms":
        one, two, spills = self.window, other.window, self.spills or other.spills
        if not (one and two and one.image == two.image):
            return Forms(self.dense() + other.dense())
        if one.place is None or two.place is None or one.stride != two.stride:
            first, second = self.over_whole(one.image), other.over_whole(one.image)
            return first.holding(first.weights + second.weights)
        top, left = (max(one.offset[i], two.offset[i]) for i in (0, 1))
        bottom, right = (max(w.size[i] - w.offset[i] for w in (one, two)) for i in (0, 1))
        union = replace(one, offset=(top, left), size=(top + bottom, left + right))
        total = self.weights.new_zeros(*self.weights.shape[:2], *union.size, one.image[0])
        for weights, window in ((self.weights, one), (other.weights, two)):
            (height, width), y, x = window.size, top - window.offset[0], left - window.offset[1]
            part = total[:, :, y : y + height, x : x + width]
            part.add_(weights.reshape(part.shape))
        return Forms(total.flatten(2), union, spills)


def dot(weights: Tensor, aligned: Tensor) -> Tensor:
    """Each form's value, shaped (rows, forms), on what `Forms.align` returned."""
    if aligned.shape[1] == 1:
        return (aligned @ weights.mT).squeeze(1)
    return (weights * aligned).sum(2)


def as_image(shape: tuple[int, ...]) -> Image | None:
    """Channels, height and width, for one picture or one signal with its batch dimension."""
    if len(shape) not in (3, 4) or shape[0] != 1:
        return None
    return shape[1], math.prod(shape[2:-1]), shape[-1]


def marked_first(marked: Tensor, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The marked places of each row, filled up with others to one length, and which are marked."""
    count = count or max(int(marked.sum(1).max()), 1)
    index = marked.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
    return index, marked.gather(1, index)
