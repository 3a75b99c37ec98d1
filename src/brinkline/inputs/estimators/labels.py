"""A scikit-learn model's labels, which may be text or any numbers, to class indices."""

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
    given, known = values.ravel().tolist(), classes.tolist()
    places = {one: find_label(one, known) for one in set(given)}
    for row, one in enumerate(given):
        if places.get(one) is None:
            where = f" of row {row}" if values.ndim else ""
            raise InputError(
                f"the {noun}{where} is {one!r}, and the model's classes are "
                + listed([repr(each) for each in known])
            )
    return np.array([places[one] for one in given], dtype=np.int64).reshape(values.shape)


def find_label(label: Any, known: list[Any]) -> int | None:
    """By value, else by number (3.0 for "3"), else by name in any letter case."""
    if label in known:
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
