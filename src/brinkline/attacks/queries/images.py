"""Which rows are images, and where their height and width are."""

import math

import torch
from torch import Tensor

_LEAST_SIDE, _MOST_CHANNELS = 8, 4
_CHANNELS_LAST = (-3, -2)


def image_axes(shape: torch.Size) -> tuple[int, int] | None:
    """Where the height and the width are, counted from the end, if such a row is an image."""
    axes = _CHANNELS_LAST if len(shape) == 3 and shape[-1] <= _MOST_CHANNELS else (-2, -1)
    return axes if len(shape) > 1 and min(shape[a] for a in axes) >= _LEAST_SIDE else None


def as_images(rows: Tensor) -> Tensor:
    """A view with channels, height and width, whatever the rows' shape."""
    if image_axes(rows.shape[1:]) == _CHANNELS_LAST:
        return rows.movedim(-1, 1)
    height = rows.shape[-2] if rows.ndim > 2 else 1
    return rows.view(rows.shape[0], math.prod(rows.shape[1:-2]), height, rows.shape[-1])


def as_rows(images: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_images(like)`."""
    if image_axes(like.shape[1:]) == _CHANNELS_LAST:
        images = images.movedim(1, -1)
    return images.contiguous().view(like.shape)
