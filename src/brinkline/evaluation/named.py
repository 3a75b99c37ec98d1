"""`attack`: one method, by its name."""

import inspect
import math
from numbers import Real
from typing import Any, get_args

from brinkline.attacks.table import METHODS, Method
from brinkline.core.errors import InputError
from brinkline.core.judge import Judge
from brinkline.evaluation.record import closing_record
from brinkline.evaluation.results import Found
from brinkline.evaluation.setting import Common, open_setting
from brinkline.inputs.arguments import read_count
from brinkline.inputs.threat import read_norm


def attack(
    model: Any, data: Any, method: str, *, norm: str | None = None, eps: Any = None, **options: Any
) -> Found:
    """Run one named attack. `options` are the method's own, and those of `evaluate`."""
    name = str(method).lower()
    if name not in METHODS:
        raise InputError(f"unknown attack {method!r}; choose from {', '.join(METHODS)}")
    chosen = METHODS[name]
    norm = chosen.norms[0] if norm is None else read_norm(norm).name
    if norm not in chosen.norms:
        raise InputError(f"{name} works in {' and '.join(chosen.norms)}, not in {norm}")
    if chosen.needs_radius and eps is None:
        raise InputError(f"{name} needs a radius: give eps= (--eps)")
    common = {key: options.pop(key) for key in Common.__optional_keys__ & options.keys()}
    _check_options(name, chosen, options)

    def work(judge: Judge) -> None:
        judge.submit_clean()
        chosen.run(judge, **options)

    with open_setting(model, data, norm, eps, **common) as setting:
        if chosen.needs_gradient and not setting.whole.surrogate.differentiable:
            raise InputError(
                f"{name} needs gradients, and the model gives none; use evaluate, or square"
            )
        adversarial, distance = setting.solve(work)
        return Found(adversarial, distance, **closing_record(setting, method=name, **options))


def _check_options(name: str, method: Method, options: dict[str, Any]) -> None:
    """Against the method's signature: an int is a count, and a float is not negative."""
    _, *parameters = inspect.signature(method.run).parameters.values()
    declared = {parameter.name: parameter.annotation for parameter in parameters}
    for key, value in options.items():
        if key not in declared:
            raise InputError(
                f"{name} has no option {key!r}; it has: {', '.join(declared) or 'none'}"
            )
        allowed = get_args(declared[key]) or (declared[key],)
        if value is None and type(None) in allowed:
            continue
        if int in allowed:
            read_count(value, key)
        elif float in allowed and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise InputError(f"{key} must be a number that is not negative, not {value!r}")
