"""Numbers as spreadsheets write them."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from brinkline.core.errors import InputError

_SPACING = str.maketrans({"\u2212": "-", **dict.fromkeys(" \u00a0\u202f'\u2019")})
_TRUTH = {"true": 1.0, "false": 0.0}
# Such a cell means two numbers, by whether its mark is decimal or sets off the thousands.
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def as_number(cell: str, mark: str) -> float:
    """NaN for anything else."""
    plain = cell.translate(_SPACING)
    if not _WRITTEN[mark].fullmatch(plain):
        return _TRUTH.get(cell.lower(), np.nan)
    return float(plain.replace("," if mark == "." else ".", "").replace(",", "."))


def is_number(cell: str) -> bool:
    return not (np.isnan(as_number(cell, ".")) and np.isnan(as_number(cell, ",")))


def decimal_mark(columns: Iterable[Sequence[str]], delimiter: str) -> str:
    """The first cell that can be read in one way only decides for the whole table."""
    unclear = None
    for cell in (cell for column in columns for cell in column if "." in cell or "," in cell):
        if _EITHER_WAY.fullmatch(cell):
            unclear = unclear or cell
        elif is_number(cell):
            return "," if np.isnan(as_number(cell, ".")) else "."
    usual = "," if delimiter == ";" else "."
    if unclear is not None and usual not in unclear:
        raise InputError(
            f"the cell {unclear!r} may hold decimals or thousands, and no other cell tells which. "
            "Save the table without thousands separators, or with another count of decimals"
        )
    return usual


def read_numbers(cells: Sequence[str], mark: str, where: Callable[[int], str]) -> np.ndarray:
    try:
        # By far the quickest way, but it would take 1.234 for a decimal under either mark.
        values = np.array(
            [cell.replace(".", "?") for cell in cells] if mark == "," else cells, float
        )
    except ValueError:
        values = np.array([as_number(cell, mark) for cell in cells])
    for row in np.flatnonzero(~np.isfinite(values))[:1]:
        cell = cells[row]
        if is_number(cell):
            raise InputError(
                f"{where(row)} holds {cell!r}, but other cells have {mark!r} for decimals"
            )
        raise InputError(
            f"{where(row)} {f'holds {cell!r}, which is no number' if cell else 'is empty'}. "
            "Correct the cell, or leave out its row or column"
        )
    return values
