"""How the features that trees split on depend on the row: column by column, or linearly."""

import math
from dataclasses import replace

import numpy as np

from brinkline.inputs.estimators.pipeline import Preparation
from brinkline.inputs.estimators.structure import LEAF, Linear, Trees
from brinkline.proofs.structured.leaves import Leaves, Slots, Splits
from brinkline.proofs.structured.linear import LinearScores
from brinkline.proofs.structured.polytope import Affine, enter
from brinkline.proofs.structured.program import TOLERANCE, Ball, Program
from brinkline.proofs.structured.room import COVER, Answer, Question

_FAR = 1e30
# How far past a threshold an example goes, so that it survives float32: a share of its value, but
# for a smallest change at most a share of that change.
_DEPTH, _DEPTH_IF_NEAREST = 1e-6, 1e-5


class ByColumn:
    """Each split tests one feature of the row, so a leaf is a box."""

    def __init__(self, trees: Trees, preparation: Preparation, levels: np.ndarray) -> None:
        source = preparation.sources[trees.feature]
        moves = np.flatnonzero((source >= 0) & (trees.left != LEAF))
        edge = trees.threshold.copy()
        if preparation.steps or np.any(preparation.mean) or np.any(preparation.std != 1):
            edge[moves] = _in_row_units(preparation, trees.feature[moves], edge[moves])
        past = np.nextafter(edge, np.inf)
        stepped = moves[levels[source[moves]] > 0]
        steps = levels[source[stepped]]
        whole = np.floor(edge[stepped] * steps)
        edge[stepped], past[stepped] = whole / steps, (whole + 1) / steps
        # What no change moves, such as a category's indicator, comes after the row's features.
        feature = np.where(source >= 0, source, preparation.width + trees.feature)
        self.splits = Splits(trees, feature, edge, past)

    def scores(self, batch: Question) -> np.ndarray:
        """From the thresholds as they were carried back, so that a fault in those shows."""
        trees = replace(self.splits.trees, feature=self.splits.feature, threshold=self.splits.edge)
        return trees.scores(np.hstack([batch.room.origin, batch.prepared]))

    def box(self, question: Question) -> list[np.ndarray]:
        """The row, and the lowest and highest values within reach, as the splits number them."""
        room = question.room.within(question.radius)
        return [np.hstack([v, question.prepared]) for v in (room.origin, room.low, room.high)]

    def reachable(self, question: Question) -> Leaves:
        leaves = self.splits.reachable(*self.box(question))
        return leaves.affordable(self.costs(question, leaves.slots), COVER**2)

    def costs(self, question: Question, slots: Slots) -> np.ndarray:
        """Per slot, its share of the budget. In Linf the box is all that there is."""
        room, features = question.room, slots.features[slots.owner]
        if room.power == math.inf or question.radius == math.inf:
            return np.zeros(len(features))
        costs = room.costs(slots.nearest - room.origin[features], features)
        return costs / max(room.budget(question.radius), 1e-300)  # type: ignore[no-any-return]

    def span(self, question: Question) -> tuple[float, float]:
        """A radius to start from, and one beyond which nothing more is reached."""
        room, splits = question.room, self.splits
        nodes = np.flatnonzero((splits.trees.left != LEAF) & (splits.feature < len(room.origin)))
        feature, edge = splits.feature[nodes], splits.edge[nodes]
        is_open = (room.low[feature] <= edge) & (edge < room.high[feature])
        feature, edge, past = feature[is_open], edge[is_open], splits.past[nodes][is_open]
        change = np.maximum(past - room.origin[feature], room.origin[feature] - edge)
        farthest = np.zeros_like(room.origin)
        np.maximum.at(farthest, feature, change)
        usual = float(np.quantile(change / room.unit[feature], 0.1)) if len(change) else 0
        return usual, room.size(farthest) * COVER

    def confine(
        self, question: Question, slots: Slots, program: Program, right: np.ndarray
    ) -> None:
        """Nothing: `costs` says it all."""

    def enter(self, question: Question, leaves: Leaves, chosen: np.ndarray) -> Answer:
        room, slots = question.room, leaves.slots
        first, last = leaves.cell(chosen)
        low, high, own = slots.low[first], slots.high[last], room.origin[slots.features]
        edge = own.clip(low, high)
        depth = np.minimum(_DEPTH * abs(edge), (high - low) / 2) * (
            room.levels[slots.features] == 0
        )
        depth = np.minimum(depth, abs(edge - own) * (_DEPTH_IF_NEAREST if question.nearest else 1))
        answer, point = Answer(-1), room.origin.copy()
        for share in (1, 0):
            point[slots.features] = edge + share * depth * np.sign(edge - own)
            if room.holds(point, question.radius):
                answer.offer(room, point)
                return answer
        return Answer(room.size(point - room.origin) / COVER)


