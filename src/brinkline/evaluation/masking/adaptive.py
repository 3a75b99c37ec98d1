"""The default evaluation: diagnose, attack through the remedies, and check that they held."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from brinkline.adapt.eot import FRESH_DRAWS
from brinkline.adapt.explaining import where_output, where_random
from brinkline.adapt.probes import input_symptom, saturated_share
from brinkline.attacks.accepted import accepted
from brinkline.attacks.queries.combined import query_attack
from brinkline.attacks.smallest_change import PLANS
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.core.rows import spread
from brinkline.evaluation.asking import black_box
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.masking.audit import Offer, PlainFigure, plain_figure, remaining_signs
from brinkline.evaluation.masking.gradient_check import gradients_mislead, has_flat_rows
from brinkline.evaluation.masking.mending import Mended, mend
from brinkline.evaluation.masking.signs import Sign
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.racing.chance import ChanceSearch
from brinkline.evaluation.racing.race import race
from brinkline.evaluation.racing.sparse import sparse_race
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.outputs import Form

_PROBED_ROWS = 5
_RUGGED = Finding(
    "rugged-loss",
    "Restarts disagreed, so the loss is rugged and the search was widened. "
    "Thorough effort may break a few more rows.",
)
REASSURING = ("checks-passed", _RUGGED.kind)  # out of place beside a doubt about masking


@dataclass(frozen=True)
class _Gradients:
    mended: Mended
    surrogates: list[Model]  # the first is the one whose gradients must be vouched for
    blind: Model | None  # ignores the model's detector
    is_rough: bool


class Adaptive:
    """Attacks a part of the rows, and adds what it learned to the setting's findings."""

    def __init__(self, setting: Setting, effort: str) -> None:
        self.setting, self.name, self.effort = setting, effort, read_effort(effort)

    def attack(self, judge: Judge) -> tuple[Tensor, Tensor]:
        """Each row's chance of a right answer, clean and under attack."""
        if self.setting.access != "gradients":
            return black_box.attack_part(self.setting, judge, self.name)
        with judge.stage("diagnosis"):
            gradients = self._gradients
        part = _Part(self.setting, self.name, gradients)
        clean, robust = (part.attack_random if self.setting.is_random else part.attack)(judge)
        self.setting.findings += part.findings(robust)
        return clean, robust

    @cached_property
    def _gradients(self) -> _Gradients:
        setting = self.setting
        # The same in every process, whichever part comes first.
        with own_process_state(setting.options.get("seed", 0)):
            mended = mend(setting)
        surrogates = list(mended.surrogates)
        is_rough = mended.is_rough or setting.has_rough_twin
        if setting.given is not None:
            surrogates.insert(0 if setting.given.is_exact else 1, setting.given.model)
            is_rough &= not setting.given.is_exact
        blind = _without_detector(setting, mended.innermost or surrogates[0])
        return _Gradients(mended, surrogates, blind, is_rough)


