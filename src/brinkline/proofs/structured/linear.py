"""Examples and proofs for a linear model: a closed form for all rows, then the rest one by one."""

import math
from dataclasses import replace

import numpy as np

from brinkline.inputs.estimators.pipeline import Preparation
from brinkline.inputs.estimators.structure import Linear
from brinkline.proofs.structured.polytope import DEPTHS, Affine, enter
from brinkline.proofs.structured.room import COVER, Answer, Question

_ROUNDING = 1e-11  # of the terms of a sum: far more than float64 loses on the way
_FAR = 1e150  # stands in for a missing bound, where 0 times inf would be NaN


class LinearScores:
    """A linear map after an affine preparation, as a function of the row."""

    def __init__(self, linear: Linear, preparation: Preparation) -> None:
        self.linear, self.sizes = linear, abs(linear.weight)
        if preparation.steps:
            self.pulls = np.ascontiguousarray(linear.weight @ preparation.slope.T)
            self.terms = self.sizes @ abs(preparation.slope.T)
        else:
            self.pulls = linear.weight / preparation.std
            self.terms = abs(self.pulls)

    def at(self, question: Question) -> Affine:
        x, z = question.room.origin, question.prepared
        terms = abs(x) @ self.terms.T + abs(z) @ self.sizes.T + abs(self.linear.bias)
        return Affine(self.pulls, self.linear.scores(z), _ROUNDING * terms + 1e-300)


class LinearSolver:
    def __init__(self, linear: Linear, preparation: Preparation) -> None:
        self.map = LinearScores(linear, preparation)

    def scores(self, batch: Question) -> np.ndarray:
        return self.map.linear.scores(batch.prepared)

    def at_once(self, batch: Question) -> tuple[np.ndarray, np.ndarray]:
        """Per row a floor, and the closest point where a wanted class overtakes the leading one.

        Without a target or a grid, that is the whole answer. NaN stands for no point.
        """
        rooms, scores = batch.room.within(batch.radius), self.map.at(batch)
        leader, floors = _rough_floors(replace(batch, room=rooms), scores)
        points, untried = np.full_like(rooms.origin, np.nan), floors.copy()
        limit = np.full(len(points), batch.radius)
        while len(rows := np.flatnonzero(untried.min(1) < limit)):
            room, own, rival = rooms.take(rows), leader[rows], untried[rows].argmin(1)
            gap = scores.at_row[rows, own] - scores.at_row[rows, rival]
            noise = scores.noise[rows, own] + scores.noise[rows, rival]
            needs = gap - noise, gap + DEPTHS[batch.nearest] * noise
            least, change = room.smallest(scores.pulls[rival] - scores.pulls[own], needs)
            floors[rows, rival], untried[rows, rival] = room.floor(least), np.inf
            point = room.moved(change)
            size = room.size(point - room.origin)
            closer = size <= limit[rows]
            points[rows[closer]] = point[closer]
            limit[rows[closer]] = room.below(size[closer])
        return floors.min(1).clip(None, batch.radius), points

    def answer(self, question: Question) -> Answer:
        scores, room = self.map.at(question), question.room
        others, total = np.flatnonzero(~question.wanted), Answer(question.radius)
        alone = question.take(np.newaxis)  # a batch of one
        alone = replace(alone, room=alone.room.within(question.radius))
        (floors,) = _rough_floors(alone, self.map.at(alone))[1]
        for rival in floors.argsort():
            radius = min(question.radius, room.below(total.size))
            if floors[rival] >= radius:
                total.floor = min(total.floor, floors[rival])
                break
            found = enter(replace(question, radius=radius), scores.leads(rival, others))
            total.floor, total.size = min(total.floor, found.floor), min(total.size, found.size)
            total.points += found.points
            if not question.nearest and total.size < math.inf:
                break
        return total


def _rough_floors(batch: Question, scores: Affine) -> tuple[np.ndarray, np.ndarray]:
    """Each row's leading unwanted class, and per class a floor from the box or the ball alone."""
    box = batch.room
    rise, fall = (box.high - box.origin).clip(0, _FAR), (box.origin - box.low).clip(0, _FAR)
    leader = np.where(batch.wanted, -np.inf, scores.at_row).argmax(1)
    floors = np.empty_like(scores.at_row)
    for one in np.unique(leader):
        rows, pulls = leader == one, scores.pulls - scores.pulls[one]
        at_row, noise = scores.at_row[rows], scores.noise[rows]
        gap = (at_row - noise)[:, one, None] - (at_row + noise)
        gain = rise[rows] @ pulls.clip(0).T - fall[rows] @ pulls.clip(None, 0).T
        with np.errstate(over="ignore"):
            size = gap / (COVER * box.slopes(pulls).clip(1e-300)) if box.power else 0
        floors[rows] = np.where(COVER * gain < gap, np.inf, np.where(gap > 0, size, -1))
    return leader, np.where(batch.wanted, floors, np.inf)
