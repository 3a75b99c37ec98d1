"""`distance`: the smallest change that fools the model, row by row."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

import torch
from torch import Tensor

from brinkline.adapt.eot import mean_logits
from brinkline.attacks.smallest_change import PLANS, Plan, smallest_change
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.rows import indices
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.gradient_check import gradients_mislead, has_flat_rows
from brinkline.evaluation.mending import mend
from brinkline.evaluation.record import closing_record
from brinkline.evaluation.results import Distances
from brinkline.evaluation.setting import Common, Setting, open_setting

_DRAWS = 16
_RANDOM = Finding(
    "random-model",
    "Stochastic gradient: the model's output is random. The search averaged over draws (EOT), "
    "and each example fools the model on a clear majority of fresh ones.",
)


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
    with open_setting(model, data, norm, None, **options) as setting:
        if setting.is_random:
            if setting.whole.threat.norm.counts:
                raise InputError(
                    "the model's output is random, for which distance works in l1, l2 and linf "
                    "only. Use evaluate at a radius, or switch the noise off"
                )
            setting.findings.append(_RANDOM)
        if setting.given is not None:
            setting.whole.surrogate = setting.given.model
        search = _Search(setting, plan)
        adversarial, found = setting.solve(search.run_random if setting.is_random else search.run)
        setting.findings += _doubts(int(found.isinf().sum()), search.masked)
        goal = setting.whole.goal
        return Distances(
            adversarial,
            found,
            correct=torch.cat(search.correct),
            targets=goal.target if goal.targeted else None,
            **closing_record(setting, effort=effort),
        )


def read_plan(effort: str) -> Plan:
    read_effort(effort)
    return PLANS[effort.lower()]


class _Search:
    def __init__(self, setting: Setting, plan: Plan) -> None:
        self.setting, self.plan = setting, plan
        self.correct: list[Tensor] = []
        self.masked = not setting.whole.surrogate.differentiable
        if self.masked and self._mended is None:
            raise InputError(
                "distance needs gradients, and the model gives none; use evaluate at a radius"
            )

    def run(self, judge: Judge) -> None:
        problem = judge.problem
        self.correct.append((judge.submit_clean().argmax(1) == problem.goal.label).cpu())
        if problem.surrogate.differentiable:
            self.masked |= has_flat_rows(judge)
            smallest_change(judge, self.plan)
            self.masked |= gradients_mislead(judge)
        if (self.masked or len(judge.standing())) and self._mended is not None:
            self.masked, rows = True, indices(judge.distance > 0)
            again = Judge(replace(problem.take(rows), surrogate=self._mended))
            smallest_change(again, self.plan)
            judge.submit(rows, again.adversarial)

    def run_random(self, judge: Judge) -> None:
        problem, surrogate = judge.problem, judge.problem.surrogate
        self.correct.append((judge.submit_clean().argmax(1) == problem.goal.label).cpu())
        if self.setting.given is None:
            surrogate, self.masked = mean_logits(self._mended or surrogate, _DRAWS), False
        rows = judge.standing()
        mean = Judge(replace(problem.take(rows), model=surrogate, surrogate=surrogate))
        self.masked |= has_flat_rows(mean)
        smallest_change(mean, self.plan)
        judge.submit(rows[mean.success], mean.adversarial[mean.success])

    @cached_property
    def _mended(self) -> Model | None:
        """A model with better gradients than the user's own, if there is one."""
        mended = mend(self.setting)
        if mended.done:
            self.setting.findings.append(Finding("masked-gradient", f"{mended.seen} {mended.done}"))
        best = mended.surrogates[0]
        return None if best is self.setting.whole.surrogate else best


def _doubts(unfooled: int, masked: bool) -> list[Finding]:
    findings = []
    if unfooled:
        message = (
            f"No example was found for {unfooled:,} of the rows, though any change within the "
            "bounds was allowed. Their distance is inf, but unless the bounds rule an example "
            "out, the search failed, most likely on masked gradients."
        )
        findings.append(Finding("unfooled", message, casts_doubt=True))
    if masked:
        message = (
            "The model's gradients do not account for how its output moves, as when it rounds, "
            "saturates or detaches. The true distances may be smaller than these."
        )
        findings.append(Finding("masked-gradient", message, casts_doubt=True))
    return findings
