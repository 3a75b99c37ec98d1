"""The default evaluation: diagnose, attack through the remedies, and check that they held."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from brinkline.adapt.probes import saturated_share
from brinkline.attacks.queries.combined import query_attack
from brinkline.attacks.smallest_change import PLANS
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.evaluation.asking import black_box
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.masking.audit import Offer, plain_figure, remaining_signs
from brinkline.evaluation.masking.evidence import Evidence
from brinkline.evaluation.masking.gradient_check import gradients_mislead, has_flat_rows
from brinkline.evaluation.masking.mending import Mended, mend
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.racing.chance import ChanceSearch
from brinkline.evaluation.racing.past_detector import past_detector
from brinkline.evaluation.racing.race import race
from brinkline.evaluation.racing.sparse import sparse_race
from brinkline.evaluation.racing.sweep import sweep
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.outputs import Form

_AUDITED_PARTS = 4  # masking is a property of the model, so a few parts show it

Hear = Callable[[Tensor], None]  # takes each row's error that the model may have rejected


@dataclass(frozen=True)
class _Gradients:
    mended: Mended
    surrogates: list[Model]  # the first is the one whose gradients must be vouched for
    blind: Model | None  # ignores the model's detector
    is_rough: bool


class Adaptive:
    """Attacks a part of the rows, and adds what it learned to the setting's findings."""

    def __init__(self, setting: Setting, effort: str) -> None:
        self.setting, self.name = setting, effort

    def attack(self, judge: Judge, hear: Hear = lambda errors: None) -> tuple[Tensor, Tensor]:
        """Each row's chance of a right answer, clean and under attack."""
        if self.setting.access != "gradients":
            return black_box.attack_part(self.setting, judge, self.name)
        with judge.stage("diagnosis"):
            gradients = self._gradients
        part = _Part(self.setting, self.name, gradients)
        is_random = self.setting.is_random
        clean, robust = part.attack_random(judge) if is_random else part.attack(judge, hear)
        self.setting.findings += part.evidence.findings(robust)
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
        self.blind = gradients.blind
        self.evidence = Evidence(setting, gradients.mended, misled=gradients.is_rough)

    def attack(self, judge: Judge, hear: Hear) -> tuple[Tensor, Tensor]:
        problem = judge.problem
        with judge.stage("clean rows"):
            scores = judge.submit_clean()
        right = judge.clean_answer == problem.goal.label
        if self.setting.logits.reader.form is Form.LOGITS:
            self.evidence.saturated = saturated_share(scores)
        if problem.threat.eps is not None and problem.threat.eps.any():
            for surrogate in reversed(self.surrogates):
                judge.problem = replace(problem, surrogate=surrogate)
                failed = self._search(judge)
            if self.blind is not None:
                hear(past_detector(judge, problem.surrogate, self.blind, self._search, self.effort))
            self.evidence.misled |= failed and len(judge.standing()) > 0
            self._audit(judge, right, right & ~judge.success, judge.submit)
            # After the audit, so that its breaks hide no warning sign.
            self.evidence.rugged |= sweep(judge, samples=self.effort.width)
            if self.evidence.misled:
                query_attack(judge, queries=self.effort.queries)
        return right, right & ~judge.success

    def _search(self, judge: Judge) -> bool:
        """Says whether the gradients failed."""
        if judge.problem.threat.norm.sparse:
            with judge.stage("sparse race"):
                sparse_race(judge, PLANS[self.name])
            return has_flat_rows(judge) or gradients_mislead(judge)
        lessons = race(judge, self.effort)
        self.evidence.rugged |= lessons.rugged
        # A gradient that misses only some paths still beats queries.
        return lessons.gradients_failed or (self.mended.has_gaps and gradients_mislead(judge))

    def attack_random(self, judge: Judge) -> tuple[Tensor, Tensor]:
        problem = judge.problem = replace(judge.problem, surrogate=self.surrogates[0])
        with judge.stage("search over draws"):
            search = ChanceSearch(problem, self.setting.single_draw, self.effort)
        if problem.threat.eps is not None and problem.threat.eps.any():
            with judge.stage("search over draws"):
                for surrogate in filter(None, (*self.surrogates, self.blind)):
                    search.descend(surrogate)
            self.evidence.misled |= has_flat_rows(judge)
            self._audit(judge, search.clean, search.chance, search.offer)
            if self.evidence.misled and not problem.threat.norm.sparse:
                with judge.stage("Square"):
                    search.query()
        with judge.stage("search over draws"):
            return search.clean, search.settle(judge)

    def _audit(self, judge: Judge, clean: Tensor, robust: Tensor, offer: Offer) -> None:
        problem, checks, evidence = judge.problem, self.effort.checks, self.evidence
        row, part = self._position(problem)
        adapted = bool(self.mended.done or evidence.saturated or self.setting.is_random)
        if adapted and row == 0:
            with judge.stage("plain PGD"):
                evidence.plain = plain_figure(problem, evidence.own_model, clean, offer)
        is_sampled = part % -(-self.setting.parts // _AUDITED_PARTS) == 0
        suspect = evidence.misled or (is_sampled and (adapted or self.mended.seen))
        # With no row standing, no figure can be too high.
        if (checks.always and row == 0) or (suspect and (robust > 0.5).any()):
            with judge.stage("warning signs"):
                evidence.signs = remaining_signs(problem, clean, robust, checks, offer)
            evidence.misled |= any(sign.shows for sign in evidence.signs)

    def _position(self, problem: Problem) -> tuple[int, int]:
        """The numbers of the problem's first row, and of the part that holds it."""
        whole = self.setting.whole
        row = int((whole.key == problem.key[0].to(whole.key)).int().argmax())
        return row, ((row + 1) * self.setting.parts - 1) // len(whole)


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
