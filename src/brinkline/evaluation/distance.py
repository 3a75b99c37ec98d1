"""`distance`: the smallest change that fools the model, row by row."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack

import torch

from brinkline.adapt.eot import mean_logits
from brinkline.attacks.queries.combined import best_queries, query_attack
from brinkline.attacks.smallest_change import PLANS, smallest_change
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.rows import indices
from brinkline.evaluation.asking import black_box
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.exact_first import SECONDS, ExactFirst
from brinkline.evaluation.masking.gradient_check import gradients_mislead, has_flat_rows
from brinkline.evaluation.masking.mending import mend
from brinkline.evaluation.preparing.setting import Common, Setting, open_setting
from brinkline.evaluation.racing.sweep import sweep
from brinkline.evaluation.results import Distances
from brinkline.evaluation.running.run import entry_point
from brinkline.evaluation.running.solving import Work, solve

_DRAWS = 16
_RANDOM = Finding(
    "random-model",
    "Stochastic gradient: the model's output is random. The search averaged over draws (EOT), "
    "and each example fools the model on a clear majority of fresh ones.",
)

_MASKED = Finding(
    "masked-gradient",
    "The model's gradients do not account for how its output moves, as when it rounds, "
    "saturates or detaches. The true distances may be smaller than these.",
    casts_doubt=True,
)


@entry_point
def distance(
    model: Any,
    data: Any,
    *,
    norm: str = "l2",
    effort: str = "standard",
    **options: Unpack[Common],
) -> Distances:
    """Each distance is that of a checked example, so the true one is no larger."""
    read_effort(effort)
    effort = effort.lower()
    with open_setting(model, data, norm, None, **options) as setting:
        work: Work = partial(_by_queries, setting, effort)
        if setting.access == "gradients":
            work = _Search(setting, effort)
            setting.split_finer(128, 8)  # a row takes hundreds of passes: more to share and to keep
        if exact := ExactFirst.of(setting, SECONDS[effort]):
            work = partial(exact.distances, search=work)
        solved = solve(setting, work, effort=effort)
        fields, goal = solved.fields(), setting.whole.goal
        is_exact = solved.column("exact", torch.zeros_like(fields["attacked"]))
        fields["exact"] = is_exact if exact else None
        unfooled = int((fields["distance"].isinf() & fields["attacked"] & ~is_exact).sum())
        fields["findings"] += _unfooled(unfooled, setting.access)
        correct = solved.presumed_right()
        return Distances(**fields, correct=correct, targets=goal.target if goal.targeted else None)


def _by_queries(setting: Setting, effort: str, judge: Judge) -> None:
    queries = black_box.budget(setting, effort)
    black_box.ask_only(setting, judge, black_box.allowance(setting, queries), best_queries)
    setting.findings.append(black_box.weaker_evidence(setting, queries, casts_doubt=True))


class _Search:
    def __init__(self, setting: Setting, effort: str) -> None:
        self.setting, self.plan, self.effort = setting, PLANS[effort], read_effort(effort)
        if setting.is_random:
            if setting.whole.threat.norm.counts:
                raise InputError(
                    "the model's output is random, for which distance works in l1, l2 and linf "
                    "only. Use evaluate at a radius, or switch the noise off"
                )
            setting.findings.append(_RANDOM)
        # A surrogate that computes another function can add to the search, but not stand for it.
        self.guide: Model | None = None
        if setting.given is not None:
            if setting.given.is_exact or setting.is_random:
                setting.whole.surrogate = setting.given.model
            else:
                self.guide = setting.given.model

    def __call__(self, judge: Judge) -> None:
        judge.submit_clean()
        with judge.stage("smallest change"):
            masked = (self._on_mean if self.setting.is_random else self._descend)(judge)
        if not self.setting.is_random:
            sweep(judge, samples=self.effort.width)
        if not masked:
            return
        self.setting.findings.append(_MASKED)
        is_rough = self.setting.has_rough_twin
        if not self.setting.is_random and (is_rough or len(judge.standing()) or not self._mended):
            query_attack(judge, queries=self.effort.queries)

    def _descend(self, judge: Judge) -> bool:
        """Says whether the model's own gradients failed."""
        problem, masked = judge.problem, True
        if problem.surrogate.differentiable:
            masked = has_flat_rows(judge)
            smallest_change(judge, self.plan)
            masked |= gradients_mislead(judge)
        if (masked or len(judge.standing())) and self._mended is not None:
            masked = True
            self._again(judge, self._mended)
        if self.guide is not None:
            self._again(judge, self.guide)
        return masked or self.setting.has_rough_twin

    def _again(self, judge: Judge, surrogate: Model) -> None:
        rows = indices(judge.distance > 0)
        again = Judge(replace(judge.problem.take(rows), surrogate=surrogate))
        smallest_change(again, self.plan)
        judge.submit(rows, again.adversarial)

    def _on_mean(self, judge: Judge) -> bool:
        problem, surrogate = judge.problem, judge.problem.surrogate
        if self.setting.given is None:
            surrogate = mean_logits(self._mended or surrogate, _DRAWS)
        rows = judge.standing()
        mean = Judge(replace(problem.take(rows), model=surrogate, surrogate=surrogate))
        masked = has_flat_rows(mean)
        smallest_change(mean, self.plan)
        judge.submit(rows[mean.success], mean.adversarial[mean.success])
        return masked

    @cached_property
    def _mended(self) -> Model | None:
        """A model with better gradients than the user's own, if there is one."""
        mended = mend(self.setting)
        if mended.done:
            self.setting.findings.append(Finding("masked-gradient", f"{mended.seen} {mended.done}"))
        best = mended.surrogates[0]
        return None if best is self.setting.whole.surrogate else best


def _unfooled(count: int, access: str) -> list[Finding]:
    cause = "most likely on masked gradients" if access == "gradients" else "for want of queries"
    message = (
        f"No example was found for {count:,} of the rows, though any change within the bounds was "
        "allowed. Their distance is inf, but unless the bounds rule an example out, the search "
        f"failed, {cause}."
    )
    return [Finding("unfooled", message, casts_doubt=True)] * bool(count)
