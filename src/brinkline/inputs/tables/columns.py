"""A table's columns, and the options that name them."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from brinkline.core.errors import InputError
from brinkline.inputs.tables.sheets import plain_name

OTHERS = "*"  # stands for every column that is not named
_PAIR = re.compile("([^=]+)=([^,=]+)(?:,|$)")


@dataclass(frozen=True)
class Columns:
    names: list[str] | None = None
    # By column, the categories of those that hold no quantity. They are frozen.
    categories: Mapping[int, list[Any]] = field(default_factory=dict)
    span: np.ndarray | None = None  # the lowest and highest values of the whole table
    frozen: Any = None  # as the user gave them
    integer: Any = None
    has_no_bounds: bool = False  # none were given, and 0..1 cannot have been meant

    def name(self, index: int) -> str:
        return repr(self.names[index]) if self.names else str(index)

    def listed(self, indices: Iterable[int]) -> str:
        return listed([self.name(index) for index in indices])

    def index(self, key: Any, count: int) -> int:
        """The place of a column, given by its name or its place from 0."""
        found = None if isinstance(key, Integral) else find_name(key, self.names or [])
        if found is not None:
            return found
        if re.fullmatch(r"-?\d+", str(key).strip()):
            if not -count <= int(key) < count:
                raise InputError(f"there is no column {key}: they are numbered 0 to {count - 1}")
            return int(key) % count
        if not self.names:
            raise InputError(f"the columns have no names, so give {key!r} by its number, from 0")
        raise InputError(no_such_column(key, self.names))

    def chosen(self, given: Any, count: int) -> list[int]:
        """From names, places, one bool per column, or "a,b"."""
        if given is None:
            return []
        if isinstance(given, str):
            is_name = find_name(given, self.names or []) is not None
            given = [given] if is_name else [part for part in given.split(",") if part.strip()]
        given = given.tolist() if hasattr(given, "tolist") else given
        keys = list(given) if isinstance(given, Iterable) else [given]
        if keys and all(isinstance(key, bool | np.bool_) for key in keys):
            if len(keys) != count:
                raise InputError(f"{len(keys)} truth values were given for {count} columns")
            return [index for index, key in enumerate(keys) if key]
        if OTHERS in keys:
            return list(range(count))
        return sorted({self.index(key, count) for key in keys})

    def spread(self, given: Mapping[Any, Any], count: int, default: Any) -> list[Any]:
        """One value for each column, from those of some."""
        values = [given.get(OTHERS, default)] * count
        for key, value in given.items():
            if key != OTHERS:
                values[self.index(key, count)] = value
        return values

    def details(self) -> dict[str, Any]:
        """What a result records."""
        categories = {
            self.names[index] if self.names else str(index): [str(one) for one in values]
            for index, values in self.categories.items()
            if is_text(values)
        }
        details = {"feature_names": self.names, "categories": categories}
        return {name: value for name, value in details.items() if value}


def read_columns(table: Any, network: Any, options: Mapping[str, Any]) -> Columns:
    """`table` is the data's `Table`, if it is one."""
    names = getattr(network, "feature_names", None) if table is None else table.feature_names
    span = None if table is None else np.stack([table.x.min(0), table.x.max(0)])
    # A network may expect other units than the table's, but an estimator was fitted on them.
    is_unbounded = "bounds" not in options and hasattr(network, "estimator")
    return Columns(
        None if names is None else [str(name) for name in names],
        getattr(network, "categories", {}),
        span,
        options.get("frozen"),
        options.get("integer"),
        is_unbounded and span is not None and bool((span != span.clip(0, 1)).any()),
    )


def is_text(categories: list[Any]) -> bool:
    return any(isinstance(one, str) for one in categories)


def category_codes(categories: list[Any]) -> np.ndarray:
    """The numbers that stand for them in a row: their own, or for text its place in the list."""
    return np.array(range(len(categories)) if is_text(categories) else categories, dtype=float)


def by_column(value: Any) -> Mapping[Any, Any] | None:
    """`value` as a mapping, if it is one, a pandas Series with names, or "age=2,income=500"."""
    if isinstance(value, str) and "=" in value:
        # A name may hold commas, and a value holds none.
        pairs, rest = _PAIR.findall(value), _PAIR.sub("", value)
        if rest.strip():
            raise InputError(f"cannot read {value!r}: write name=value, with commas between")
        return {name.strip(): text.strip() for name, text in pairs}
    if hasattr(value, "to_dict") and all(isinstance(key, str) for key in value.index):
        return dict(value.to_dict())
    return value if isinstance(value, Mapping) else None


def find_name(name: Any, names: list[str]) -> int | None:
    """The exact name, or else the only one that differs in letter case and spacing alone."""
    for spelling in (str, plain_name):
        wanted = spelling(name)
        found = [index for index, known in enumerate(names) if spelling(known) == wanted]
        if len(found) > 1:
            raise InputError(f"{len(found)} columns are named {name!r}; rename all but one")
        if found:
            return found[0]
    return None


def no_such_column(name: Any, names: list[str]) -> str:
    close = difflib.get_close_matches(str(name), names, 1)
    known = f"The columns are {listed([repr(one) for one in names])}"
    return f"there is no column {name!r}. {f'Did you mean {close[0]!r}?' if close else known}"


def listed(words: list[str], most: int = 8) -> str:
    more = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more
