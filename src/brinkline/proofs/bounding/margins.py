"""What must be proved: for each class that the attacker wants, some other class stays above it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.rows import Rows
from brinkline.proofs.bounding.bounds import Bounds
from brinkline.proofs.bounding.crown import Crown
from brinkline.proofs.graphs.forms import Forms, marked_first

_NEAR = 0.02  # of `needed`; several times what a walk in float32 gives away


@dataclass
class Margins(Rows):
    """Tensors are (rows, defenders, rivals). Each row has a pair for every two classes in play."""

    defender: Tensor
    rival: Tensor
    lowest: Tensor  # the best lower bound so far, in exact arithmetic
    allowance: Tensor  # for the model's rounding; a proof must clear it

    @classmethod
    def of(cls, wanted: Tensor) -> "Margins":
        (defender, defends), (rival, attacks) = marked_first(~wanted), marked_first(wanted)
        defender, rival = torch.broadcast_tensors(defender[:, :, None], rival[:, None])
        lowest = torch.full_like(rival, -torch.inf, dtype=torch.float64)
        # The fillers of shorter rows: such a defender proves nothing, and such a rival is beaten.
        lowest.masked_fill_(~attacks[:, None], torch.inf)
        defender = torch.where(defends[:, :, None], defender, rival)
        return cls(defender, rival, lowest, torch.zeros_like(lowest))

    @property
    def spare(self) -> Tensor:
        return (self.lowest - self.allowance).nan_to_num(-torch.inf, torch.inf, -torch.inf)

    @property
    def open_rivals(self) -> Tensor:
        return ~(self.spare > 0).any(1)

    @property
    def proved(self) -> Tensor:
        return ~self.open_rivals.any(1)

    def needed(self, logits: Tensor) -> Tensor:
        """Per row, the share of the way from its bound to its clean margin that a proof needs."""
        short = -self.spare.amax(1).clamp_max(0)
        clean = (self.between(logits) - self.allowance).amax(1).clamp_min(0)
        return (short / (short + clean)).nan_to_num(1).masked_fill(~self.open_rivals, 0).amax(1)

    def between(self, scores: Tensor, sign: float = -1) -> Tensor:
        """Each pair's defender's score, plus `sign` times its rival's."""
        first, second = (scores.gather(1, at.flatten(1)) for at in (self.defender, self.rival))
        return (first + sign * second).view_as(self.lowest)

    def forms(self, pairs: Tensor, classes: int) -> Forms:
        """`pairs` is (rows, forms), and counts through defenders and rivals."""
        weights = self.lowest.new_zeros(*pairs.shape, classes)
        for index, sign in ((self.defender, 1.0), (self.rival, -1.0)):
            places = index.flatten(1).gather(1, pairs)[:, :, None]
            weights.scatter_add_(2, places, torch.full_like(places, sign, dtype=weights.dtype))
        return Forms(weights)

    def by_intervals(self, bounds: Bounds) -> None:
        self._improve(bounds, bounds, self.open_rivals)

    def by_crown(self, bounds: Bounds) -> None:
        """In float32 if it can be, and then in float64 where that may make the difference."""
        self._improve(bounds, bounds.quickest, self.open_rivals)
        if bounds.quickest is not bounds.exact:
            is_near = self.needed(bounds.centre[-1]) < _NEAR
            self._improve(bounds, bounds.exact, self.open_rivals & is_near[:, None])

    def _improve(self, bounds: Bounds, method: Bounds | Crown, rivals: Tensor) -> None:
        last = bounds.graph.last
        for pairs, _ in bounds.in_batches(rivals[:, None].expand_as(self.lowest).flatten(1), last):
            found = method.lowest(last, self.forms(pairs, bounds.graph.nodes[last].size))
            self.lowest.view(len(pairs), -1).scatter_reduce_(1, pairs, found, "amax")
