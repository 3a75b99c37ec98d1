"""What was run, on what, and at what cost."""

import hashlib
import operator
import platform
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.findings import Finding
from brinkline.evaluation.setting import Setting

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


def closing_record(setting: Setting, **choices: Any) -> dict[str, Any]:
    """The fields that every kind of result has. `choices` are the call's own settings."""
    whole, options = setting.whole, setting.options
    threat, meter, goal = whole.threat, whole.model.meter, whole.goal
    findings = list(setting.findings)
    if meter.nan_outputs:
        message = (
            f"The model returned NaN for {meter.nan_outputs} allowed points. NaN counts as no "
            "break, so rows left standing may still get no usable answer."
        )
        findings.append(Finding("nan-output", message, casts_doubt=True))
    if setting.given is not None:
        choices["surrogate"] = True
    details = {
        "threat": {
            "norm": threat.norm.name,
            "eps": _plain(threat.eps),
            "bounds": [_plain(threat.lower), _plain(threat.upper)],
            "targeted": goal.targeted,
            "reject": _plain(options.get("reject")),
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
            "model": _model_fingerprint(setting.network),
            "data": _fingerprint([whole.x, goal.label]),
        },
    }
    cost = Cost(meter.forward, meter.backward, time.perf_counter() - setting.started)
    return {"labels": goal.label.clone(), "findings": findings, "cost": cost, "details": details}


def _plain(value: Any) -> Any:
    """A value that strict JSON can hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and value - value == 0):
        return value
    return str(value)


def _model_fingerprint(network: Any) -> str | None:
    if not isinstance(network, nn.Module):
        return None
    tensors = network.state_dict().values()
    dense = (t for t in tensors if isinstance(t, Tensor) and t.layout is torch.strided)
    return _fingerprint(t.dequantize() if t.is_quantized else t for t in dense)


def _fingerprint(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
