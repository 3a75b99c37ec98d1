"""For a row that CROWN left open: optimised slopes, then cuts, then branching."""

from functools import partial

from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.proofs.bounding.bounds import Bounds
from brinkline.proofs.bounding.margins import Margins
from brinkline.proofs.plan import Method
from brinkline.proofs.refining.branching import Branching
from brinkline.proofs.refining.climbing import Climber, Pace, tightened
from brinkline.proofs.refining.dual import BLEND, Domains
from brinkline.proofs.refining.reduced import Objective, Reduced, can_reduce, reduce

_SLOPES, _RANGES, _CUTS = Pace(15, 0.4), Pace(8, 0.4), Pace(40, 0.2, 0.4)
_FEW_UNITS, _MANY_UNITS = 100, 600  # in a layer whose ranges are tightened early, and late


class Refiner:
    def __init__(self, judge: Judge, row: Tensor, bounds: Bounds, strongest: Method) -> None:
        self.judge, self.row, self.bounds, self.strongest = judge, row, bounds, strongest
        self.budget = bounds.budget

    def prove(self, margins: Margins) -> Method:
        spare, defenders = margins.spare[0].max(0)
        rivals = indices(~(spare > 0))
        pairs = defenders[rivals] * len(spare) + rivals
        if len(pairs) == 0:
            return Method.CROWN
        if not can_reduce(self.bounds):
            return Method.NONE
        problem, objective = reduce(
            self.bounds, margins.forms(pairs[None], self.bounds.graph.nodes[-1].size)
        )
        objective.bias -= margins.allowance.flatten()[pairs]
        problem = tightened(problem, self.budget, _RANGES, _FEW_UNITS)
        climber, domains = Climber(problem, self.budget), Domains.whole(problem, len(pairs))
        worst = climber.climb(objective, domains, _SLOPES).point(0).variables[: problem.inputs]
        lowest = climber.confirm(objective, domains)
        if (lowest > 0).all():
            return Method.SLOPES
        if self._refute(problem, objective, worst) or self.strongest < Method.CUTS:
            return Method.NONE
        return self._one_by_one(problem, objective, domains, lowest)

    def _one_by_one(
        self, problem: Reduced, objective: Objective, domains: Domains, lowest: Tensor
    ) -> Method:
        """The hardest margin comes first, since a row that fails there needs no more work."""
        method, is_tight = Method.CUTS, False
        unproved = indices(~(lowest > 0))  # NaN too, which sorts after the proved ones
        for at in unproved[lowest[unproved].argsort()].tolist():
            margin, root = objective.take([at]), domains.take([at])
            # Cuts are made for a box, and an L2 ball is a speck in its box.
            climber = Climber(problem, self.budget, with_cuts=problem.reach.eps is None)
            root.free[BLEND] = 0.5
            climber.climb(margin, root, _CUTS)
            if climber.confirm(margin, root) > 0:
                continue
            if self.strongest < Method.BRANCHING:
                return Method.NONE
            if not is_tight:
                problem, is_tight = tightened(problem, self.budget, _RANGES, _MANY_UNITS), True
                climber = climber.on(problem)
            method, refute = Method.BRANCHING, partial(self._refute, problem, objective)
            if not Branching(climber, margin, refute).proves(root):
                return Method.NONE
        return method

    def _refute(self, problem: Reduced, objective: Objective, changes: Tensor) -> bool:
        """Whether the judge breaks the row with one of these."""
        margins = (
            objective.weights.T @ problem.variables(changes.double()) + objective.bias[:, None]
        )
        suspects = changes[:, margins.amin(0) <= 0].T
        origin = self.judge.problem.x[self.row]
        points = origin + suspects.unflatten(1, origin.shape[1:]).to(origin)
        return bool(self.judge.submit(self.row.expand(len(points)), points).any())
