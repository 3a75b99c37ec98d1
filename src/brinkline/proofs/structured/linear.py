"""The smallest change that meets several linear conditions, and so fools a linear model."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy  # its subpackages load on first use

from brinkline.inputs.estimators.pipeline import Preparation
from brinkline.inputs.estimators.structure import Linear
from brinkline.proofs.structured.program import TOLERANCE, Ball, Program
from brinkline.proofs.structured.room import COVER, Answer, Question, Room

_ROUNDING = 1e-11  # of the terms of a sum: far more than float64 loses on the way
# How far past the boundary an example goes, in that unit. The first survives float32.
_DEPTHS = (1e5, 1e3, 2)
_FAR = 1e150  # stands in for a missing bound, where 0 times inf would be NaN


@dataclass(frozen=True)
class Affine:
    """Values that move in step with the row: `at_row` + `pulls` @ change."""

    pulls: np.ndarray
    at_row: np.ndarray
    noise: np.ndarray  # what rounding may add to each

    def __getitem__(self, chosen: np.ndarray) -> "Affine":
        return Affine(self.pulls[chosen], self.at_row[chosen], self.noise[chosen])

    def leads(self, rival: int, others: np.ndarray) -> "Affine":
        own, theirs = self[np.array([rival])], self[others]
        return Affine(
            own.pulls - theirs.pulls, own.at_row - theirs.at_row, own.noise + theirs.noise
        )


class LinearScores:
    """A linear map after an affine preparation, as a function of the row."""

    def __init__(self, linear: Linear, preparation: Preparation) -> None:
        self.linear = linear
        self.pulls = np.ascontiguousarray((preparation.slope @ linear.weight.T).T)
        self.terms = abs(preparation.slope) @ abs(linear.weight.T), abs(linear.weight.T)

    def at(self, question: Question) -> Affine:
        return self._at(question.room.origin, question.prepared)

    def _at(self, x: np.ndarray, z: np.ndarray) -> Affine:
        terms = abs(x) @ self.terms[0] + abs(z) @ self.terms[1] + abs(self.linear.bias)
        return Affine(self.pulls, self.linear.scores(z), _ROUNDING * terms + 1e-300)

    def out_of_reach(
        self, rooms: Room, prepared: np.ndarray, wanted: np.ndarray, radius: float
    ) -> np.ndarray:
        """For many rows at once: the box alone, or the ball alone, keeps one class in the lead."""
        scores, box = self._at(rooms.origin, prepared), rooms.within(radius)
        rise, fall = (box.high - box.origin).clip(0, _FAR), (box.origin - box.low).clip(0, _FAR)
        leader = np.where(wanted, -np.inf, scores.at_row).argmax(1)
        most = scores.at_row + scores.noise
        for one in np.unique(leader):
            rows, pulls = leader == one, self.pulls - self.pulls[one]
            gain = rise[rows] @ pulls.clip(0).T - fall[rows] @ pulls.clip(None, 0).T
            if rooms.power and radius < math.inf:
                gain = np.minimum(gain, radius * rooms.slopes(pulls))
            most[rows] += COVER * gain - (scores.at_row - scores.noise)[rows, one, None]
        return ((most < 0) | ~wanted).all(1)  # type: ignore[no-any-return]

    def answer(self, question: Question) -> Answer:
        """Taking the scores as those of the classes."""
        scores, room = self.at(question), question.room.within(question.radius)
        others = np.flatnonzero(~question.wanted)
        leader = others[scores.at_row[others].argmax()]
        rivals = np.flatnonzero(question.wanted)
        behind = scores.leads(leader, rivals)
        gap = behind.at_row - behind.noise
        within_reach = room.most_gain(-behind.pulls, question.radius) >= gap
        distance = gap / room.slopes(behind.pulls).clip(1e-300)
        total = Answer(question.radius)
        for place in np.flatnonzero(within_reach)[np.argsort(distance[within_reach])]:
            if room.power and distance[place] > total.size:
                break
            radius = min(question.radius, room.below(total.size))
            found = enter(replace(question, radius=radius), scores.leads(rivals[place], others))
            total.floor, total.size = min(total.floor, found.floor), min(total.size, found.size)
            total.points += found.points
            if not question.nearest and total.size < math.inf:
                break
        return total


def enter(question: Question, conditions: Affine) -> Answer:
    """Into the set where every condition is above zero. A floor holds for its boundary too."""
    room = question.room.within(question.radius)
    need = -conditions.at_row - conditions.noise
    floors = [_floor(room, *each) for each in zip(conditions.pulls, need, strict=True)]
    hardest = int(np.argmax(floors))
    answer = Answer(floors[hardest])
    is_continuous = not room.levels[room.low < room.high].any()
    weights = np.eye(len(need))[hardest]
    if not answer.is_settled(question):
        _cross(question, room, conditions, weights, answer)
    if answer.is_settled(question):
        return answer
    if is_continuous and len(need) == 1:
        change = room.smallest(conditions.pulls[0], -conditions.at_row[0] - conditions.noise[0])
        if change is not None:
            answer.offer_tie(room.moved(change * (1 + 1e-6)))
        return answer
    if is_continuous and room.power == 2:
        _by_duality(question, room, conditions, answer)
    if not answer.is_settled(question) and Ball.can_describe(room):
        for depth in (3 * TOLERANCE, -TOLERANCE):
            if not answer.is_settled(question):
                _by_program(question, room, conditions, depth, answer)
    return answer


def _floor(room: Room, pull: np.ndarray, need: float) -> float:
    change = room.smallest(pull, need)
    return math.inf if change is None else room.below(room.size(change), COVER - 1) - 1e-300


def _offer(question: Question, conditions: Affine, point: np.ndarray, answer: Answer) -> None:
    room = question.room
    values = conditions.at_row + conditions.pulls @ (point - room.origin)
    if room.holds(point, question.radius) and (values > conditions.noise).all():
        answer.offer(room, point)
    elif (values > -conditions.noise).all():
        answer.offer_tie(point)


def _cross(
    question: Question, room: Room, conditions: Affine, weights: np.ndarray, answer: Answer
) -> None:
    """Try the smallest change that meets the conditions' weighted sum."""
    for depth in _DEPTHS[question.nearest :]:
        need = weights @ (depth * conditions.noise - conditions.at_row)
        change = room.smallest(weights @ conditions.pulls, need)
        if change is not None and not answer.is_settled(question):
            _offer(question, conditions, room.moved(change), answer)


