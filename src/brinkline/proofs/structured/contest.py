"""One wanted class against the unwanted ones, over the leaves within reach."""

import numpy as np

from brinkline.inputs.estimators.structure import Trees
from brinkline.proofs.structured.leaves import Leaves
from brinkline.proofs.structured.program import TOLERANCE, Program

_GRAIN = 64  # sums of shares that are multiples of one over this are exact, and so are their ties
_MOST_MOVES = 100


class Contest:
    def __init__(self, trees: Trees, leaves: Leaves, rival: int, others: np.ndarray) -> None:
        self.leaves, self.rival, self.others = leaves, rival, others
        self.gain = leaves.value[:, rival, None] - leaves.value[:, others]
        self.scale = max(abs(self.gain).max(), 1e-300)
        tie = trees.base[others] - trees.base[rival]
        # The rival loses if its leaves' gains sum to less than `least`, and wins above `enough`.
        if trees.first_wins_ties and not (leaves.value * _GRAIN % 1).any():
            self.least = self.enough = tie + np.where(others < rival, 0.5, -0.5) / _GRAIN
        else:
            self.least, self.enough = tie - trees.noise, tie + trees.noise
        best = np.maximum.reduceat(self.gain, np.flatnonzero(np.diff(leaves.tree, prepend=-1)))
        self.loss = best[leaves.tree] - self.gain  # against the best leaf of the same tree
        self.spare = best.sum(0) - self.least

    @property
    def is_hopeless(self) -> bool:
        return bool((self.spare < 0).any())

    def wins(self, chosen: np.ndarray) -> bool:
        return bool((self.gain[chosen].sum(0) > self.enough).all())

    def may_win(self, chosen: np.ndarray) -> bool:
        return bool((self.gain[chosen].sum(0) >= self.least).all())

    def better_than(self, chosen: np.ndarray) -> np.ndarray:
        """The leaves of which one is needed, if the chosen ones lose."""
        value = self.leaves.value
        change = value - value[chosen][self.leaves.tree]
        return (change[:, self.rival] > 0) | (change[:, self.others] < 0).any(1)  # type: ignore[no-any-return]

    def climb(self, cost: np.ndarray, budget: float) -> np.ndarray | None:
        """Winning leaves, if moving one feature at a time to its best slot finds some."""
        leaves, slots = self.leaves, self.leaves.slots
        leaf, _, first, last = leaves.needs
        count, position = len(slots.owner), slots.home.copy()
        for _ in range(_MOST_MOVES):
            misses = leaves.misses(position)
            missed = np.bincount(leaf, misses, len(leaves))
            if self.wins(missed == 0):
                return missed == 0  # type: ignore[no-any-return]
            if count == 0:
                return None
            worst = (self.gain[missed == 0].sum(0) - self.enough).argmin()
            # A leaf that misses nothing else is reached just when this feature meets its need.
            worth = self.gain[leaf, worst] * (missed[leaf] == misses)
            edges = np.bincount(first, worth, count + 1) - np.bincount(last + 1, worth, count + 1)
            total, now = np.cumsum(edges)[:-1], position[slots.owner]
            rise, dearer = total - total[now], cost - cost[now]
            is_open = (rise > 1e-9 * self.scale) & (dearer <= budget - cost[position].sum())
            if not is_open.any():
                return None
            slot = np.where(is_open, rise / (dearer.clip(0) / budget + 0.02), 0).argmax()
            position[slots.owner[slot]] = slot
        return None

    def write(self, program: Program) -> tuple[np.ndarray, np.ndarray]:
        """Variables for which leaves are reached, and for which cuts the point is to the right of.

        After Kantchelian, Tygar and Joseph (2016).
        """
        leaves, slots = self.leaves, self.leaves.slots
        reached = program.variables(len(leaves), high=(self.loss <= self.spare).all(1))
        right = program.variables(len(slots.left_of), whole=True)
        program.require(leaves.tree[-1] + 1, (leaves.tree, reached, 1), low=1, high=1)
        inner = np.flatnonzero(np.diff(slots.left_of) == 1)
        each = np.arange(len(inner))
        program.require(len(inner), (each, right[inner], 1), (each, right[inner + 1], -1), low=0)
        leaf, node, goes_right, cut = leaves.turns
        sides, first, place = np.unique(2 * node + goes_right, True, True)
        side = np.arange(len(sides)), right[cut[first]], 1 - 2 * goes_right[first]
        program.require(len(sides), (place, reached[leaf], 1), side, high=1 - goes_right[first])
        losses = np.arange(len(self.others)), reached[:, None], self.loss / self.scale
        program.require(len(self.others), losses, high=self.spare / self.scale + TOLERANCE)
        return reached, right
