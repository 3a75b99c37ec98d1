"""`distance`: the smallest change that fools the model, row by row."""

from typing import Any, Unpack

import torch
from torch import Tensor

from brinkline.attacks.smallest_change import PLANS, Plan, smallest_change
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.gradient_check import has_flat_rows, unexplained_share
from brinkline.evaluation.record import closing_record
from brinkline.evaluation.results import Distances
from brinkline.evaluation.setting import Common, Setting, open_setting

_MASKED = 0.3  # the share of the margin's change that sound gradients may leave unexplained


def distance(
    model: Any,
    data: Any,
    *,
    norm: str = "l2",
    effort: str = "standard",
    **options: Unpack[Common],
) -> Distances:
    """Each distance is that of a checked example, so the true one is no larger."""
    plan = read_plan(effort)
    correct: list[Tensor] = []
    unexplained: list[float] = []

    def work(judge: Judge) -> None:
        correct.append((judge.submit_clean().argmax(1) == judge.problem.goal.label).cpu())
        some_flat = has_flat_rows(judge)
        smallest_change(judge, plan)
        unexplained.append(1.0 if some_flat else unexplained_share(judge))

    with open_setting(model, data, norm, None, **options) as setting:
        _check_model(setting)
        adversarial, found = setting.solve(work)
        setting.findings += _doubts(int(found.isinf().sum()), max(unexplained))
        goal = setting.whole.goal
        return Distances(
            adversarial,
            found,
            correct=torch.cat(correct),
            targets=goal.target if goal.targeted else None,
            **closing_record(setting, effort=effort),
        )


def read_plan(effort: str) -> Plan:
    read_effort(effort)
    return PLANS[effort.lower()]


def _check_model(setting: Setting) -> None:
    if setting.is_random:
        raise InputError(
            "the model's output is random, so no one change is the smallest that fools it. "
            "Use evaluate at a radius, or switch the noise off"
        )
    if not setting.whole.surrogate.differentiable:
        raise InputError(
            "distance needs gradients, and the model gives none; use evaluate at a radius"
        )


def _doubts(unfooled: int, unexplained: float) -> list[Finding]:
    findings = []
    if unfooled:
        message = (
            f"No example was found for {unfooled:,} of the rows, though any change within the "
            "bounds was allowed. Their distance is inf, but unless the bounds rule an example "
            "out, the search failed, most likely on masked gradients."
        )
        findings.append(Finding("unfooled", message, casts_doubt=True))
    if unexplained > _MASKED:
        message = (
            "The model's gradients do not account for how its output moves, as when it rounds, "
            "saturates or detaches. The true distances may be far smaller than these."
        )
        findings.append(Finding("masked-gradients", message, casts_doubt=True))
    return findings
