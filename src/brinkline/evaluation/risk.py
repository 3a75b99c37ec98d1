"""`risk`: what rejecting costs on clean rows, and what it lets through under attack."""

import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.named import attack
from brinkline.evaluation.preparing.keywords import Common, Run
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.evaluation.rejecting.rates import try_examples
from brinkline.evaluation.rejecting.threshold import rejecting
from brinkline.evaluation.rejecting.white_box import white_box
from brinkline.evaluation.results import Risk, Stored, as_stored
from brinkline.evaluation.running.run import entry_point
from brinkline.evaluation.storing.pairing import Outline

_COMMON = Common.__optional_keys__ - {"targets"}
_MAKING_SHARE = 0.8  # of a time limit; the rest is for trying the examples on the model
_NOT_ADAPTIVE = Finding(
    "not-adaptive",
    "The examples come from one attack or from another model, so E_A is no measure of robustness. "
    "For that, name neither a source nor a method.",
)


@entry_point
def risk(
    model: Any,
    data: Any,
    *,
    eps: Any = None,
    norm: str | None = None,
    threshold: float | None = None,
    source: Any = None,
    protocol: str | None = None,
    method: str | None = None,
    effort: str = "standard",
    **options: Any,
) -> Risk:
    """The risk rates E_D and E_A of a model that can reject, and their curves over the threshold.

    A model with no reject output rejects where its top probability is below `threshold`, 0.5 if not
    given. With no `source`, the model itself is attacked (`protocol="white"`). Otherwise examples
    come from that model or stored result: as it is ("black"), or rejecting alike ("gray").
    `method` names one attack in place of the strongest. `options` are its own and `evaluate`'s.
    """
    read_effort(effort)
    run, is_adaptive = options.pop("run"), source is None and method is None
    if run.team.store is not None and not is_adaptive:
        raise InputError("with a source or a method, risk runs on one device")
    common = {key: options.pop(key) for key in _COMMON & options.keys()}
    own = {key: value for key, value in options.items() if value is not None}
    stored = as_stored(source)
    _check_protocol(protocol, source)
    _check_attack(stored, method, {"eps": eps, "norm": norm}, own)
    network, bar, common = rejecting(model, data, threshold, common)
    if threshold is not None and bar is None:
        raise InputError("the model rejects by a rule of its own, so it takes no threshold")
    if is_adaptive:
        with open_setting(network, data, norm or "linf", eps, run=run, **common) as setting:
            return white_box(setting, effort.lower(), bar)

    own |= {"eps": eps, "norm": norm, "time_limit": _time_for_making(run)}
    if source is None:
        made: Stored = attack(network, data, str(method), **common, **own)
    elif stored is None:
        made = _attack_source(source, data, protocol == "gray", bar, method, effort, common, own)
    else:
        made = stored
    threat, settings = made.details["threat"], made.details["settings"]
    # A source that black-box attacks had to be given a threshold of 0 does not reject.
    rejects = threat["reject"] is not None and settings.get("threshold") != 0
    protocol = protocol or ("white" if source is None else "gray" if rejects else "black")
    tried = torch.ones(len(made), dtype=torch.bool) if source is None else _fooled(made)
    # A journal could not tell these examples from others, and trying them again is cheap.
    unkept = replace(run, folder=None)
    with open_setting(network, data, threat["norm"], None, run=unkept, **common) as setting:
        theirs = Outline(made.labels, made.details)
        if cause := Outline.of(setting).other_rows(theirs, by_values=stored is not None):
            raise InputError(f"the source's examples do not fit the data: {cause}")
        setting.findings += [_NOT_ADAPTIVE, *(f for f in made.findings if f.casts_doubt)]
        choices = {"protocol": protocol, "threshold": bar, "method": settings.get("method")}
        result = try_examples(setting, made.adversarial, tried, **choices)
    result.details["threat"] = threat | {"reject": result.details["threat"]["reject"]}
    if stored is None:
        result.cost += made.cost
        result.attacked = result.attacked if made.finished else made.attacked
    return result


def _check_protocol(protocol: str | None, source: Any) -> None:
    if protocol not in (None, "white", "gray", "black"):
        raise InputError(f"unknown protocol {protocol!r}; choose from white, gray, black")
    if protocol == "white" and source is not None:
        raise InputError("the white-box protocol attacks the model itself, so it takes no source")
    if protocol in ("gray", "black") and source is None:
        raise InputError(f"the {protocol}-box protocol needs a source= (--source) to attack")


def _check_attack(
    stored: Stored | None, method: str | None, threat: dict[str, Any], own: dict[str, Any]
) -> None:
    if stored is not None:
        for name, value in {"method": method, **threat, **own}.items():
            if value is not None:
                raise InputError(f"the source holds finished examples, so {name} has no effect")
    elif method is None and own:
        raise InputError(f"unknown option {min(own)!r}; only a named method takes others")
    elif method is None and threat["eps"] is None:
        raise InputError("risk needs a radius: give eps= (--eps), or a method that needs none")


def _time_for_making(run: Run) -> float | None:
    left = max(run.deadline - time.monotonic(), 1e-9)
    return _MAKING_SHARE * left if left < math.inf else None


def _attack_source(
    source: Any,
    data: Any,
    is_gray: bool,
    threshold: float | None,
    method: str | None,
    effort: str,
    common: dict[str, Any],
    own: dict[str, Any],
) -> Stored:
    common = common | {"surrogate": None} | ({} if is_gray else {"reject": None})
    try:
        if is_gray or method is None:
            source, threshold, common = rejecting(source, data, threshold if is_gray else 0, common)
        if method is not None:
            return attack(source, data, method, **common, **own)
        made = risk(source, data, effort=effort, **common, **own)
    except InputError as error:
        raise InputError(f"in the attack on the source: {error}") from error
    made.details["settings"]["threshold"] = threshold
    return made


def _fooled(made: Stored) -> Tensor:
    """The rows whose example is a change that fooled the source."""
    fooled = made.distance.isfinite() & (made.distance > 0)
    if isinstance(made, Risk):
        fooled &= made.clean_right
    if not fooled.any():
        when = "" if made.finished else " within the time limit"
        raise InputError(f"no example fooled the source{when}, so none can be tried on the model")
    return fooled
