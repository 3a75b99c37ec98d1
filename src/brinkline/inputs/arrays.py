"""NumPy's files. Only the rows that are asked for are read."""

import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.label_cells import labels_in_order
from brinkline.inputs.tables.sheets import SUFFIXES

MOST_VALUES = 1 << 31
_ROWS_WORD = re.compile("(?<![a-z])(x|images|data|features|inputs)(?![a-z])", re.IGNORECASE)
_LABELS_WORDS = ("y", "labels", "targets")


def check_size(name: Any, shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise InputError(
            f"{name} holds an array of shape {tuple(shape)}, past the limit of {MOST_VALUES:,} "
            "values in memory; take fewer rows with limit= (--limit)"
        )


def read_npz(path: Path, limit: int | None) -> tuple[Any, Any]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file; write one with numpy.savez(path, x=x, y=y)")
    with _reading(path), zipfile.ZipFile(path) as archive:
        held = archive.namelist()
        xs, ys = ([name for name in held if name.lower() == f"{one}.npy"] for one in "xy")
        if not len(xs) == len(ys) == 1:
            names = [name.removesuffix(".npy") for name in held]
            raise InputError(
                f"{path} must hold one array named x and one named y; it holds {names}"
            )
        with archive.open(xs[0]) as x, archive.open(ys[0]) as y:
            return _pair(_first_rows(x, path, limit), _first_rows(y, path, limit))


def read_npy(
    path: Path, labels: Any, limit: int | None, findings: list[Finding]
) -> tuple[Any, Any]:
    """The labels are those given, or a neighbour's such as y_test.npy for x_test.npy, or None."""
    x = _read_file(path, limit)
    if labels is None:
        labels = _labels_beside(path)
        if labels is None:
            return x[0], None
        findings.append(Finding("input", f"The labels were read from {labels.name}."))
    if not isinstance(labels, str | PathLike):
        return _pair(x, (labels[:limit], len(labels)))
    labels = Path(labels).expanduser()
    if labels.suffix.lower() not in SUFFIXES:
        return _pair(x, _read_file(labels, limit))
    cells = labels_in_order(labels, x[1])
    return _pair(x, (cells[:limit], len(cells)))


def _labels_beside(path: Path) -> Path | None:
    names = [_ROWS_WORD.sub(word, path.name).lower() for word in _LABELS_WORDS]
    beside = {other.name.lower(): other for other in path.parent.iterdir() if other != path}
    return next((beside[name] for name in (*names, "labels.npy") if name in beside), None)


def _pair(x: tuple[Any, int], y: tuple[Any, int]) -> tuple[Any, Any]:
    if x[1] != y[1]:
        raise InputError(f"x has {x[1]} rows but y has {y[1]}: the lengths differ")
    return x[0], y[0]


def _read_file(path: Path, limit: int | None) -> tuple[Any, int]:
    if not path.exists():
        raise InputError(f"the data file {path} does not exist")
    with _reading(path), path.open("rb") as file:
        return _first_rows(file, path, limit)


def _first_rows(file: IO[bytes], path: Path, limit: int | None) -> tuple[Any, int]:
    """Up to `limit` rows, and how many there are in all."""
    is_first_version = npy.read_magic(file) == (1, 0)
    header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, by_columns, dtype = header(file)
    if dtype.hasobject:
        raise InputError(f"{path} holds Python objects, which are not loaded; save plain arrays")
    rows, *rest = shape or (1,)
    kept = rows if by_columns else min(rows, limit or rows)
    check_size(path, (kept, *rest))
    if dtype.itemsize > 1024:
        raise InputError(f"{path} holds items of {dtype.itemsize} bytes, not numbers or names")
    array = np.empty((kept, *rest)[:: -1 if by_columns else 1], dtype)
    if file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
        raise EOFError("it is cut short")
    return (array.T if by_columns else array)[:limit], rows


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged header is parsed as Python, and may fail in any way
        raise InputError(f"{path} cannot be read: {error}") from error
