"""From a model's verdicts on each part of the rows to a `Risk`."""

from typing import Any

import torch
from torch import Tensor

from brinkline.core.findings import Finding
from brinkline.core.judge import NO_ANSWER, Judge
from brinkline.core.rows import per_row
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.rejecting.verdicts import reject_column, verdicts
from brinkline.evaluation.results import Risk
from brinkline.evaluation.running.solved import Solved
from brinkline.evaluation.running.solving import solve

_RANDOM = Finding(
    "random-model",
    "The model's output is random, and these rates rest on one draw a row. Use evaluate for each "
    "row's chance of withstanding an attack.",
    casts_doubt=True,
)


def try_examples(setting: Setting, examples: Tensor, tried: Tensor, **choices: Any) -> Risk:
    """The rates on examples that were made beforehand. Only those of the `tried` rows count."""

    def work(judge: Judge) -> dict[str, Tensor]:
        x, rows = judge.problem.x, torch.isin(setting.whole.key, judge.problem.key.cpu())
        points, counts = setting.layout.apply(examples[rows]).to(x), tried[rows].to(x.device)
        columns = risk_columns(setting, judge, torch.where(per_row(counts, x), points, x))
        columns["distance"].masked_fill_(~counts, torch.inf)
        return columns

    return risk_of(solve(setting, work, **choices), tried)


def risk_columns(setting: Setting, judge: Judge, examples: Tensor) -> dict[str, Tensor]:
    """What a `Risk` holds for each row of a part. `examples` become the judge's."""
    problem, columns = judge.problem, dict[str, Tensor]()
    for prefix, points in (("clean_", problem.x), ("", examples)):
        found = verdicts(setting, points, problem.goal.label)
        given = found.answer.masked_fill(~found.accepted, reject_column(setting))
        columns |= {prefix + name: each for name, each in (vars(found) | {"answer": given}).items()}
    judge.adversarial = examples
    size = problem.threat.norm.size(examples - problem.x)
    return columns | {"distance": size.masked_fill(~found.is_error, torch.inf)}


def risk_of(solved: Solved, tried: Tensor) -> Risk:
    setting = solved.setting
    setting.findings += [_RANDOM] * setting.is_random
    fields = solved.fields()
    for prefix in ("clean_", ""):
        # Where the time ran out there are only answers, as from a model that returns labels.
        answer = fields[f"{prefix}answer"]
        accepted = answer != reject_column(setting)
        right = (answer == fields["labels"]) | (answer == NO_ANSWER) | ~accepted
        blanks = {"right": right, "accepted": accepted, "confidence": accepted.double()}
        fields |= {prefix + name: solved.column(prefix + name, blanks[name]) for name in blanks}
    return Risk(**fields, tried=tried)
