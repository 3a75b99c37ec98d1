"""Branch and bound on ReLUs: hold one on, hold it off, and prove both halves."""

import heapq
import itertools
import math

import torch
from torch import Tensor

from brinkline.core.rows import indices
from brinkline.proofs.budget import Spent
from brinkline.proofs.refining.climbing import SOFTNESS, Climber, Pace
from brinkline.proofs.refining.dual import Bound, Domains, Relaxation
from brinkline.proofs.refining.leaves import Refute, solve_leaf
from brinkline.proofs.refining.reduced import Objective

_PACE = Pace(10, 0.3, 0.1)
_BATCH_VALUES, _PARENTS = 1 << 16, (16, 128)
_CANDIDATES = 4
_MOST_HELD = 1 << 24  # units times open domains
_PATIENCE = 0.1  # of the budget, before a row may be given up
_OPTIMISM = 1.5


class Branching:
    """For one margin."""

    def __init__(self, climber: Climber, margin: Objective, refute: Refute) -> None:
        self.climber, self.margin, self.refute = climber, margin, refute
        # The lowest bound comes first, with its domain and the unit to split next.
        self.open: list[tuple[float, int, Domains, int]] = []
        self.order = itertools.count()
        self.history: list[tuple[float, float]] = []  # work done here, and the lowest bound

    def proves(self, root: Domains) -> bool:
        domains, inherited = root, torch.full_like(root.side[0], -torch.inf)
        budget, before = self.climber.budget, self.climber.budget.used
        while self._visit(domains, inherited):
            if not self.open:
                return True
            self.history.append((budget.used - before, self.open[0][0]))
            if len(self.open) * len(root.side) > _MOST_HELD or self._is_hopeless():
                raise Spent
            domains, inherited = self._next()
        return False

    def _visit(self, domains: Domains, inherited: Tensor) -> bool:
        """Closes or queues each domain. False if there can be no proof."""
        bound = self.climber.climb(self.margin, domains, _PACE)
        closed = bound.value > 0
        if len(hopeful := indices(closed)):
            closed[hopeful] = self.climber.confirm(self.margin, domains.take(hopeful)) > 0
        if closed.all():
            return True
        if self.refute(bound.point(0).variables[: self.climber.exact.inputs, ~closed]):
            return False
        splits = self._choose(bound).tolist()
        values = bound.value.nan_to_num(-torch.inf).maximum(inherited).tolist()
        is_leaf = (bound.relaxation.open.sum(0) == 0).tolist()
        for at in indices(~closed).tolist():
            domain = domains.take([at])
            if not is_leaf[at]:
                heapq.heappush(self.open, (values[at], next(self.order), domain, splits[at]))
            elif not solve_leaf(self.climber, self.margin, domain, self.refute):
                return False
        return True

    def _next(self) -> tuple[Domains, Tensor]:
        least, most = _PARENTS
        count = min(max(_BATCH_VALUES // len(self.margin.weights), least), most, len(self.open))
        values, _, parents, splits = zip(
            *(heapq.heappop(self.open) for _ in range(count)), strict=True
        )
        side = torch.cat([each.side for each in parents], 1)
        domains = Domains(side, torch.cat([each.free for each in parents], 2))
        return _halves(domains, side.new_tensor(splits, dtype=torch.long)), side.new_tensor(
            values * 2
        )

    def _choose(self, bound: Bound) -> Tensor:
        """Of the ReLUs whose relaxation costs the bound most, the one whose halves start best."""
        point, of = bound.point(SOFTNESS), bound.relaxation
        excess = point.variables[of.problem.inputs :] - point.inputs.relu()
        tie_break = 1e-3 * bound.weights[of.problem.inputs :].abs() * of.above_offset
        cost = _only_open(tie_break - bound.falling * excess, of.open)
        candidates = cost.topk(min(_CANDIDATES, len(cost)), 0).indices
        starts = [
            Relaxation(of.problem, self.margin, _halves(of.domains, units))
            .bound(bound.planes)
            .value
            for units in candidates
        ]
        means = torch.stack(starts).unflatten(1, (2, -1)).mean(1)
        best = _only_open(means, of.open.gather(0, candidates)).argmax(0, keepdim=True)
        return candidates.gather(0, best)[0]

    def _is_hopeless(self) -> bool:
        """Each doubling of the work gains about as much as the last, and mostly less."""
        share, (work, lowest) = self.climber.budget.share_used, self.history[-1]
        earlier = [value for done, value in self.history if 0 < done <= work / 4]
        if share < _PATIENCE or not earlier:
            return False
        work_left = self.climber.budget.used * (1 / share - 1)
        return lowest + _OPTIMISM * (lowest - earlier[-1]) * math.log(1 + work_left / work, 4) < 0


def _only_open(scores: Tensor, is_open: Tensor) -> Tensor:
    return scores.nan_to_num(0).masked_fill(is_open == 0, -torch.inf)


def _halves(domains: Domains, units: Tensor) -> Domains:
    """Each domain with its unit held on, and then each with it held off."""
    sides = [domains.side.scatter(0, units[None], side) for side in (1.0, -1.0)]
    return Domains(torch.cat(sides, 1), domains.free.repeat(1, 1, 2))
