"""A scikit-learn model's labels, which may be text or any numbers, to class indices."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.inputs.tables.columns import listed
from brinkline.inputs.tables.sheets import plain_name


def own_indices(network: Any, labels: Any, noun: str) -> Any:
    """For any other model, and for one-hot rows, `labels` as they are."""
    classes = getattr(network, "classes", None)
    if not isinstance(classes, np.ndarray) or labels is None:
        return labels
    values = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
    if values.ndim > 1 and values.shape[1] > 1:
        return labels

    def where(row: int) -> str:
        return f"the {noun} of row {row} is" if values.ndim else f"the {noun} is"

    found = places_of(values.ravel().tolist(), classes.tolist(), "classes", where)
    return found.reshape(values.shape)


def places_of(
    labels: list[Any], known: list[Any], noun: str, where: Callable[[int], str]
) -> np.ndarray:
    """Each label's place in `known`. `where` begins the error for a row that has none."""
    places = {one: find_label(one, known) for one in set(labels)}
    found = [places[one] for one in labels]
    if None in found:
        row = found.index(None)
        raise InputError(
            f"{where(row)} {labels[row]!r}, and the model's {noun} are "
            + listed([repr(one) for one in known])
        )
    return np.array(found, dtype=np.int64)


def find_label(label: Any, known: list[Any]) -> int | None:
    """By value, else by number (3.0 for "3"), else by name in any letter case."""
    if str(label) != "<NA>" and label in known:  # pandas' gap cannot be compared
        return known.index(label)
    number = _as_number(label)
    found = [place for place, one in enumerate(known) if _as_number(one) == number]
    if np.isnan(number):
        found = [place for place, one in enumerate(known) if plain_name(one) == plain_name(label)]
    return found[0] if len(found) == 1 else None


def _as_number(label: Any) -> float:
    try:
        return float(label.replace(",", ".") if isinstance(label, str) else label)
    except (TypeError, ValueError):
        return np.nan
