"""`evaluate`: accuracy under the strongest attack that the budget buys."""

from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from brinkline.attacks.square import square
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.evaluation.chance import FRESH_DRAWS, lower_chances
from brinkline.evaluation.distance import read_plan
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.gradient_check import gradients_mislead, has_flat_rows
from brinkline.evaluation.mending import mend
from brinkline.evaluation.race import race
from brinkline.evaluation.record import closing_record
from brinkline.evaluation.results import Result
from brinkline.evaluation.setting import Common, Setting, open_setting
from brinkline.evaluation.sparse import sparse_race

_ROWS_TO_TELL = 20  # chance from skill
_RUGGED = Finding(
    "rugged-loss",
    "Restarts disagreed, so the loss is rugged and the search was widened. "
    "Thorough effort may break a few more rows.",
)
_RANDOM = Finding(
    "random-model",
    "Stochastic gradient: the model's output is random. The search averaged over draws (EOT), "
    f"and each accuracy is the mean chance of a right answer over {FRESH_DRAWS} fresh draws.",
)
_UNMENDED = Finding(
    "masked-gradient",
    "The model's gradients are missing or misleading, and no remedy restored them. Only weaker "
    "searches could be used, so the true accuracy under attack may be much lower.",
    casts_doubt=True,
)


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
        evaluation = _Evaluation(setting, effort.lower())
        adversarial, distance = setting.solve(evaluation.attack)
        clean, robust = (
            torch.cat(parts).float() for parts in zip(*evaluation.chances, strict=True)
        )
        # Reaching a target that is the row's own label is no break.
        goal = setting.whole.goal
        own_target = goal.wanted.gather(1, goal.label[:, None]).squeeze(1)
        robust = torch.where(own_target, clean, robust)
        evaluation.check_accuracy(clean)
        return Result(
            adversarial,
            distance.masked_fill(own_target & (distance == 0), torch.inf),
            clean_chance=clean,
            robust_chance=robust,
            **closing_record(setting, effort=evaluation.name),
        )


class _Evaluation:
    def __init__(self, setting: Setting, effort: str) -> None:
        self.setting, self.name, self.effort = setting, effort, read_effort(effort)
        self.chances: list[tuple[Tensor, Tensor]] = []
        mended = mend(setting)
        self.surrogates = mended.surrogates
        if setting.given is not None:
            self.surrogates.insert(0, setting.given.model)
        if mended.finding is not None:
            self._note(mended.finding)

    def attack(self, judge: Judge) -> None:
        clean, robust = (
            self._attack_random(judge) if self.setting.is_random else self._attack(judge)
        )
        self.chances.append((clean.cpu(), robust.cpu()))

    def check_accuracy(self, clean: Tensor) -> None:
        classes, accuracy = self.setting.whole.goal.wanted.shape[1], float(clean.mean())
        if len(clean) >= _ROWS_TO_TELL and accuracy < min(1.2 / classes, 0.55) + 0.02:
            message = (
                f"Clean accuracy is {accuracy:.1%}, about chance or below. Check the order and "
                "numbering of the classes, and the normalisation (mean=, std=)."
            )
            self._note(Finding("near-chance", message))

    def _attack(self, judge: Judge) -> tuple[Tensor, Tensor]:
        problem = judge.problem
        scores = judge.submit_clean()
        right = (scores.argmax(1) == problem.goal.label) & ~scores.isnan().any(1)
        if problem.threat.eps is not None and problem.threat.eps.any():
            # The first surrogate goes last, since its gradients are the ones to vouch for.
            for surrogate in reversed(self.surrogates):
                judge.problem = replace(problem, surrogate=surrogate)
                misled = self._search(judge)
            if misled and len(judge.standing()):
                self._note(_UNMENDED)
                if not problem.threat.norm.sparse:
                    square(judge, queries=self.effort.queries)
        return right, right & ~judge.success

    def _search(self, judge: Judge) -> bool:
        """Says whether the gradients failed."""
        if judge.problem.threat.norm.sparse:
            sparse_race(judge, read_plan(self.name))
            return has_flat_rows(judge) or gradients_mislead(judge)
        lessons = race(judge, self.effort)
        if lessons.rugged:
            self._note(_RUGGED)
        return lessons.gradients_failed

    def _attack_random(self, judge: Judge) -> tuple[Tensor, Tensor]:
        if judge.problem.threat.norm.sparse:
            raise InputError("the model's output is random, which only linf and l2 can evaluate")
        self._note(_RANDOM)
        judge.problem = replace(judge.problem, surrogate=self.surrogates[0])
        chances = lower_chances(judge, self.setting.single_draw, self.effort)
        if has_flat_rows(judge):
            self._note(_UNMENDED)
        return chances

    def _note(self, finding: Finding) -> None:
        if finding not in self.setting.findings:
            self.setting.findings.append(finding)