class ByProjection:
    """Each split tests a linear function of the row, so a leaf is a polytope."""

    def __init__(self, trees: Trees, preparation: Preparation) -> None:
        count = preparation.slope.shape[1]
        self.map = LinearScores(trees.duels or Linear(np.eye(count), np.zeros(count)), preparation)
        self.splits = Splits(
            trees, trees.feature, trees.threshold, np.nextafter(trees.threshold, np.inf)
        )

    def scores(self, batch: Question) -> np.ndarray:
        return self.splits.trees.scores(batch.prepared)

    def reachable(self, question: Question) -> Leaves:
        room, z = question.room.within(question.radius), self.map.at(question)
        fall, rise = (room.most_gain(way * z.pulls, question.radius) + z.noise for way in (-1, 1))
        return self.splits.reachable(z.at_row, z.at_row - fall, z.at_row + rise)

    def costs(self, question: Question, slots: Slots) -> np.ndarray:
        return np.zeros(len(slots.owner))

    def span(self, question: Question) -> tuple[float, float]:
        room, z, splits = question.room, self.map.at(question), self.splits
        feature = splits.feature[is_split := (splits.trees.left != LEAF) & (splits.edge < np.inf)]
        gaps = (
            abs(splits.edge[is_split] - z.at_row[feature])
            / room.slopes(z.pulls).clip(1e-300)[feature]
        )
        corner = np.maximum(room.high - room.origin, room.origin - room.low)
        return float(np.quantile(gaps, 0.1)) if len(gaps) else 0, room.size(corner)

    def confine(
        self, question: Question, slots: Slots, program: Program, right: np.ndarray
    ) -> Ball | None:
        """Ties each feature's slot to a change within the ball."""
        room = question.room.within(question.radius)
        if not Ball.can_describe(room):
            return None
        ball, z = Ball(program, room, question.radius), self.map.at(question)[slots.features]
        ball.limit(1)
        each, owner = np.arange(len(slots.features)), slots.owner[slots.left_of]
        width = slots.high[slots.last] - slots.low[slots.first]
        moved = each[:, None], ball.moves, ball.factors(z.pulls) / width[:, None]
        for way, limit in ((1, slots.high), (-1, slots.low)):
            crossed = owner, right, (limit[slots.left_of] - limit[slots.left_of + 1]) / width[owner]
            most = (limit[slots.first] - z.at_row + way * z.noise) / width + way * TOLERANCE
            program.require(len(each), moved, crossed, **{"high" if way > 0 else "low": most})
        return ball

    def enter(self, question: Question, leaves: Leaves, chosen: np.ndarray) -> Answer:
        slots, z = leaves.slots, self.map.at(question)[leaves.slots.features]
        first, last = leaves.cell(chosen)
        is_cut = np.concatenate([first > slots.first, last < slots.last])
        if not is_cut.any():
            return Answer(-1)
        margins = np.concatenate([z.at_row - slots.low[first], slots.high[last] - z.at_row])
        sides = Affine(np.concatenate([z.pulls, -z.pulls]), margins, np.tile(z.noise, 2))
        return enter(question, sides[is_cut])


def _in_row_units(preparation: Preparation, output: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The largest value of its source at which each output is at most its limit.

    Bisecting over the floats through the real steps takes in all of their rounding.
    """
    keys = np.stack([preparation.sources[output], output, limit])
    (source, output, limit), place = np.unique(keys, axis=1, return_inverse=True)
    source, output = source.astype(int), output.astype(int)
    row = np.arange(len(source)) - np.searchsorted(source, source)
    points = np.zeros((row.max(initial=0) + 1, preparation.width))

    def as_float(rank: np.ndarray) -> np.ndarray:
        return np.copysign(abs(rank).view(np.float64), rank)  # type: ignore[no-any-return]

    def goes_left(rank: np.ndarray) -> np.ndarray:
        points[row, source] = as_float(rank)
        return preparation(points)[row, output] <= limit  # type: ignore[no-any-return]

    high = np.full(len(source), _FAR).view(np.int64)
    low = -high
    always, ever = goes_left(high), goes_left(low)
    while (low + 1 < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_left = goes_left(middle)
        low, high = np.where(is_left, middle, low), np.where(is_left, high, middle)
    return np.where(always, np.inf, np.where(ever, as_float(low), -np.inf))[place.ravel()]
