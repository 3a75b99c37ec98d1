"""Where a model has an exact answer, the searches get only the rows that it leaves open."""

from collections.abc import Callable

import torch
from torch import Tensor

from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.evaluation import curve
from brinkline.evaluation.preparing.setting import Setting
from brinkline.proofs.structured.exact import Exact, exact_solver

SECONDS = {"quick": 1.0, "standard": 10.0, "thorough": 100.0}  # a row, by effort
_CURVE_SHARE = 0.01  # of those, for each point of the curve
_PART_ROWS, _MOST_PARTS = 64, 64  # so that a slow solver's work is kept and shared out
_PART_VALUES = 1 << 17  # for a closed form, whose parts cost little but their overhead

Search = Callable[[Judge], object]


class ExactFirst:
    """Each method does all of the work on one part of the rows."""

    def __init__(self, setting: Setting, solver: Exact, seconds: float) -> None:
        self.setting, self.solver, self.seconds = setting, solver, seconds

    @classmethod
    def of(cls, setting: Setting, seconds: float) -> "ExactFirst | None":
        may_look = setting.access == "gradients" and not setting.is_random
        solver = exact_solver(setting.classifier) if may_look else None
        if solver is None:
            return None
        whole = setting.whole
        if solver.is_slow:
            setting.split_finer(_PART_ROWS, _MOST_PARTS)
        elif solver.has_closed_form(whole) and not setting.options.get("batch_size"):
            setting.parts = min(setting.parts, -(-whole.x.numel() // _PART_VALUES))
            whole.model.meter.batch_size = -(-len(whole) // setting.parts)
        return cls(setting, solver, seconds)

    def bracket(self, judge: Judge, search: Search | None = None) -> dict[str, Tensor]:
        judge.submit_clean()
        with judge.stage("exact"):
            proved = self.solver.settle(judge, self.seconds)
        self._search_rest(judge, ~proved & ~judge.success, search)
        right = judge.clean_answer == judge.problem.goal.label
        robust = right & ~judge.success
        # A right row meets its goal only if the target is its own label, which is no break.
        proved |= judge.distance == 0
        return {
            "clean_chance": right.float(),
            "robust_chance": robust.float(),
            "proved": proved & right,
        }

    def distances(self, judge: Judge, search: Search) -> dict[str, Tensor]:
        judge.submit_clean()
        with judge.stage("exact"):
            exact = self.solver.closest(judge, self.seconds)
        self._search_rest(judge, ~exact, search)
        return {"exact": exact}

    def fooled_at(self, judge: Judge, rows_in_all: int) -> Tensor:
        """As `curve.fooled_at`."""
        problem, threat = judge.problem, judge.problem.threat
        if not self.solver.has_closed_form(problem):
            return curve.fooled_at(judge, rows_in_all, self._break_quickly)
        size = threat.norm.size(threat.relative(judge.adversarial - problem.x))
        shares = size.new_tensor([*curve.SHARES, 1])
        return shares[torch.bucketize(size, shares[:-1])].where(size > 0, torch.nan)

    def _break_quickly(self, judge: Judge) -> None:
        self.solver.attack(judge, _CURVE_SHARE * self.seconds)

    def _search_rest(self, judge: Judge, is_open: Tensor, search: Search | None) -> None:
        if not is_open.any():
            return
        message = (
            f"The exact solver left some rows open, with {self.seconds:g} s for each. They count "
            "as neither proved nor exact" + (", and were attacked as usual." if search else ".")
        )
        self.setting.findings.append(Finding("not-exact", message))
        if search is not None:
            search_among(judge, is_open, search)


def search_among(judge: Judge, is_open: Tensor, search: Search) -> None:
    """Runs `search` on just those rows, and hands what it finds to `judge`."""
    if is_open.any():
        rows = indices(is_open)
        rest = Judge(judge.problem.take(rows))
        search(rest)
        judge.stages += rest.stages
        judge.submit(rows[rest.success], rest.adversarial[rest.success])
