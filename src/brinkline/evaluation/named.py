"""`attack`: one method, by its name."""

from typing import Any

from brinkline.attacks.table import METHODS
from brinkline.core.errors import InputError
from brinkline.core.judge import Judge
from brinkline.evaluation.record import closing_record
from brinkline.evaluation.results import Found
from brinkline.evaluation.setting import Common, open_setting
from brinkline.evaluation.targets import TargetCase
from brinkline.inputs.options import check_options
from brinkline.inputs.threat import read_norm


def attack(
    model: Any, data: Any, method: str, *, norm: str | None = None, eps: Any = None, **options: Any
) -> Found:
    """Run one named attack. `options` are the method's own, and those of `evaluate`.

    `targets` may also be "best", "average" or "worst": the nearest wrong class of each row, a
    random one, or the farthest.
    """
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
    check_options(name, chosen.run, options)

    def work(judge: Judge) -> None:
        judge.submit_clean()
        chosen.run(judge, **options)

    case = (
        TargetCase(common.pop("targets"), work) if isinstance(common.get("targets"), str) else None
    )
    with open_setting(model, data, norm, eps, **common) as setting:
        if setting.given is not None:
            setting.whole.surrogate = setting.given.model
        if chosen.needs_gradient and not setting.whole.surrogate.differentiable:
            raise InputError(
                f"{name} needs gradients, and the model gives none; use evaluate or square, or "
                "give a surrogate"
            )
        adversarial, distance = setting.solve(case or work)
        record, goal = closing_record(setting, method=name, **options), setting.whole.goal
        if case is None:
            return Found(
                adversarial, distance, **record, targets=goal.target if goal.targeted else None
            )
        record["details"]["threat"]["targeted"] = True
        record["details"]["settings"]["targets"] = case.case
        return Found(adversarial, distance, **record, targets=case.targets())
