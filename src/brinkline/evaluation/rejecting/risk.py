"""`risk`: what rejecting costs on clean rows, and what it lets through under attack."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.rows import per_row
from brinkline.evaluation.compare import other_rows
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.named import attack
from brinkline.evaluation.preparing.setting import Common, Setting, open_setting
from brinkline.evaluation.rejecting.verdicts import risk_columns
from brinkline.evaluation.rejecting.white_box import white_box
from brinkline.evaluation.results import Risk, Stored, as_stored
from brinkline.evaluation.running.run import entry_point
from brinkline.evaluation.storing.record import closing_record
from brinkline.inputs.outputs import Form
from brinkline.inputs.rejection import RejectBelow

_USUAL_THRESHOLD = 0.5
_NOT_ADAPTIVE = Finding(
    "not-adaptive",
    "The examples come from one attack or from another model, so E_A is no measure of robustness. "
    "For that, name neither a source nor a method.",
)
_RANDOM = Finding(
    "random-model",
    "The model's output is random, and these rates rest on one draw a row. Use evaluate for each "
    "row's chance of withstanding an attack.",
    casts_doubt=True,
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
    if run.deadline < math.inf:
        raise InputError("risk takes no time limit, since rates over some of the rows mislead")
    if run.team.store is not None and not is_adaptive:
        raise InputError("with a source or a method, risk runs on one device")
    common = {
        key: options[key] for key in (Common.__optional_keys__ - {"targets"}) & options.keys()
    }
    own = {key: value for key, value in options.items() if key not in common and value is not None}
    stored = as_stored(source)
    _check_protocol(protocol, source)
    _check_attack(stored, method, {"eps": eps, "norm": norm}, own)
    network, bar = _rejecting(model, data, threshold, common)
    if threshold is not None and bar is None:
        raise InputError("the model rejects by a rule of its own, so it takes no threshold")
    common.pop("weights", None)  # the model has them now, and they are not the source's
    if bar is not None and common.get("surrogate") is None:
        common["surrogate"] = _twin(network)
    if is_adaptive:
        with open_setting(network, data, norm or "linf", eps, run=run, **common) as setting:
            setting.findings += [_RANDOM] * setting.is_random
            return white_box(setting, effort.lower(), bar)

    asked = {"eps": eps, "norm": norm, **common, **own}
    if source is None:
        made: Stored = attack(network, data, str(method), **asked)
    elif stored is None:
        made = _attack_source(source, data, protocol == "gray", bar, method, effort, asked)
    else:
        made = stored
    threat = made.details["threat"]
    with open_setting(network, data, threat["norm"], None, **common) as setting:
        cause = other_rows(closing_record(setting), vars(made), by_values=stored is not None)
        if cause is not None:
            raise InputError(f"the source's examples do not fit the data: {cause}")
        setting.findings += [_NOT_ADAPTIVE, *(f for f in made.findings if f.casts_doubt)]
        # A source that black-box attacks had to be given a threshold of 0 does not reject.
        rejects = threat["reject"] is not None and made.details["settings"].get("threshold") != 0
        result = _measure(
            setting,
            made.adversarial,
            None if source is None else _fooled(made),
            protocol=protocol or ("white" if source is None else "gray" if rejects else "black"),
            threshold=bar,
            method=made.details["settings"].get("method"),
        )
    result.details["threat"] = threat | {"reject": result.details["threat"]["reject"]}
    cost = result.cost if stored is not None else result.cost + made.cost
    return replace(result, cost=cost, shown_rows=made.shown_rows, shown_clean=made.shown_clean)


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


def _rejecting(
    model: Any, data: Any, threshold: float | None, common: dict[str, Any]
) -> tuple[Any, float | None]:
    """The model with a reject output, and the threshold if that output had to be added."""
    alone = {key: value for key, value in common.items() if key != "surrogate"}
    with open_setting(model, data, "linf", None, **alone) as setting:
        network, form = setting.network, setting.logits.reader.form
        if setting.options["reject"] is not None:
            return network, None
    if form is Form.LABELS:
        raise InputError(
            "the model returns labels, which have no probability to reject by. Name the label "
            "that means 'no answer' with reject= (--reject)"
        )
    made = RejectBelow(
        network,
        _USUAL_THRESHOLD if threshold is None else threshold,
        probabilities=form in (Form.PROBABILITIES, Form.ONE_PROBABILITY),
    )
    return made, made.threshold


def _twin(network: RejectBelow) -> RejectBelow | None:
    """A model from outside torch keeps the module that gives its gradients."""
    twin = getattr(network.model, "surrogate", None)
    if isinstance(network.model, nn.Module) or not isinstance(twin, nn.Module):
        return None
    return RejectBelow(twin, network.threshold, probabilities=network.gives_probabilities)


def _attack_source(
    source: Any,
    data: Any,
    is_gray: bool,
    threshold: float | None,
    method: str | None,
    effort: str,
    asked: dict[str, Any],
) -> Stored:
    asked = asked | {"surrogate": None} | ({} if is_gray else {"reject": None})
    try:
        if is_gray or method is None:
            common = {k: v for k, v in asked.items() if k in Common.__optional_keys__ - {"targets"}}
            source, threshold = _rejecting(source, data, threshold if is_gray else 0, common)
            asked["surrogate"] = None if threshold is None else _twin(source)
        if method is not None:
            return attack(source, data, method, **asked)
        made = risk(source, data, effort=effort, **asked)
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
        raise InputError("no example fooled the source, so there is none to try on the model")
    return fooled


def _measure(setting: Setting, points: Tensor, tried: Tensor | None, **choices: Any) -> Risk:
    whole = setting.whole
    tried = torch.ones(len(whole), dtype=torch.bool) if tried is None else tried
    clean = setting.layout.restore(whole.x)
    points = torch.where(per_row(tried, points), points.to(clean), clean)
    columns = risk_columns(setting, whole.x, setting.layout.apply(points), whole.goal.label)
    columns["distance"][~tried] = torch.inf
    setting.findings += [_RANDOM] * setting.is_random
    fields: dict[str, Any] = closing_record(setting, **choices) | columns
    return Risk(points, **fields, tried=tried)
