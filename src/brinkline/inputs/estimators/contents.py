"""Everything that a fitted estimator holds."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy  # its subpackages load on first use

from brinkline.inputs.estimators.survey import kind_of

_TIMINGS = ("mean_fit_time", "std_fit_time", "mean_score_time", "std_score_time", "refit_time_")


def contents(value: Any, owners: tuple[Any, ...] = ()) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """`value` and all that is in it, each with what it is in, the outermost first."""
    yield value, owners
    if not any(value is owner for owner in owners):
        for part in _parts(value):
            yield from contents(part, (*owners, value))


def _parts(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        fields = [value[name] for name in value.dtype.names or ()]
        return value.ravel() if value.dtype == object else fields
    if scipy.sparse.issparse(value):
        return value.tocsr().data, value.tocsr().indices
    if isinstance(value, list | tuple):
        return value
    if kind_of(value) == "Tree":
        value = value.__getstate__()
    elif not isinstance(value, dict):
        value = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return [value[key] for key in sorted(value, key=str) if key not in _TIMINGS]


def fingerprint(estimator: Any) -> str:
    """The same in any process. A hash of its pickle is not."""
    digest = hashlib.sha256()
    for value, _ in contents(estimator):
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OV":
            digest.update(value.tobytes())
        elif isinstance(value, str | int | float | np.generic):
            digest.update(str(value).encode())
        else:
            digest.update(getattr(value, "__name__", type(value).__name__).encode())
    return digest.hexdigest()
