"""`evaluate`: accuracy under the strongest attack that the budget buys."""

from typing import Any, Unpack

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.race import race
from brinkline.evaluation.record import closing_record
from brinkline.evaluation.results import Result
from brinkline.evaluation.setting import Common, open_setting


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
    budget = read_effort(effort)
    correct: list[Tensor] = []

    def work(judge: Judge) -> None:
        scores = judge.submit_clean()
        correct.append((scores.argmax(1) == judge.problem.goal.label).cpu())
        race(judge, scores, budget)

    with open_setting(model, data, norm, eps, **options) as setting:
        adversarial, distance = setting.solve(work)
        right = torch.cat(correct)
        return Result(
            adversarial,
            distance,
            correct=right,
            broken=~right | (distance < torch.inf),
            certified=torch.zeros_like(right),
            **closing_record(setting, effort=effort),
        )
