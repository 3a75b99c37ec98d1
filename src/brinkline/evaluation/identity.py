"""Whether two records are of the same run."""

from typing import Any

import numpy as np

_CHOICES = ("threat", "mean", "std", "seed", "settings")
_FINGERPRINTS = {
    "data": "the data",
    "targets": "the targets",
    "model": "the model's weights",
    "structure": "the model's layers",
    "surrogate": "the surrogate",
}
_TOLERANCE = 1e-3  # outputs move a little with the processor and the number of threads


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """What differs between two results' details, in words; None if nothing does."""
    old, new = (_choices(details) for details in (earlier, now))
    causes = [
        _contrast(name, old.get(name), new.get(name))
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    old, new = earlier["fingerprints"], now["fingerprints"]
    differing = [words for name, words in _FINGERPRINTS.items() if old.get(name) != new.get(name)]
    if not differing and not _same_outputs(old.get("outputs"), new.get("outputs")):
        differing = ["the model's outputs"]
    return ", ".join(causes + differing) or None


def _choices(details: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name in _CHOICES:
        value = details.get(name)
        flat |= value if isinstance(value, dict) else {name: value}
    return flat


def _contrast(name: str, old: Any, new: Any) -> str:
    old, new = (f"{value:g}" if isinstance(value, float) else value for value in (old, new))
    values = f" ({old} then, {new} now)"
    return ("the radius eps" if name == "eps" else name) + (values if len(values) < 80 else "")


def _same_outputs(old: list[float] | None, new: list[float] | None) -> bool:
    if old is None or new is None or len(old) != len(new):
        return old == new
    return bool(np.allclose(old, new, rtol=0, atol=_TOLERANCE * np.abs(old).max()))