def _by_duality(question: Question, room: Room, conditions: Affine, answer: Answer) -> None:
    """In L2, one weighted sum of the conditions is as hard to meet as all of them together."""
    scale = max(answer.floor, 1e-12)
    length = scale * room.slopes(conditions.pulls).clip(1e-300)
    pulls = conditions.pulls * room.unit * scale / length[:, None]
    need = (_DEPTHS[-1] * conditions.noise - conditions.at_row) / length + TOLERANCE
    low, high = ((side - room.origin) / (room.unit * scale) for side in (room.low, room.high))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        change = (weights @ pulls).clip(low, high)
        excess = pulls @ change - need
        return weights @ excess - change @ change / 2, excess

    limits, tight = [(0, 1e9)] * len(need), {"ftol": 0, "gtol": 1e-8, "maxiter": 300}
    weights = scipy.optimize.minimize(
        loss, need.clip(0), jac=True, method="L-BFGS-B", bounds=limits, options=tight
    ).x
    change = (weights @ pulls).clip(low, high) * room.unit * scale
    _offer(question, conditions, room.moved(change), answer)
    weights = weights / length
    least = -weights @ (conditions.at_row + conditions.noise)
    answer.floor = max(answer.floor, _floor(room, weights @ conditions.pulls, least))


def _by_program(
    question: Question, room: Room, conditions: Affine, depth: float, answer: Answer
) -> None:
    """With a `depth` below zero the conditions are looser than they are, which gives a floor."""
    program, scale = Program(), max(answer.floor, 1 if room.power == 0 else 1e-12)
    scale = scale if question.nearest else max(question.radius, 1e-12)
    ball = Ball(program, room, scale)
    factors = ball.factors(conditions.pulls)
    length = np.maximum(abs(factors).max(1, initial=1e-300), abs(conditions.at_row))
    need = (np.sign(depth) * 2 * conditions.noise - conditions.at_row) / length + depth
    term = np.arange(len(need))[:, None], ball.moves, factors / length[:, None]
    program.require(len(need), term, low=need)
    ball.limit(room.budget(question.radius / scale))
    while True:
        solution = program.solve(ball.sizes, ball.weight, question.deadline, best=True)
        if depth < 0 and solution.bound > TOLERANCE:
            size = scale * (solution.bound - TOLERANCE) ** (0.5 if room.power == 2 else 1)
            answer.floor = max(answer.floor, np.ceil(size) - 1 if room.power == 0 else size)
        if solution.values is None:
            return
        _offer(question, conditions, ball.point(solution.values), answer)
        if answer.is_settled(question) or not ball.tighten(solution.values):
            return
