"""Rows that are images, and their changes, as pictures inside a page."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from brinkline.evaluation.results import Stored

Values = NDArray[np.floating[Any]]

_LOSSLESS_SIDE, _LARGEST_SIDE = 96, 288
_LEAST_FLAT_SIDE = 16  # shorter rows are far more often tables
_LOWER, _HIGHER = np.array([33, 102, 172]) / 255, np.array([196, 58, 28]) / 255


@dataclass(frozen=True)
class Picture:
    address: str
    width: int
    height: int

    @property
    def is_small(self) -> bool:
        return max(self.width, self.height) <= _LOSSLESS_SIDE


def as_image(result: Stored, row: Values) -> Values | None:
    """`row` as (height, width, channels), if it looks like an image."""
    if result.details.get("feature_names"):
        return None
    if row.ndim == 1:
        side = math.isqrt(row.size)
        is_square = side * side == row.size and side >= _LEAST_FLAT_SIDE
        return row.reshape(side, side, 1) if is_square else None
    if row.ndim == 2:
        row = row[None]
    if row.ndim != 3:
        return None
    image = row if row.shape[2] <= 4 < row.shape[0] else np.moveaxis(row, 0, 2)
    return image if min(image.shape[:2]) > 1 else None


def value_range(result: Stored, images: list[Values]) -> tuple[float, float]:
    """What is drawn as black and as white: the bounds, or with none the images' own."""
    lower, upper = (np.asarray(one, dtype=float) for one in result.details["threat"]["bounds"])
    low, high = float(lower.min()), float(upper.max())
    if not math.isfinite(high - low):
        low, high = min(float(i.min()) for i in images), max(float(i.max()) for i in images)
    return low, high if high > low else low + 1


def picture(image: Values, low: float, high: float) -> Picture:
    colours = image if image.shape[2] == 3 else image.mean(2)
    return _encoded((colours - low) / (high - low), Image.Resampling.LANCZOS)


def change_picture(change: Values) -> Picture:
    """At full contrast: around grey for colour, and else blue for lower and red for higher."""
    scaled = change / (np.abs(change).max() or 1)
    if change.shape[2] == 3:
        colours = (scaled + 1) / 2
    else:
        largest = np.take_along_axis(scaled, np.abs(scaled).argmax(2)[..., None], 2)
        colours = 1 - np.abs(largest) * (1 - np.where(largest < 0, _LOWER, _HIGHER))
    # Averaging would cancel the change out, and could hide a single pixel.
    is_sparse = np.count_nonzero(change) < change.size / 100
    return _encoded(colours, Image.Resampling.BOX if is_sparse else Image.Resampling.NEAREST)


def _encoded(colours: Values, resampling: Image.Resampling) -> Picture:
    image = Image.fromarray(np.round(255 * colours.clip(0, 1)).astype(np.uint8))
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), resampling, reducing_gap=None)
    kind, file = "png" if max(image.size) <= _LOSSLESS_SIDE else "jpeg", io.BytesIO()
    image.save(file, kind, quality=85)
    return Picture(
        f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}", *image.size
    )
