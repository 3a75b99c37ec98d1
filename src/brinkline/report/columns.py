"""Changes to the rows of a table, by column and in the user's units."""

from dataclasses import dataclass

import numpy as np

from brinkline.evaluation.results import Stored
from brinkline.report.pictures import Values
from brinkline.report.words import amount


@dataclass(frozen=True)
class Cell:
    column: str
    before: str
    after: str
    change: str


@dataclass(frozen=True)
class Column:
    name: str
    share: float  # of the examples, that change it
    typical: str  # the median size of those changes
    largest: str


def column_name(result: Stored, index: int) -> str:
    names = result.details.get("feature_names")
    return str(names[index]) if names else f"Feature {index}"


def changed_cells(result: Stored, before: Values, after: Values, most: int) -> list[Cell]:
    """The largest changes first, each beside the range of its column."""
    before, after = before.ravel(), after.ravel()
    weight = np.abs(after - before) / _ranges(result, before.size)
    places = np.argsort(-weight, kind="stable")[:most]
    return [
        Cell(
            column_name(result, place),
            *_told_apart(float(before[place]), float(after[place])),
            f"{'+' if after[place] > before[place] else '-'}"
            f"{amount(abs(float(after[place]) - float(before[place])))}",
        )
        for place in places[weight[places] > 0].tolist()
    ]


def changed_columns(result: Stored) -> list[Column]:
    """Over the examples whose originals were kept. The most often changed come first."""
    rows, clean = result.shown_rows, result.shown_clean
    if not result.details.get("feature_names") or rows is None or clean is None:
        return []
    sizes = (result.adversarial[rows] - clean).abs().flatten(1).numpy()
    sizes = sizes[sizes.any(1)]
    found = []
    for index in np.flatnonzero(sizes.any(0)).tolist():
        moved = sizes[:, index][sizes[:, index] > 0]
        typical, largest = amount(float(np.median(moved))), amount(float(moved.max()))
        found.append(Column(column_name(result, index), len(moved) / len(sizes), typical, largest))
    return sorted(found, key=lambda column: -column.share)


def _ranges(result: Stored, count: int) -> Values:
    lower, upper = (np.asarray(one, dtype=float) for one in result.details["threat"]["bounds"])
    ranges: Values = (upper - lower).ravel()
    if ranges.size != count:
        return np.ones(count)
    return np.where(np.isfinite(ranges) & (ranges > 0), ranges, 1.0)


def _told_apart(before: float, after: float) -> tuple[str, str]:
    digits = next((n for n in range(6, 17) if f"{before:.{n}g}" != f"{after:.{n}g}"), 17)
    digits = max(digits, len(f"{max(abs(before), abs(after)):.0f}"))
    return f"{before:,.{digits}g}", f"{after:,.{digits}g}"
