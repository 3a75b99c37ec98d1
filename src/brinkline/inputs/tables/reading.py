"""A table to rows of numbers in the model's order of columns, and their class indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.estimators.labels import find_label, own_indices, places_of
from brinkline.inputs.tables.cells import decimal_mark, is_number, read_numbers
from brinkline.inputs.tables.columns import Columns, find_name, is_text, listed, no_such_column
from brinkline.inputs.tables.frames import LABEL_NAMES, Frame, frame_of, is_frame, read_frame
from brinkline.inputs.tables.sheets import SUFFIXES, plain_name


@dataclass(frozen=True)
class Table:
    x: np.ndarray
    y: Any
    feature_names: list[str] | None
    class_names: list[str] | None


def read_table(
    data: Any, network: Any, options: Mapping[str, Any], findings: list[Finding]
) -> Table | None:
    """None for data that is no table: plain arrays, images."""
    wanted, label, y = getattr(network, "feature_names", None), options.get("label"), None
    if isinstance(data, str | PathLike) and Path(data).suffix.lower() in SUFFIXES:
        frame = read_frame(Path(data).expanduser(), [label, *(wanted or ())], findings)
    elif is_frame(data):
        frame = frame_of(data)
    elif isinstance(data, tuple | list) and len(data) == 2 and _has_columns(data[0]):
        frame, y = frame_of(data[0]), data[1]
    else:
        return None
    if not frame.columns or len(frame.columns[0]) == 0:
        raise InputError("the table has no rows to attack")
    reader = _Reader(frame, network, findings)
    features = reader.matched(wanted) if wanted and frame.names else None
    spare = [one for one in range(len(frame.columns)) if one not in (features or ())]
    if y is None:
        spare.remove(column := reader.label_column(label, spare))
    if features is None:
        # A column without a heading is the index that pandas and R write.
        features = [one for one in spare if not frame.names or frame.names[one]]
    if left_out := [frame.name(one) for one in spare if one not in features]:
        findings.append(Finding("input", f"Columns left out as no features: {listed(left_out)}."))
    x = reader.numbers(features)
    y, classes = (
        reader.labels(y, None) if y is not None else reader.labels(frame.columns[column], column)
    )
    names = wanted or (frame.names and [frame.names[one] for one in features])
    return Table(x, y, names, classes)


def _has_columns(x: Any) -> bool:
    return is_frame(x) or (isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind in "OU")


class _Reader:
    def __init__(self, frame: Frame, network: Any, findings: list[Finding]) -> None:
        self.frame, self.network, self.findings = frame, network, findings
        self.is_estimator = isinstance(getattr(network, "classes", None), np.ndarray)
        self.class_names: list[str] | None = getattr(network, "class_names", None)

    def matched(self, wanted: list[str]) -> list[int]:
        names = self.frame.names or []
        places = [find_name(name, names) for name in wanted]
        if missing := [name for name, place in zip(wanted, places, strict=True) if place is None]:
            raise InputError(
                f"the table lacks {len(missing)} of the model's {len(wanted)} features: "
                + no_such_column(
                    missing[0], [name for name in names if name not in wanted] or names
                )
            )
        return [place for place in places if place is not None]

    def label_column(self, given: Any, spare: list[int]) -> int:
        frame = self.frame
        if given is not None:
            column = Columns(frame.names).index(given, len(frame.columns))
            if column not in spare:
                raise InputError(f"the label column {given!r} is one of the model's features")
            return column
        names = frame.names or [""] * len(frame.columns)
        spare = [one for one in spare if names[one] or not frame.names]
        found = [one for one in spare if plain_name(names[one]) in LABEL_NAMES]
        if not found:
            is_open = len(spare) > 1 and len(spare) >= len(frame.columns) - 1
            found = [spare[0], spare[-1]] if is_open else spare
        if len(found) > 1:
            found = [one for one in found if self._holds_classes(frame.columns[one])]
        if len(found) != 1:
            raise InputError(
                "it is not clear which column holds the labels; name it with label= (--label)"
                if spare
                else "the table has the model's features, and no column of labels"
            )
        self.findings.append(Finding("input", f"The labels are column {frame.name(found[0])}."))
        return found[0]

    def _holds_classes(self, cells: Sequence[Any]) -> bool:
        values = set(np.asarray(cells).tolist())
        if self.is_estimator:
            return all(find_label(one, self.network.classes.tolist()) is not None for one in values)
        is_index = (str(one).removesuffix(".0").isdecimal() for one in values)
        return all(is_index) or not any(is_number(str(one)) for one in values)

    def numbers(self, features: list[int]) -> np.ndarray:
        frame, categories = self.frame, getattr(self.network, "categories", {})
        if not features:
            raise InputError("the table has no column beside the labels")
        texts = {place: known for place, known in categories.items() if is_text(known)}
        unused = getattr(self.network, "unused_features", ())
        mark = "."
        if frame.sheet is not None:
            counted = (one for place, one in enumerate(features) if place not in {*texts, *unused})
            mark = decimal_mark((frame.columns[one] for one in counted), frame.sheet.delimiter)
        x = np.zeros((len(frame.columns[0]), len(features)))
        for place, column in enumerate(features):
            try:
                is_coded = place in texts
                x[:, place] = (
                    self._codes(column, texts[place]) if is_coded else self._values(column, mark)
                )
            except InputError:
                if place not in unused:  # the model drops such a column, which may hold anything
                    raise
        return x

    def _values(self, column: int, mark: str) -> np.ndarray:
        cells, where = self.frame.columns[column], partial(self.frame.place, column)
        if isinstance(cells, np.ndarray):
            if cells.dtype.kind in "fiub" and np.isfinite(cells).all():
                return cells.astype(float)
            cells = [str(cell) for cell in cells.tolist()]
        return read_numbers(cells, mark, where)

    def _codes(self, column: int, known: list[Any], noun: str = "categories") -> np.ndarray:
        cells = np.asarray(self.frame.columns[column]).tolist()
        return places_of(cells, known, noun, lambda row: f"{self.frame.place(column, row)} holds")

    def labels(self, cells: Any, column: int | None) -> tuple[Any, list[str] | None]:
        """`column` is None for labels that were given beside the table."""
        names = self.class_names
        if column is None:
            cells = own_indices(self.network, cells, "label")
            if np.asarray(cells).dtype.kind not in "OU":
                return cells, names
            alone = Frame(["label"], [np.ravel(cells).tolist()])
            return _Reader(alone, self.network, self.findings).labels(alone.columns[0], 0)
        if self.is_estimator:
            return self._codes(column, self.network.classes.tolist(), "classes"), names
        texts = [str(cell) for cell in np.asarray(cells).tolist()]
        if any(map(is_number, set(texts))):
            return self._values(column, decimal_mark([texts], ",")), names
        if names is None:
            names = sorted(
                {plain_name(text): text for text in texts[::-1] if text}.values(), key=plain_name
            )
            message = (
                f"The model names no classes, so they were numbered in order: {listed(names)}."
            )
            self.findings.append(Finding("input", message))
        return self._codes(column, list(names), "classes"), names
