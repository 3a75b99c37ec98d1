"""Labels in a CSV file: which column holds them, and whether they are indices or names."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from brinkline.core.errors import InputError
from brinkline.inputs.tables.sheets import plain_name, read_sheet

HEADINGS = ("label", "labels", "class", "y", "target", "category", "class id", "class name")
_NUMBER = re.compile(r"[-+]?\d{1,9}([.,]\d*)?(e[-+]?\d{1,2})?", re.IGNORECASE)


def whole_number(text: str) -> int | None:
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else 0.5
    return int(number) if number.is_integer() and abs(number) < 1e10 else None


def check_one_kind(cells: Sequence[str], path: Path, place: Callable[[int], str]) -> None:
    """A word among class indices is a gap or a slip, and would make names of them all."""
    words = [row for row, cell in enumerate(cells) if whole_number(cell) is None]
    if 0 < len(words) < len(cells) / 2:
        raise InputError(
            f"the labels in {path} are class indices, but that of {place(words[0])} is "
            f"{cells[words[0]]!r}"
        )


def labels_in_order(path: Path, count: int) -> list[int] | list[str]:
    """From a file with a line for each of `count` rows, under a heading or not."""
    sheet = read_sheet(path)
    extra = len(sheet.rows) - count
    # The heading may stand below titles. A word that comes again below is a label.
    headings = [
        (line + 1, column)
        for name in HEADINGS
        for line, row in enumerate(sheet.rows[: max(extra, 1)])
        for column, cell in enumerate(row)
        if plain_name(cell) == name and sum(other[column] == cell for other in sheet.rows) == 1
    ]
    if not headings and len(sheet.rows[0]) > 1:
        raise InputError(f"{path} must have one column of labels, or one that is headed 'label'")
    has_header = extra == 1 and whole_number(sheet.rows[0][0]) is None
    spare, column = headings[0] if headings else (int(has_header), 0)
    cells = [row[column] for row in sheet.rows[spare:]]
    check_one_kind(cells, path, lambda row: f"line {sheet.lines[spare + row]}")
    if "" in cells:
        raise InputError(f"line {sheet.lines[spare + cells.index('')]} of {path} gives no label")
    numbers = [number for cell in cells if (number := whole_number(cell)) is not None]
    return numbers if len(numbers) == len(cells) else cells
