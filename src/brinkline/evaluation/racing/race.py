"""Spend the budget where a break is within reach.

After scouting, three searches take turns. Each has a *reach*: how much of a gap it has lately been
seen to close, as a share of all that has been closed. It runs only on pairs within that reach, and
gets a part of the budget to match. On a smooth loss all searches agree, their reach collapses and
the race is soon over. On a rugged one they disagree, and the race widens: a larger budget, more
varied restarts, and a reach that no longer fades away.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.rows import indices, lowest_in_group, rank_in_group
from brinkline.evaluation.effort import Effort
from brinkline.evaluation.racing.field import SAFETY, Field, reach_shown
from brinkline.evaluation.racing.query_check import queries_beat_gradients
from brinkline.evaluation.racing.scouting import scout
from brinkline.evaluation.racing.searches import PILOT, Maker, polish, restart, square
from brinkline.search.loop import run
from brinkline.search.rule import Jobs, Rule

_PILOT_ROWS = 8
_FADING = 0.6  # one quiet turn lowers a reach by this factor at most
_SMOOTH, _RUGGED = 0.2, 0.5  # the reaches between which the race widens to its full size
_BEND_ALLOWANCE = 0.05  # a smooth loss bends by up to this much more than it surprises a restart
_NARROWEST_REACH = 0.02  # of a descent
_RESTART_CLAIM = 0.5  # on the budget, beside the reaches of the other two searches
_SURE_ROUNDS = 3  # of restarts, on pairs within that reach
_MOST_REPEATS = 4  # of one pair in one turn
_NOTABLE_GAIN = 0.01
_FIRST_SCATTER, _LEAST_SCATTER = 0.03, 0.01
_FEWEST_REPEATS = 4  # that tell the scatter


@dataclass
class _Search:
    name: str
    rule: Maker
    steps: tuple[int, ...]  # by round; the last holds for all later rounds
    resumes: bool  # from the pair's best point
    tries: Tensor  # per pair; for a search that resumes, since that point last moved
    reach: float = 0.0
    retired: bool = False


@dataclass(frozen=True)
class Lessons:
    """What a race learned about the model."""

    rugged: bool = False
    gradients_failed: bool = False


def race(judge: Judge, effort: Effort) -> Lessons:
    with judge.stage("scouting"):
        field, bend = scout(judge, effort.width)
    return _Race(judge, field, effort).run(bend) if len(field) else Lessons()


class _Race:
    def __init__(self, judge: Judge, field: Field, effort: Effort) -> None:
        self.judge, self.field, self.effort = judge, field, effort
        self.scale, self.stalled = field.progress()
        self.turns = 0
        self.widening = 0.0  # from 0 on a smooth loss to 1 on a rugged one
        self.scatter = _FIRST_SCATTER  # how far apart the restarts of one pair end
        tries = field.gap.new_zeros(3, len(field))
        self.restart = _Search("restarts", restart, (20, 30, 45, 60), False, tries[0])
        self.polish = _Search("further descents", polish, (20, 35, 60), True, tries[1])
        self.square = _Search("Square", square, (24, 48, 100, 200, 400), True, tries[2])

    def run(self, bend: float) -> Lessons:
        pilot = self._pilot()
        self._turn(self.restart, PILOT, pilot)
        # On a smooth loss the first step does most, and leaves little for a restart to break.
        fallen = int(self.judge.success[self.field.row[pilot]].sum())
        self._widen(max((fallen - 1) / max(len(pilot), _PILOT_ROWS), bend - _BEND_ALLOWANCE))
        with self.judge.stage("Square"):
            standing = self.field.take(pilot).standing(self.judge)
            gradients_failed = queries_beat_gradients(self.judge, standing, self.widening > 0.5)
        self.square.reach = 0.25 * self.widening
        self.polish.reach = min(self.restart.reach, _SMOOTH)
        resumers, owed = (self.polish, self.square), 0.0
        for round_ in range(self.effort.rounds):
            # Restarts get whatever the other two left unspent.
            self._take_turn(self.restart, round_, self._passes_for(round_) - owed)
            claims = _RESTART_CLAIM + sum(search.reach for search in resumers)
            passes = self._passes_for(round_ + 1) / claims
            owed = sum(self._take_turn(s, round_, s.reach * passes) for s in resumers)
        return Lessons(self.widening > 0.5, gradients_failed)

    def _passes_for(self, round_: int) -> float:
        # A few rows cannot borrow from many hopeless ones, so they get some extra.
        rows = len(self.judge.standing()) + 1 + _PILOT_ROWS * self.widening
        budget = rows * self._between(self.effort.smooth_passes, self.effort.rugged_passes)
        return budget * (2 if round_ == 0 else 1) / (self.effort.rounds + 1)

    def _between(self, smooth: float, rugged: float) -> float:
        return smooth + self.widening * (rugged - smooth)

    def _distance(self) -> Tensor:
        broken = self.judge.success[self.field.row]
        return (self.field.gap / self.scale).masked_fill(broken, torch.inf)

    def _pilot(self) -> Tensor:
        """The best pair of a few rows, from the nearest row to the farthest."""
        distance = self._distance()
        leaders = indices((self.field.rank_in_row() == 0) & distance.isfinite())
        leaders = leaders[distance[leaders].argsort(stable=True)]
        return leaders[:: max(2, -(-len(leaders) // _PILOT_ROWS))]

    def _take_turn(self, search: _Search, round_: int, passes: float) -> float:
        """Returns the passes that it took, at most."""
        if search.retired or search.reach == 0:
            return 0
        steps = search.steps[min(round_, len(search.steps) - 1)]
        rule = search.rule(steps, self.judge.problem.threat.norm, self.widening)
        price = steps * (1 + rule.uses_gradient)
        ranked = self._worth_resuming(search) if search.resumes else self._worth_restarting()
        pairs, standing = ranked[: max(1, round(passes / price))], len(self.judge.standing())
        self._turn(search, rule, pairs)
        won = len(self.judge.standing()) < standing
        restarts_agree = not self.widening and self.scatter == _LEAST_SCATTER
        may_retire = search.resumes or round_ + 1 >= _SURE_ROUNDS - restarts_agree
        search.retired = may_retire and not won and search.reach < self.effort.least_reach
        return price * len(pairs)

    def _reach_by_pair(self, search: _Search) -> Tensor:
        return torch.where(self.restart.tries > 0, self._reach_again(search), search.reach)

    def _reach_again(self, search: _Search) -> float:
        """A first restart gains over scouting. Later searches gain only what restarts differ by."""
        return search.reach if self.widening else min(search.reach, self.scatter)

    def _worth_resuming(self, search: _Search) -> Tensor:
        distance, rank = self._distance(), self.field.rank_in_row()
        fresh = search.tries <= (_MOST_REPEATS * self.widening if search is self.polish else 0)
        near = distance <= SAFETY * self._reach_by_pair(search)
        pairs = indices(fresh & (rank < self._between(2, 4)) & near)
        remoteness = (distance[pairs] + search.reach / 10) * (1 + search.tries[pairs])
        return pairs[remoteness.argsort(stable=True)]

    def _worth_restarting(self) -> Tensor:
        """Pairs, the most promising first. A near pair comes up several times."""
        field, reach, tries = self.field, self.restart.reach, self.restart.tries
        distance, rank = self._distance(), field.rank_in_row()
        # Where scouting got nowhere, or the loss is rugged, its gaps say little.
        nearest = lowest_in_group(field.row, distance)
        doubt = 0.75 * self.widening / (1 + tries).sqrt()
        distance = torch.where(distance.isfinite(), distance.lerp(nearest, doubt), distance)
        unexplored = (
            (tries == 0)
            & distance.isfinite()
            & (rank == 0)
            & (self.stalled | (self.widening > 0.5))
        )
        distance = torch.where(unexplored, distance.clamp_max(min(reach, _RUGGED) / 2), distance)
        pairs = indices(distance <= SAFETY * self._reach_by_pair(self.restart))
        repeat = torch.arange(_MOST_REPEATS, device=pairs.device)
        remoteness = (distance[pairs] + min(reach, _RUGGED) / 10) * (1 + rank[pairs]).sqrt()
        order = (
            (remoteness[:, None] * (tries[pairs, None] + 1 + repeat)).flatten().argsort(stable=True)
        )
        near_enough = distance[pairs, None] * 2**repeat <= SAFETY * self._reach_again(self.restart)
        near_enough[:, 0] = True
        return pairs[order[near_enough.flatten()[order]] // _MOST_REPEATS]

    def _turn(self, search: _Search, rule: Rule[Any], pairs: Tensor) -> None:
        """Run the search on the pairs, which may repeat, and learn from what it gains."""
        if len(pairs) == 0:
            return
        judge, field = self.judge, self.field
        rows = field.row[pairs]
        attempt = self.turns << 32 | torch.arange(len(pairs), device=pairs.device)
        start = field.point[pairs] if search.resumes else None
        jobs = Jobs.on(judge.problem, rows, field.aim[pairs], attempt, start)
        with judge.stage(search.name):
            outcome = run(rule, judge, jobs)
        self.turns += 1
        fell = judge.success[rows]
        closed = field.closed_by(pairs, outcome, fell)
        self.scale = field.progress()[0]
        gain = closed.clamp_min(0) / self.scale[pairs]
        if search is self.restart:
            self._note_scatter(pairs, outcome.score, gain, fell)
        self._learn(search, pairs, gain, fell)

    def _note_scatter(self, pairs: Tensor, score: Tensor, gain: Tensor, fell: Tensor) -> None:
        behind = (score - lowest_in_group(pairs, score)) / self.scale[pairs]
        is_repeat = (rank_in_group(pairs, score) > 0) & ~fell
        seen = torch.cat([behind[is_repeat], gain[self.restart.tries[pairs] > 0]])
        if len(seen) >= _FEWEST_REPEATS:
            self.scatter = max(float(seen.max()), _LEAST_SCATTER)

    def _learn(self, search: _Search, pairs: Tensor, gain: Tensor, fell: Tensor) -> None:
        search.tries.index_add_(0, pairs, torch.ones_like(gain))
        for resumer in (self.polish, self.square):
            resumer.tries[pairs[gain > _NOTABLE_GAIN]] = 0
        seen = reach_shown(gain, fell)
        search.reach = max(seen, _FADING * min(search.reach, _RUGGED))
        self._widen(seen)

    def _widen(self, surprise: float) -> None:
        self.widening = min(max(self.widening, (surprise - _SMOOTH) / (_RUGGED - _SMOOTH)), 1)
        self.restart.reach = max(self.restart.reach, self._between(_NARROWEST_REACH, 2.0))
        self.polish.reach = max(self.polish.reach, self._between(_NARROWEST_REACH, 0.25))
