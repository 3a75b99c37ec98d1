"""`evaluate`: accuracy under the strongest attack that the budget buys."""

from typing import Any, Unpack

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation.adaptive import Adaptive
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.record import closing_record
from brinkline.evaluation.results import Result
from brinkline.evaluation.setting import Common, open_setting

_ROWS_TO_TELL = 20  # chance from skill


def evaluate(
    model: Any,
    data: Any,
    *,
    norm: str = "linf",
    eps: Any,
    effort: str = "standard",
    prove: bool = True,
    **options: Unpack[Common],
) -> Result:
    """Attack every row within `eps`, and count what is left standing.

    `model` is a torch module, a function that returns scores, or "file.py:factory". `data` is a
    pair (x, y), a Dataset, a DataLoader or the path of an .npz file. `effort` is "quick",
    "standard" or "thorough". There is no proof method, so `prove` changes nothing.
    """
    read_effort(effort)
    if eps is None:
        raise InputError("evaluate needs a radius: give eps= (--eps)")
    with open_setting(model, data, norm, eps, **options) as setting:
        evaluation = Adaptive(setting, effort.lower())
        adversarial, distance = setting.solve(evaluation.attack)
        clean, robust = (
            torch.cat(parts).float() for parts in zip(*evaluation.chances, strict=True)
        )
        # Reaching a target that is the row's own label is no break.
        goal = setting.whole.goal
        own_target = goal.wanted.gather(1, goal.label[:, None]).squeeze(1)
        robust = torch.where(own_target, clean, robust)
        setting.findings += evaluation.findings() + _near_chance(clean, goal.wanted.shape[1])
        return Result(
            adversarial,
            distance.masked_fill(own_target & (distance == 0), torch.inf),
            clean_chance=clean,
            robust_chance=robust,
            **closing_record(setting, effort=effort.lower()),
        )


def _near_chance(clean: Tensor, classes: int) -> list[Finding]:
    accuracy = float(clean.mean())
    if len(clean) < _ROWS_TO_TELL or accuracy >= min(1.2 / classes, 0.55) + 0.02:
        return []
    message = (
        f"Clean accuracy is {accuracy:.1%}, about chance or below. Check the order and "
        "numbering of the classes, and the normalisation (mean=, std=)."
    )
    return [Finding("near-chance", message)]
