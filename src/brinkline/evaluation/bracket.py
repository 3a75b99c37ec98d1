"""Both ends of the bracket, on one part of the rows: attack, and prove what is left standing."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.evaluation.curve import fooled_at
from brinkline.evaluation.exact_first import SECONDS, ExactFirst, search_among
from brinkline.evaluation.masking.adaptive import Adaptive
from brinkline.evaluation.masking.evidence import REASSURING
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.proving import Prover, tally
from brinkline.evaluation.racing.scouting import glance
from brinkline.evaluation.running.solved import Solved
from brinkline.proofs.plan import Method, Plan

_ABOUT_ATTACKS = ("masked-gradient", "query-attack")


class Bracket:
    """Without a `plan`, nothing is proved.

    A network is attacked first: a broken row needs no proof, and no row is spared on a proof's
    word. An exact solver is the quickest attack as well, and so goes before the others.
    """

    def __init__(self, setting: Setting, effort: str, plan: Plan | None) -> None:
        self.setting, self.plan = setting, plan
        self.attack = Adaptive(setting, effort).attack
        has_clock = plan is not None and math.isfinite(plan.seconds)
        self.exact = ExactFirst.of(setting, plan.seconds if plan and has_clock else SECONDS[effort])
        self.prover = Prover(setting, plan) if plan and not self.exact else None
        self.proves = plan is not None and not (self.prover and self.prover.reason)

    def attack_first(self, judge: Judge) -> dict[str, Tensor]:
        setting = self.setting
        if self.exact:
            columns = self._exactly(judge, self.exact)
        else:
            clean, robust = self.attack(judge)
            columns = {"clean_chance": clean, "robust_chance": robust}
        if self.prover and self.proves:
            columns["proof"] = self.prover.prove(judge)
            columns["robust_chance"] = columns["robust_chance"] & ~judge.success
        is_plain = setting.access == "gradients" and not setting.is_random
        if self.plan and is_plain and not judge.problem.threat.norm.sparse:
            curve = self.exact.fooled_at if self.exact else fooled_at
            with judge.stage("smaller radii"):
                columns["fooled_at"] = curve(judge, len(setting.whole))
        return columns

    def prove_first(self, judge: Judge) -> dict[str, Tensor]:
        """After a glance for easy breaks, only rows that CROWN leaves open are attacked."""
        if self.exact:
            return self._exactly(judge, self.exact)
        if not self.proves:
            return self.attack_first(judge)
        assert self.prover
        with judge.stage("first steps"):
            judge.submit_clean()
            glance(judge)
        proof = self.prover.prove(judge, lambda is_open: search_among(judge, is_open, self.attack))
        right = judge.clean_answer == judge.problem.goal.label
        return {"clean_chance": right, "robust_chance": right & ~judge.success, "proof": proof}

    def _exactly(self, judge: Judge, exact: ExactFirst) -> dict[str, Tensor]:
        columns = exact.bracket(judge, self.attack)
        columns["proof"] = columns.pop("proved") * Method.EXACT
        return columns

    def fields(self, solved: Solved) -> dict[str, Any]:
        """Those of a `Result`."""
        fields, goal = solved.fields(), solved.setting.whole.goal
        distance = fields["distance"]
        clean = solved.column("clean_chance", solved.presumed_right().float())
        robust = solved.column("robust_chance", clean * distance.isinf())
        # Reaching a target that is the row's own label is no break.
        own_target = goal.wanted.gather(1, goal.label[:, None]).squeeze(1)
        findings = fields["findings"] + ([] if self.prover is None else self.prover.findings)
        if any(found.casts_doubt and found.kind == "masked-gradient" for found in findings):
            findings = [found for found in findings if found.kind not in REASSURING]
        if self.proves:
            methods = solved.column("proof", torch.full_like(goal.label, Method.NONE))
            fields["proved"], fields["details"]["proofs"] = methods > Method.NONE, tally(methods)
            if torch.equal(fields["proved"], robust > 0.5):  # no stronger attack could do more
                findings = [
                    replace(found, casts_doubt=False) if found.kind in _ABOUT_ATTACKS else found
                    for found in findings
                ]
        return fields | {
            "distance": distance.masked_fill(own_target & (distance == 0), torch.inf),
            "findings": findings,
            "clean_chance": clean,
            "robust_chance": torch.where(own_target, clean, robust),
            "fooled_at": solved.column("fooled_at", torch.full_like(clean, torch.nan)),
        }
