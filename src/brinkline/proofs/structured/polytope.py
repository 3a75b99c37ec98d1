"""The smallest change to a row that meets several linear conditions."""

from dataclasses import dataclass

import numpy as np
import scipy  # its subpackages load on first use

from brinkline.proofs.structured.program import TOLERANCE, Ball, Program
from brinkline.proofs.structured.room import Answer, Question, Room

# How far past the boundary an example goes, in units of the noise. The first survives float32.
DEPTHS = (1e5, 1e3, 2)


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


def enter(question: Question, conditions: Affine) -> Answer:
    """Into the set where every condition is above zero. A floor holds for its boundary too."""
    room = question.room.within(question.radius)
    need = -conditions.at_row - conditions.noise
    floors = room.floor(room.smallest(conditions.pulls, need))
    hardest = int(np.argmax(floors))
    answer = Answer(floors[hardest])
    is_continuous = not room.levels[room.low < room.high].any()
    weights = np.eye(len(need))[hardest]
    if not answer.is_settled(question):
        _cross(question, room, conditions, weights, answer)
    if answer.is_settled(question):
        return answer
    if is_continuous and len(need) == 1:
        answer.offer_tie(room.moved(room.smallest(conditions.pulls[0], need[0]) * (1 + 1e-6)))
        return answer
    if is_continuous and room.power == 2:
        _by_duality(question, room, conditions, answer)
    if not answer.is_settled(question) and Ball.can_describe(room):
        for depth in (3 * TOLERANCE, -TOLERANCE):
            if not answer.is_settled(question):
                _by_program(question, room, conditions, depth, answer)
    return answer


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
    for depth in DEPTHS[question.nearest :]:
        need = weights @ (depth * conditions.noise - conditions.at_row)
        change = room.smallest(weights @ conditions.pulls, need)
        if np.isfinite(change).all() and not answer.is_settled(question):
            _offer(question, conditions, room.moved(change), answer)


def _by_duality(question: Question, room: Room, conditions: Affine, answer: Answer) -> None:
    """In L2, one weighted sum of the conditions is as hard to meet as all of them together."""
    scale = max(answer.floor, 1e-12)
    length = scale * room.slopes(conditions.pulls).clip(1e-300)
    pulls = conditions.pulls * room.unit * scale / length[:, None]
    need = (DEPTHS[-1] * conditions.noise - conditions.at_row) / length + TOLERANCE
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
    answer.floor = max(answer.floor, room.floor(room.smallest(weights @ conditions.pulls, least)))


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
