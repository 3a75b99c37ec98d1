"""What was run, on what, and at what cost."""

import hashlib
import operator
import platform
from dataclasses import astuple, dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.files import digest
from brinkline.core.findings import Finding
from brinkline.core.model import Meter
from brinkline.core.rows import indices
from brinkline.core.threat import Threat
from brinkline.evaluation.preparing.setting import Setting

VERSION = version("brinkline")


@dataclass(frozen=True)
class Cost:
    """A pass is one row forward or backward through the model, checks included."""

    forward_passes: int
    backward_passes: int
    seconds: float

    @property
    def passes(self) -> int:
        return self.forward_passes + self.backward_passes

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, astuple(self), astuple(other)))


def spent_on(meter: Meter) -> tuple[int, int, int]:
    return meter.forward, meter.backward, meter.nan_outputs


def nan_findings(count: int) -> list[Finding]:
    message = (
        f"The model returned NaN for {count} allowed points. NaN counts as no break, so rows left "
        "standing may still get no usable answer."
    )
    return [Finding("nan-output", message, casts_doubt=True)] * bool(count)


def run_details(setting: Setting, choices: dict[str, Any]) -> dict[str, Any]:
    """`choices` are the call's own settings."""
    options, threat, goal = setting.options, setting.whole.threat, setting.whole.goal
    if setting.given is not None:
        choices = choices | {"surrogate": True}
    for name in ("queries", "pixels"):
        if options.get(name) is not None:
            choices = choices | {name: options.get(name)}
    return {
        "threat": {
            "norm": threat.norm.name,
            "eps": _plain(threat.eps),
            "bounds": [_plain(threat.lower), _plain(threat.upper)],
            "targeted": goal.targeted,
            "reject": _plain(options.get("reject")),
            **_kinds_of_column(threat),
        },
        "mean": _plain(options.get("mean")),
        "std": _plain(options.get("std")),
        "seed": int(options.get("seed", 0)),
        "settings": {name: _plain(value) for name, value in choices.items()},
        "device": str(setting.device),
        "versions": {
            "brinkline": VERSION,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "fingerprints": {
            "model": _weights_fingerprint(setting.network),
            "structure": _structure_fingerprint(setting.network),
            "outputs": setting.outputs,
            "surrogate": _weights_fingerprint(options.get("surrogate")),
            "data": _data_fingerprint(setting),
            "targets": digest([goal.target]) if goal.targeted else None,
        },
        **setting.described,
    }


def _kinds_of_column(threat: Threat) -> dict[str, list[int]]:
    masks = {
        "frozen": threat.frozen,
        "integer": None if threat.levels is None else threat.levels == 1,
    }
    return {
        kind: indices(mask.flatten()).tolist()
        for kind, mask in masks.items()
        if mask is not None and mask.any()
    }


def _plain(value: Any) -> Any:
    """A value that strict JSON can hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and value - value == 0):
        return value
    return type(value).__name__ if callable(value) else str(value)


def _weights_fingerprint(network: Any) -> str | None:
    if isinstance(declared := getattr(network, "fingerprint", None), str):
        return declared
    if not isinstance(network, nn.Module):
        return None
    tensors = network.state_dict().values()
    dense = (t for t in tensors if isinstance(t, Tensor) and t.layout is torch.strided)
    return digest(t.dequantize() if t.is_quantized else t for t in dense)


def _structure_fingerprint(network: Any) -> str | None:
    if not isinstance(network, nn.Module):
        return None
    layers = [(name, type(layer).__name__) for name, layer in network.named_modules()]
    return hashlib.sha256(repr(layers).encode()).hexdigest()


def _data_fingerprint(setting: Setting) -> str:
    label = setting.whole.goal.label
    if setting.source is None:
        return digest([setting.whole.x, label])
    return hashlib.sha256(f"{setting.source.fingerprint}{digest([label])}".encode()).hexdigest()
