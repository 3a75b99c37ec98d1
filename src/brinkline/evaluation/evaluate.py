"""`evaluate`: accuracy under the strongest attack that the budget buys."""

from typing import Any, Unpack

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.judge import NO_ANSWER, Judge
from brinkline.evaluation.adaptive import REASSURING, Adaptive
from brinkline.evaluation.curve import fooled_at
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.results import Result
from brinkline.evaluation.run import entry_point
from brinkline.evaluation.setting import Common, Setting, open_setting
from brinkline.evaluation.solved import Solved
from brinkline.evaluation.solving import solve

_ROWS_TO_TELL = 20  # chance from skill


@entry_point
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
    """Attack every row within `eps`, count what is left standing, and prove what can be proved.

    `model` is a torch module, a scikit-learn classifier, a function that returns scores or labels,
    or a MODEL as on the command line. `data` is a pair (x, y), a Dataset, a DataLoader or a path.
    `effort` is "quick", "standard" or "thorough". `prove=False` only attacks.
    """
    read_effort(effort)
    if eps is None:
        raise InputError("evaluate needs a radius: give eps= (--eps)")
    with open_setting(model, data, norm, eps, **options) as setting:
        work = _Bracket(setting, effort.lower(), prove)
        return _result(solve(setting, work, effort=effort.lower(), prove=bool(prove)))


class _Bracket:
    """The work on one part of the rows."""

    def __init__(self, setting: Setting, effort: str, prove: bool) -> None:
        self.setting, self.prove = setting, prove
        self.attack = Adaptive(setting, effort).attack

    def __call__(self, judge: Judge) -> dict[str, Tensor]:
        setting = self.setting
        clean, robust = self.attack(judge)
        columns = {"clean_chance": clean, "robust_chance": robust}
        is_plain = setting.access == "gradients" and not setting.is_random
        if self.prove and is_plain and not judge.problem.threat.norm.sparse:
            with judge.stage("smaller radii"):
                columns["fooled_at"] = fooled_at(judge, len(setting.whole))
        return columns


def _result(solved: Solved) -> Result:
    fields, goal = solved.fields(), solved.setting.whole.goal
    distance, answer = fields["distance"], fields["clean_answer"]
    # Where the time ran out, a row stands until it is seen to fall.
    clean = solved.column("clean_chance", ((answer == goal.label) | (answer == NO_ANSWER)).float())
    robust = solved.column("robust_chance", clean * distance.isinf())
    # Reaching a target that is the row's own label is no break.
    own_target = goal.wanted.gather(1, goal.label[:, None]).squeeze(1)
    fields["distance"] = distance.masked_fill(own_target & (distance == 0), torch.inf)
    findings = fields["findings"] + _near_chance(clean, goal.wanted.shape[1])
    if any(found.casts_doubt and found.kind == "masked-gradient" for found in findings):
        findings = [found for found in findings if found.kind not in REASSURING]
    return Result(
        **fields | {"findings": findings},
        clean_chance=clean,
        robust_chance=torch.where(own_target, clean, robust),
        fooled_at=solved.column("fooled_at", torch.full_like(clean, torch.nan)),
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
