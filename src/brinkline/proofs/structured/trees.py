"""Examples and proofs for a tree ensemble: a bound, then a greedy attack, then a MILP."""

import math
import time
from dataclasses import replace

import numpy as np

from brinkline.proofs.structured.contest import Contest
from brinkline.proofs.structured.program import TOLERANCE, Program
from brinkline.proofs.structured.room import Answer, Question
from brinkline.proofs.structured.spaces import ByColumn, ByProjection

_CHEAP_HALVINGS = 6
_MOST_DOUBLINGS = 40
_MOST_VALUES = 1 << 23  # that a batch holds at once, if each of its rows reaches every leaf


class TreeSolver:
    def __init__(self, space: ByColumn | ByProjection) -> None:
        self.space, self.scores = space, space.scores

    def at_once(self, batch: Question) -> tuple[np.ndarray, np.ndarray]:
        """Per row a floor, from each tree's best leaf within a box, and no point."""
        floors, space = np.full(len(batch.wanted), -1.0), self.space
        if isinstance(space, ByColumn) and batch.room.power == math.inf and not batch.nearest:
            trees = space.splits.trees
            size = max(_MOST_VALUES // trees.value.size, 1)
            for rows in np.split(np.arange(len(floors)), range(size, len(floors), size)):
                part = batch.take(rows)
                row, leaf = space.splits.within(*space.box(part)[1:])
                own = part.wanted.argmin(1)  # any unwanted class that stays ahead will do
                gain = trees.value[leaf] - trees.value[leaf, own[row], None]
                pair = row * len(trees.roots) + trees.tree[leaf]
                starts = np.flatnonzero(np.diff(pair, prepend=-1))
                most = np.maximum.reduceat(gain, starts).reshape(len(rows), len(trees.roots), -1)
                is_behind = most.sum(1) + trees.base < trees.base[own, None] - trees.noise
                floors[rows[(is_behind | ~part.wanted).all(1)]] = batch.radius
        return floors, np.full_like(batch.room.origin, np.nan)

    def answer(self, question: Question) -> Answer:
        rivals = np.flatnonzero(question.wanted)
        if not question.nearest:
            return self._within(question, rivals, solve=True)
        start, end = self.space.span(question)
        start, end = (1, math.floor(end)) if question.room.power == 0 else (max(start, 1e-12), end)
        best = self._first_guess(question, rivals, start, end)
        floors = [self._descend(question, rival, best, start, end) for rival in rivals[:, None]]
        return replace(best, floor=min(floors))

    def _first_guess(
        self, question: Question, rivals: np.ndarray, start: float, end: float
    ) -> Answer:
        """What bounds and greedy attacks say alone."""
        best, failed, halvings = Answer(0), 0.0, 0
        for _ in range(_MOST_DOUBLINGS):
            radius = _next_radius(question, failed, best.size, start, end)
            if (
                halvings == _CHEAP_HALVINGS
                or radius <= failed
                or time.monotonic() > question.deadline
            ):
                break
            found = self._within(replace(question, radius=radius), rivals, solve=False)
            halvings += best.size < math.inf
            best.floor = max(best.floor, found.floor)
            if found.size < math.inf:
                best.points, best.size = found.points, found.size
            else:
                failed = radius
        return best

    def _descend(
        self, question: Question, rival: np.ndarray, best: Answer, start: float, end: float
    ) -> float:
        """Brings `best` down to the rival's closest example, and returns the rival's floor."""
        floor, halve = best.floor, False
        while floor < (radius := question.room.below(best.size)):
            if floor >= end:
                return math.inf
            if halve or best.size == math.inf:
                radius = _next_radius(question, floor, best.size, start, end)
            found = self._within(replace(question, radius=radius), rival, solve=True)
            floor, halve = max(floor, found.floor), not halve
            if found.size < best.size:
                best.points, best.size = found.points, found.size
            elif found.floor < radius or radius > start * 2**_MOST_DOUBLINGS:
                break
        return floor

    def _within(self, question: Question, rivals: np.ndarray, solve: bool) -> Answer:
        leaves, others = self.space.reachable(question), np.flatnonzero(~question.wanted)
        contests = [Contest(self.space.splits.trees, leaves, rival, others) for rival in rivals]
        contests = [contest for contest in contests if not contest.is_hopeless]
        contests.sort(key=lambda contest: -contest.spare.min())
        cost, unsettled = self.space.costs(question, leaves.slots), Answer(-1)
        for contest in contests:
            if (chosen := contest.climb(cost, 1)) is not None:
                found = self.space.enter(question, leaves, chosen)
                if found.size < math.inf and not (solve and question.nearest and cost.any()):
                    return replace(found, floor=-1)
        if not solve:
            return unsettled if contests else Answer(question.radius)
        floor = question.radius
        for contest in contests:
            found = self._by_program(question, contest, cost)
            if found.size < math.inf:
                return found if len(contests) == 1 else replace(found, floor=-1)
            floor = min(floor, found.floor)
        return Answer(floor)

    def _by_program(self, question: Question, contest: Contest, cost: np.ndarray) -> Answer:
        """The program is looser than the truth: a false solution is cut off, and it runs again."""
        program, leaves, slots = Program(), contest.leaves, contest.leaves.slots
        reached, right = contest.write(program)
        ball = self.space.confine(question, slots, program, right)
        # A feature's cost is that of its first slot, plus a step for each cut that it is right of.
        steps = cost[slots.left_of + 1] - cost[slots.left_of]
        least = cost[slots.first].sum()
        if cost.any():
            program.require(1, (0, right, steps), high=1 - least + TOLERANCE)
        by_cost = question.nearest and bool(cost.any())
        objective = (right, steps) if by_cost else (reached, contest.loss.sum(1) / contest.scale)
        best, is_sound = by_cost, True
        while True:
            solution = program.solve(*objective, question.deadline, best)
            if solution.values is None:
                return Answer(question.radius if solution.bound == math.inf and is_sound else -1)
            chosen = leaves.at(slots.position(solution.values[right] > 0.5))
            found = self.space.enter(question, leaves, chosen) if contest.may_win(chosen) else None
            if found is not None and found.size == math.inf:
                is_sound &= found.floor >= question.radius
                program.require(1, (0, reached[chosen], 1), high=chosen.sum() - 1)
                if ball is not None:
                    ball.tighten(solution.values)
            elif found is not None and (contest.wins(chosen) or question.fools(found.points[-1])):
                floor = (
                    _least_size(question, solution.bound + least) if by_cost and is_sound else -1
                )
                return replace(found, floor=floor)
            else:
                program.require(1, (0, reached[contest.better_than(chosen)], 1), low=1)
                best = True  # clear wins before more ties


def _least_size(question: Question, share: float) -> float:
    """The floor that follows from no example costing less than this share of the budget."""
    room = question.room
    budget = max(share - 2 * TOLERANCE, 0) * room.budget(question.radius)
    return math.ceil(budget) - 1 if room.power == 0 else budget ** (1 / room.power)


def _next_radius(question: Question, low: float, high: float, start: float, end: float) -> float:
    """Doubling until there is an example, and halving from then on."""
    radius = min(max(2 * low, start), end) if high == math.inf else (low + high) / 2
    return math.floor(radius) if question.room.power == 0 else radius
