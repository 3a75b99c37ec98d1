"""Whether two records are of the same run."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brinkline.core.model import Model
from brinkline.core.rows import per_row
from brinkline.core.threat import Threat
from brinkline.inputs.borrowing import own_process_state

_CHOICES = ("threat", "mean", "std", "seed", "settings")
_FINGERPRINTS = {
    "data": "the data",
    "targets": "the targets",
    "model": "the model's weights",
    "structure": "the model's layers",
    "surrogate": "the surrogate",
}
_TOLERANCE = 1e-3  # outputs move a little with the processor and the number of threads
_NOTED_SCORES = 16
_LINES, _HALVINGS = 5, 6


def noted_outputs(
    model: Model, points: Tensor, outputs: Tensor, threat: Threat, labels: bool, is_random: bool
) -> list[float] | None:
    """A few, which tell this model from others. `outputs` are those on `points`."""
    if is_random:
        return None if labels else _seeded_outputs(model, points[:1])
    if labels and model.meter.affords(3 * _LINES * _HALVINGS):
        return _labels_near_boundary(model, points, _labels(outputs), threat)
    return _plain(outputs[0][:_NOTED_SCORES])


def _labels_near_boundary(
    model: Model, points: Tensor, labels: Tensor, threat: Threat
) -> list[float]:
    """Any two good models give the data the same labels, but part them in different places."""
    pairs = torch.combinations(torch.arange(len(points), device=points.device))
    agree = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    first, second = pairs[agree.byte().argsort(stable=True)[:_LINES]].T
    near, far, seen = points[first], points[second], [labels]
    for _ in range(_HALVINGS):
        middle = near.lerp(far, 0.5)
        seen.append(_labels(model.scores(replace(threat, eps=None).admit(points[first], middle))))
        is_same = per_row(seen[-1] == labels[first], middle)
        near, far = middle.where(is_same, near), far.where(is_same, middle)
    return _plain(torch.cat(seen))


def _labels(outputs: Tensor) -> Tensor:
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs.argmax(1)


def _seeded_outputs(model: Model, row: Tensor) -> list[float] | None:
    """None unless the global generators are all that the model draws from."""
    draws = []
    for seed in (0, 0, 1) if model.meter.affords(30) else ():
        with own_process_state(seed):
            draws.append(_plain(model.scores(row)[0][:_NOTED_SCORES]))
    return draws[0] if draws and draws[0] == draws[1] != draws[2] else None


def _plain(outputs: Tensor) -> list[float]:
    return outputs.double().nan_to_num(0, 0, 0).tolist()


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """What differs between two results' details, in words; None if nothing does."""
    old, new = (_choices(details) for details in (earlier, now))
    causes = [
        _contrast(name, old.get(name), new.get(name))
        for name in old | new
        if old.get(name) != new.get(name)
    ]
    old, new = earlier["fingerprints"], now["fingerprints"]
    if earlier["versions"] != now["versions"]:  # a loader's layers get new names in new versions
        old = old | {"structure": new.get("structure")}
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
