"""The leaves that a row can reach, and what each asks of the features."""

from dataclasses import dataclass, replace

import numpy as np

from brinkline.inputs.estimators.structure import LEAF, Trees


class Splits:
    """At each node, `edge` is the last value that goes left, and `past` the first to go right."""

    def __init__(self, trees: Trees, feature: np.ndarray, edge: np.ndarray, past: np.ndarray):
        self.trees, self.feature, self.edge, self.past = trees, feature, edge, past
        order = np.lexsort((edge, feature))
        is_new = (feature[order][1:] != feature[order][:-1]) | (edge[order][1:] != edge[order][:-1])
        self.cut = np.empty_like(order)  # equal splits share a number
        self.cut[order] = np.concatenate([[0], np.cumsum(is_new)])

    def within(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a batch of boxes: each box's number beside each leaf that it reaches, in order."""
        trees, found, (count, width) = self.trees, [], low.shape
        box, level = np.repeat(np.arange(count), len(trees.roots)), np.tile(trees.roots, count)
        while len(level):
            is_leaf = trees.left[level] == LEAF
            found.append(box[is_leaf] * len(trees.left) + level[is_leaf])
            box, level = box[~is_leaf], level[~is_leaf]
            place, edge = box * width + self.feature[level], self.edge[level]
            left, right = low.take(place) <= edge, high.take(place) > edge
            box = np.concatenate([box[left], box[right]])
            level = np.concatenate([trees.left[level[left]], trees.right[level[right]]])
        return np.divmod(np.sort(np.concatenate(found)), len(trees.left))

    def reachable(self, origin: np.ndarray, low: np.ndarray, high: np.ndarray) -> "Leaves":
        trees, leaves = self.trees, self.within(low[None], high[None])[1]
        steps, leaf, below = [], np.arange(len(leaves)), leaves
        while len(below):
            node = trees.parent[below]
            leaf, below, node = (each[node != LEAF] for each in (leaf, below, node))
            feature, edge = self.feature[node], self.edge[node]
            is_open = (low[feature] <= edge) & (high[feature] > edge)
            steps.append(np.stack([leaf, node, trees.right[node] == below])[:, is_open])
            below = node
        leaf, node, goes_right = np.concatenate(steps, 1)
        _, first, cut = np.unique(self.cut[node], return_index=True, return_inverse=True)
        slots = Slots.between(self, node[first], origin, low, high)
        tree = trees.tree[leaves]
        turns = np.stack([leaf, node, goes_right, cut])
        return Leaves(slots, tree, trees.value[leaves], turns, slots.merged(leaf, cut, goes_right))


@dataclass(frozen=True)
class Slots:
    """The splits within reach cut each feature that they test into slots, numbered through."""

    features: np.ndarray
    left_of: np.ndarray  # per cut, the slot to its left
    owner: np.ndarray  # per slot, its place in `features`
    low: np.ndarray
    high: np.ndarray
    nearest: np.ndarray  # the value in it that is nearest to the row's
    home: np.ndarray  # per feature, the row's own slot
    first: np.ndarray
    last: np.ndarray

    @classmethod
    def between(
        cls, splits: Splits, cuts: np.ndarray, origin: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> "Slots":
        features, rank, counts = np.unique(splits.feature[cuts], False, True, True)
        left_of, owner = np.arange(len(cuts)) + rank, np.repeat(np.arange(len(counts)), counts + 1)
        low, high, origin = (values[features[owner]] for values in (low, high, origin))
        high[left_of], low[left_of + 1] = splits.edge[cuts], splits.past[cuts]
        nearest = origin.clip(low, high)
        home, last = np.flatnonzero(nearest == origin), np.cumsum(counts + 1) - 1
        return cls(features, left_of, owner, low, high, nearest, home, last - counts, last)

    def position(self, is_right: np.ndarray) -> np.ndarray:
        """Each feature's slot, from the side of each cut."""
        return self.first + np.bincount(self.owner[self.left_of[is_right]], None, len(self.first))  # type: ignore[no-any-return]

    def merged(self, leaf: np.ndarray, cut: np.ndarray, goes_right: np.ndarray) -> np.ndarray:
        """Rows of leaf, feature, first slot and last slot: one column per leaf and feature."""
        slot, count = self.left_of[cut] + goes_right, len(self.features)
        keys, place = np.unique(leaf * count + self.owner[slot], return_inverse=True)
        leaf, feature = np.divmod(keys, max(count, 1))
        first, last = self.first[feature], self.last[feature]
        np.maximum.at(first, place[goes_right == 1], slot[goes_right == 1])
        np.minimum.at(last, place[goes_right == 0], slot[goes_right == 0])
        return np.stack([leaf, feature, first, last])


@dataclass(frozen=True)
class Leaves:
    slots: Slots
    tree: np.ndarray  # rising
    value: np.ndarray  # (leaves, classes)
    turns: np.ndarray  # rows of leaf, node, whether it goes right there, and the node's cut
    needs: np.ndarray  # as `Slots.merged` gives them

    def __len__(self) -> int:
        return len(self.tree)

    def only(self, kept: np.ndarray) -> "Leaves":
        number = np.cumsum(kept) - 1
        turns, needs = (table[:, kept[table[0]]] for table in (self.turns, self.needs))
        turns[0], needs[0] = number[turns[0]], number[needs[0]]
        return replace(self, tree=self.tree[kept], value=self.value[kept], turns=turns, needs=needs)

    def affordable(self, cost: np.ndarray, budget: float) -> "Leaves":
        """Without those that cost too much alone, or that lie between two values of the grid."""
        leaf, feature, first, last = self.needs
        dearness = np.where(first > last, np.inf, cost[self.slots.home[feature].clip(first, last)])
        total = np.bincount(leaf, dearness, len(self))
        return self.only((total <= budget) & (total < np.inf))

    def misses(self, position: np.ndarray) -> np.ndarray:
        """Per need: whether a point with each feature in the slot `position` fails it."""
        _, feature, first, last = self.needs
        return (position[feature] < first) | (position[feature] > last)  # type: ignore[no-any-return]

    def at(self, position: np.ndarray) -> np.ndarray:
        return np.bincount(self.needs[0], self.misses(position), len(self)) == 0  # type: ignore[no-any-return]

    def cell(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Per feature, the first and the last slot that lead to all of the chosen leaves."""
        _, feature, first, last = self.needs[:, chosen[self.needs[0]]]
        low, high = self.slots.first.copy(), self.slots.last.copy()
        np.maximum.at(low, feature, first)
        np.minimum.at(high, feature, last)
        return low, high
