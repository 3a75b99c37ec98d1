"""A CSV file, a DataFrame or an array with text in it, as a list of columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.tables.cells import is_number
from brinkline.inputs.tables.sheets import Sheet, plain_name, read_sheet

LABEL_NAMES = ("label", "labels", "target", "class", "y")


@dataclass(frozen=True)
class Frame:
    names: list[str] | None
    columns: list[Sequence[Any]]
    sheet: Sheet | None = None  # then every cell is text

    def name(self, column: int) -> str:
        return repr(self.names[column]) if self.names else str(column)

    def place(self, column: int, row: int) -> str:
        if self.sheet is None:
            return f"column {self.name(column)} in row {row}"
        line = self.sheet.lines[row + (self.names is not None)]
        return f"column {self.name(column)} in line {line} of {self.sheet.path}"


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def frame_of(table: Any) -> Frame:
    if not is_frame(table):
        return Frame(None, list(table.T))
    keys = list(table.columns)
    if len(set(keys)) < len(keys):
        raise InputError("two columns of the table have the same name; rename one")
    is_named = any(isinstance(key, str) for key in keys)
    return Frame([*map(str, keys)] if is_named else None, [table[key].to_numpy() for key in keys])


def read_frame(path: Path, expected: Sequence[Any], findings: list[Finding]) -> Frame:
    """`expected` are names that a header is likely to hold."""
    sheet = read_sheet(path)
    names, rows = None, sheet.rows
    if _has_header(rows, [*LABEL_NAMES, *expected]):
        names, *rows = rows
    if not rows:
        raise InputError(f"{path} has a header and no rows")
    if sheet.titles:
        findings.append(Finding("input", f"The table was read from line {sheet.lines[0]} on."))
    return Frame(names, list(zip(*rows, strict=True)), sheet)


def _has_header(rows: list[list[str]], expected: list[Any]) -> bool:
    first, likely = rows[0], {plain_name(name) for name in expected if name is not None}
    words = [column for column, cell in enumerate(first) if not is_number(cell)]
    if len(words) == len(first) or any(plain_name(first[column]) in likely for column in words):
        return True
    counted = [cell for cell in first if is_number(cell)]
    if len(counted) > 2 and counted == [*map(str, np.arange(len(counted)))]:
        return True  # as pandas names columns that have no names
    return any(first[column] and is_number(row[column]) for column in words for row in rows[1:3])