class _Part:
    def __init__(self, setting: Setting, effort: str, gradients: _Gradients) -> None:
        self.setting, self.name, self.effort = setting, effort, read_effort(effort)
        self.mended, self.surrogates = gradients.mended, gradients.surrogates
        self.blind, self.misled = gradients.blind, gradients.is_rough
        self.rugged, self.saturated = False, 0.0
        self.signs: list[Sign] = []
        self.plain: PlainFigure | None = None

    def attack(self, judge: Judge) -> tuple[Tensor, Tensor]:
        problem = judge.problem
        with judge.stage("clean rows"):
            scores = judge.submit_clean()
        right = judge.clean_answer == problem.goal.label
        if self.setting.logits.reader.form is Form.LOGITS:
            self.saturated = saturated_share(scores)
        if problem.threat.eps is not None and problem.threat.eps.any():
            for surrogate in reversed(self.surrogates):
                judge.problem = replace(problem, surrogate=surrogate)
                failed = self._search(judge)
            if self.blind is not None:
                self._seek_accepted_errors(judge, self.blind)
            self.misled |= failed and len(judge.standing()) > 0
            self._audit(judge, right, right & ~judge.success, judge.submit)
            if self.misled:
                query_attack(judge, queries=self.effort.queries)
        return right, right & ~judge.success

    def _search(self, judge: Judge) -> bool:
        """Says whether the gradients failed."""
        if judge.problem.threat.norm.sparse:
            with judge.stage("sparse race"):
                sparse_race(judge, PLANS[self.name])
            return has_flat_rows(judge) or gradients_mislead(judge)
        lessons = race(judge, self.effort)
        self.rugged |= lessons.rugged
        # A gradient that misses only some paths still beats queries.
        return lessons.gradients_failed or (self.mended.has_gaps and gradients_mislead(judge))

    def _seek_accepted_errors(self, judge: Judge, blind: Model) -> None:
        """Once a detector takes over the margin, the race's first steps say little."""
        problem = judge.problem
        judge.problem = replace(problem, surrogate=blind)
        if problem.threat.norm.sparse:
            self._search(judge)
        else:
            with judge.stage("accepted errors"):
                # Errors made with confidence, as if there were no detector, often pass it.
                accepted(judge, candidates=self.effort.width // 3)
                judge.problem = problem
                accepted(judge, candidates=self.effort.width, restarts=self.effort.draws)
        judge.problem = problem

    def attack_random(self, judge: Judge) -> tuple[Tensor, Tensor]:
        problem = judge.problem = replace(judge.problem, surrogate=self.surrogates[0])
        with judge.stage("search over draws"):
            search = ChanceSearch(problem, self.setting.single_draw, self.effort)
        if problem.threat.eps is not None and problem.threat.eps.any():
            with judge.stage("search over draws"):
                for surrogate in filter(None, (*self.surrogates, self.blind)):
                    search.descend(surrogate)
            self.misled |= has_flat_rows(judge)
            self._audit(judge, search.clean, search.chance, search.offer)
            if self.misled and not problem.threat.norm.sparse:
                with judge.stage("Square"):
                    search.query()
        with judge.stage("search over draws"):
            return search.clean, search.settle(judge)

    def _audit(self, judge: Judge, clean: Tensor, robust: Tensor, offer: Offer) -> None:
        problem, checks = judge.problem, self.effort.checks
        is_first = bool(problem.key[0].cpu() == self.setting.whole.key[0])
        adapted = bool(self.mended.done or self.saturated or self.setting.is_random)
        if adapted and is_first:
            with judge.stage("plain PGD"):
                self.plain = plain_figure(problem, self._own(), clean, offer)
        suspect = adapted or self.misled or self.mended.seen
        # With no row standing, no figure can be too high.
        if (checks.always and is_first) or (suspect and (robust > 0.5).any()):
            with judge.stage("warning signs"):
                self.signs = remaining_signs(problem, clean, robust, checks, offer)
            self.misled |= any(sign.shows for sign in self.signs)

    def _own(self) -> Model:
        plain = self.setting.whole.surrogate
        return replace(plain, forward=self.setting.logits)

    @cached_property
    def _probed(self) -> Problem:
        return self.setting.part(spread(self.setting.whole.all_rows(), _PROBED_ROWS))

    def findings(self, robust: Tensor) -> list[Finding]:
        setting, mended, moved = self.setting, self.mended, self._moved(robust)
        findings = []
        if mended.done:
            findings.append(Finding("masked-gradient", f"{mended.seen} {mended.done}{moved}"))
        elif self.saturated:
            message = (
                f"Vanishing gradient in {where_output(setting.logits, self._probed.x)}: the logits "
                f"are so large that on {self.saturated:.0%} of the rows their softmax is one-hot, "
                "and the cross-entropy has no gradient. The search attacked their margins."
            )
            findings.append(Finding("masked-gradient", message + moved))
        if setting.is_random:
            message = (
                f"Stochastic gradient in {where_random(setting.logits, self._probed.x)}: its "
                "output is random. The search averaged over draws (EOT), and each accuracy is the "
                f"mean chance of a right answer over up to {FRESH_DRAWS} fresh draws."
            )
            findings.append(Finding("random-model", message + ("" if findings else moved)))
        if self.misled and (robust > 0).any():
            seen = "" if mended.done else mended.seen
            if not seen and not findings:
                seen = input_symptom(self._own(), self._probed.x, self._probed.goal)
            shown = "".join(f" {s.name}: {s.evidence}." for s in self.signs if s.shows)
            message = (
                f"{seen} Signs of masked gradients remain, and no remedy removed them.{shown} "
                "The true accuracy under attack may be much lower."
            )
            findings.append(Finding("masked-gradient", message.strip(), casts_doubt=True))
        elif self.signs and not self.misled:
            message = "On a sample of the rows, the search showed none of the five warning signs."
            findings.append(Finding("checks-passed", message))
        return findings + [_RUGGED] * (self.rugged and not self.misled)

    def _moved(self, robust: Tensor) -> str:
        if self.plain is None:
            return ""
        rows = self.plain.rows
        sample = "" if len(rows) == len(self.setting.whole) else f"On {len(rows)} of the rows, a"
        return (
            f" {sample or 'A'}ccuracy under attack moved from {self.plain.chance.mean():.1%}, "
            f"which plain PGD leaves, to {robust[rows].float().mean():.1%}."
        )


def _without_detector(setting: Setting, model: Model) -> Model | None:
    """`model` with a reject column that never wins; None if it has no such column."""
    reject, reader = setting.options.get("reject"), setting.logits.reader
    if reject is None:
        return None

    def forward(x: Tensor) -> Tensor:
        logits = model.forward(x)
        is_reject = torch.arange(logits.shape[1], device=x.device) == reject % reader.classes
        return torch.where(is_reject, logits.detach().amin(1, keepdim=True) - 1, logits)

    return replace(model, forward=forward)
