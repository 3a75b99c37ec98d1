"""The default evaluation: diagnose, attack through the remedies, and check that they held."""

from dataclasses import replace

import torch
from torch import Tensor

from brinkline.adapt.eot import FRESH_DRAWS
from brinkline.adapt.explaining import where_output, where_random
from brinkline.adapt.probes import input_symptom, saturated_share
from brinkline.attacks.accepted import accepted
from brinkline.attacks.square import square
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.evaluation.audit import Offer, PlainFigure, plain_figure, remaining_signs
from brinkline.evaluation.chance import ChanceSearch
from brinkline.evaluation.distance import read_plan
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.gradient_check import gradients_mislead, has_flat_rows
from brinkline.evaluation.mending import mend
from brinkline.evaluation.race import race
from brinkline.evaluation.setting import Setting
from brinkline.evaluation.signs import Sign, spread
from brinkline.evaluation.sparse import sparse_race
from brinkline.inputs.outputs import Form

_PROBED_ROWS = 5
_RUGGED = Finding(
    "rugged-loss",
    "Restarts disagreed, so the loss is rugged and the search was widened. "
    "Thorough effort may break a few more rows.",
)


class Adaptive:
    """Attacks one part of the rows after another. The first part is also audited."""

    def __init__(self, setting: Setting, effort: str) -> None:
        self.setting, self.name, self.effort = setting, effort, read_effort(effort)
        self.mended = mend(setting)
        # The first is the one whose gradients must be vouched for.
        self.surrogates, self.misled = list(self.mended.surrogates), self.mended.is_rough
        if setting.given is not None:
            self.surrogates.insert(0 if setting.given.is_exact else 1, setting.given.model)
            self.misled &= not setting.given.is_exact
        self.blind = _without_detector(setting, self.mended.innermost or self.surrogates[0])
        self.chances: list[tuple[Tensor, Tensor]] = []
        self.rugged, self.saturated = False, 0.0
        self.signs: list[Sign] = []
        self.plain: PlainFigure | None = None

    def attack(self, judge: Judge) -> None:
        attack = self._attack_random if self.setting.is_random else self._attack
        clean, robust = attack(judge)
        self.chances.append((clean.cpu(), robust.cpu()))

    def _attack(self, judge: Judge) -> tuple[Tensor, Tensor]:
        problem = judge.problem
        scores = judge.submit_clean()
        right = (scores.argmax(1) == problem.goal.label) & ~scores.isnan().any(1)
        if not self.chances and self.setting.logits.reader.form is Form.LOGITS:
            self.saturated = saturated_share(scores)
        if problem.threat.eps is not None and problem.threat.eps.any():
            for surrogate in reversed(self.surrogates):
                judge.problem = replace(problem, surrogate=surrogate)
                failed = self._search(judge)
            if self.blind is not None:
                self._seek_accepted_errors(judge, self.blind)
            self.misled |= failed and len(judge.standing()) > 0
            self._audit(judge.problem, right, right & ~judge.success, judge.submit)
            if self.misled and not problem.threat.norm.sparse:
                square(judge, queries=self.effort.queries)
        return right, right & ~judge.success

    def _search(self, judge: Judge) -> bool:
        """Says whether the gradients failed."""
        if judge.problem.threat.norm.sparse:
            sparse_race(judge, read_plan(self.name))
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
            # Errors made with confidence, as if there were no detector, often pass it.
            accepted(judge, candidates=self.effort.width // 3)
            judge.problem = problem
            accepted(judge, candidates=self.effort.width, restarts=self.effort.draws)
        judge.problem = problem

    def _attack_random(self, judge: Judge) -> tuple[Tensor, Tensor]:
        problem = judge.problem = replace(judge.problem, surrogate=self.surrogates[0])
        search = ChanceSearch(problem, self.setting.single_draw, self.effort)
        if problem.threat.eps is not None and problem.threat.eps.any():
            for surrogate in filter(None, (*self.surrogates, self.blind)):
                search.descend(surrogate)
            self.misled |= has_flat_rows(judge)
            self._audit(problem, search.clean, search.chance, search.offer)
            if self.misled and not problem.threat.norm.sparse:
                search.query()
        return search.clean, search.settle(judge)

    def _audit(self, problem: Problem, clean: Tensor, robust: Tensor, offer: Offer) -> None:
        if self.chances:
            return
        adapted = bool(self.mended.done or self.saturated or self.setting.is_random)
        if adapted:
            self.plain = plain_figure(problem, self._own(), clean, offer)
        suspect = adapted or self.misled or self.mended.seen
        # With no row standing, no figure can be too high.
        if self.effort.checks.always or (suspect and (robust > 0.5).any()):
            self.signs = remaining_signs(problem, clean, robust, self.effort.checks, offer)
            self.misled |= any(sign.shows for sign in self.signs)

    def _own(self) -> Model:
        plain = self.setting.whole.surrogate
        return replace(plain, forward=self.setting.logits)

    def findings(self) -> list[Finding]:
        setting, mended, moved = self.setting, self.mended, self._moved()
        probed = setting.part(spread(setting.whole.all_rows(), _PROBED_ROWS))
        findings = []
        if mended.done:
            findings.append(Finding("masked-gradient", f"{mended.seen} {mended.done}{moved}"))
        elif self.saturated:
            message = (
                f"Vanishing gradient in {where_output(setting.logits, probed.x)}: the logits are "
                f"so large that on {self.saturated:.0%} of the rows their softmax is one-hot, and "
                "the cross-entropy has no gradient. The search attacked their margins."
            )
            findings.append(Finding("masked-gradient", message + moved))
        if setting.is_random:
            message = (
                f"Stochastic gradient in {where_random(setting.logits, probed.x)}: its output is "
                "random. The search averaged over draws (EOT), and each accuracy is the mean "
                f"chance of a right answer over up to {FRESH_DRAWS} fresh draws."
            )
            findings.append(Finding("random-model", message + ("" if findings else moved)))
        if self.misled and any((robust > 0).any() for _, robust in self.chances):
            seen = "" if mended.done else mended.seen
            seen = seen or ("" if findings else input_symptom(self._own(), probed.x, probed.goal))
            shown = "".join(f" {s.name}: {s.evidence}." for s in self.signs if s.shows)
            message = (
                f"{seen} Signs of masked gradients remain, and no remedy removed them.{shown} "
                "The true accuracy under attack may be much lower."
            )
            findings.append(Finding("masked-gradient", message.strip(), casts_doubt=True))
        elif self.signs:
            message = "On a sample of the rows, the search showed none of the five warning signs."
            findings.append(Finding("checks-passed", message))
        return findings + [_RUGGED] * (self.rugged and not self.misled)

    def _moved(self) -> str:
        if self.plain is None:
            return ""
        rows, after = self.plain.rows.cpu(), self.chances[0][1].float()
        sample = "" if len(rows) == len(self.setting.whole) else f"On {len(rows)} of the rows, a"
        return (
            f" {sample or 'A'}ccuracy under attack moved from {self.plain.chance.mean():.1%}, "
            f"which plain PGD leaves, to {after[rows].mean():.1%}."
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
