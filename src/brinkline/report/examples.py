"""Original, change and example, side by side."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from brinkline.core.rows import spread
from brinkline.evaluation.results import Stored
from brinkline.report import pictures, words
from brinkline.report.columns import Cell, changed_cells

_CELLS = 8


@dataclass
class Example:
    name: str
    label: str
    before: str  # the model's answers; empty where the result does not hold them
    after: str
    size: str
    original: pictures.Picture | None = None
    change: pictures.Picture | None = None
    example: pictures.Picture | None = None
    largest: str = ""  # change to one value, which its picture shows at full contrast
    cells: list[Cell] = field(default_factory=list)
    changed: int = 0


def examples(result: Stored, most: int) -> list[Example]:
    """A result stored with no originals shows its examples alone."""
    is_example = result.distance.isfinite() & (result.distance > 0)
    rows, clean = result.shown_rows, result.shown_clean
    if rows is None or clean is None:
        alone = [_example(result, row, None) for row in is_example.nonzero()[:most, 0].tolist()]
        return [one for one in alone if one.example is not None]
    places = spread(is_example[rows].nonzero()[:, 0], most).tolist()
    return [_example(result, int(rows[place]), clean[place]) for place in places]


def _example(result: Stored, row: int, clean: Tensor | None) -> Example:
    label = words.class_name(result, int(result.labels[row]))
    before, after = words.answers(result, row) or ("", "")
    size = f"{words.norm_name(result)} {words.size_in_words(float(result.distance[row]))}"
    if isinstance(result.details["threat"]["eps"], list):
        size = ""  # it would mix the features' units
    shown = Example(words.row_name(result, row), label, before, after, size)
    moved = result.adversarial[row].numpy()
    image = pictures.as_image(result, moved)
    original = None if clean is None else pictures.as_image(result, clean.numpy())
    if image is not None:
        low, high = pictures.value_range(result, [image])
        shown.example = pictures.picture(image, low, high)
        if original is not None:
            change = image - original
            shown.original = pictures.picture(original, low, high)
            shown.change = pictures.change_picture(change)
            shown.largest = words.size_in_words(float(np.abs(change).max()))
            if any(finding.kind == "framing" for finding in result.findings):
                shown.largest += " after resizing"  # which may exceed the radius at its own size
    elif clean is not None:
        shown.cells = changed_cells(result, clean.numpy(), moved, _CELLS)
        shown.changed = int((moved != clean.numpy()).sum())
    return shown
