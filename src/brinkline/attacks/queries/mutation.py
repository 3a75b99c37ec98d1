"""Random search by changing a few values at a time, for tables and for the sparse norms."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.attacks.queries.lines import cut_to, farthest
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core import randomness
from brinkline.core.norms import LINF, PIXEL_COUNT
from brinkline.core.rows import indices

_TRIES = 8
_INNER = 0.1  # the share of new values that are not at a limit
_CUTS = (0, 0, 0, 0, 0.001, 0.005, 0.03, 0.15)  # of a row's tries, as shares of its size
_AIM = 0.98  # of the smallest size so far


def climb(oracle: Oracle, until_started: bool = False) -> None:
    """Keep whatever does not raise the margin, within the radius or just below the best size.

    With labels alone, this is a random walk.
    """

    def is_open() -> Tensor:
        return (oracle.spare() >= _TRIES) & ~(oracle.size.isfinite() & until_started)

    rows = indices(is_open())
    if len(rows) == 0:
        return
    reach = oracle.size_of(torch.maximum(oracle.high[rows], -oracle.low[rows]))
    change, margin = oracle.best[rows], torch.full_like(oracle.size[rows], torch.inf)
    aimed = margin.clone()
    while len(open_ := indices(is_open()[rows])):
        size = _aim(oracle, rows).minimum(reach)
        margin.masked_fill_(size != aimed, torch.inf)
        aimed = size
        for part in oracle.chunks(len(open_), _TRIES):
            at = open_[part]
            sizes = size[at, None].expand(-1, _TRIES)
            tried = _mutated(oracle, rows[at], change[at], sizes, fills=True)
            lowest, which = oracle.ask(rows[at], tried).min(1)
            better = indices(lowest <= margin[at])
            change[at[better]], margin[at[better]] = tried[better, which[better]], lowest[better]


def prune(oracle: Oracle) -> None:
    """Keep whatever still fools and is no larger. Moves of equal size cross a forest's plateaus."""
    rows = oracle.started(_TRIES)
    change, size = oracle.best[rows], oracle.size[rows]
    while len(open_ := indices(oracle.spare()[rows] >= _TRIES)):
        for part in oracle.chunks(len(open_), _TRIES):
            at = open_[part]
            sizes = size[at, None] * (1 - size.new_tensor(_CUTS) * (oracle.norm is LINF))
            tried = _mutated(oracle, rows[at], change[at], sizes, fills=False)
            sizes = oracle.size_of(tried)
            least, which = sizes.masked_fill_(oracle.ask(rows[at], tried) >= 0, torch.inf).min(1)
            better = indices(least.isfinite())
            change[at[better]], size[at[better]] = tried[better, which[better]], least[better]


def _aim(oracle: Oracle, rows: Tensor) -> Tensor:
    size = oracle.size[rows]
    if oracle.has_radius:
        return torch.full_like(size, oracle.radius)
    return (size * _AIM).floor().clamp_min(1) if oracle.norm.counts else size * _AIM


def _mutated(oracle: Oracle, rows: Tensor, change: Tensor, sizes: Tensor, fills: bool) -> Tensor:
    """For each of a row's `sizes`, its change with some values undone and some drawn afresh.

    `fills`: the fresh values take up all the room that there is.
    """
    mutation = _Mutation.draw(oracle, rows, change, sizes, fills)
    if oracle.norm is LINF:
        mutated = mutation.redrawn()
    else:
        mutated = mutation.swapped() if oracle.norm.counts else mutation.traded()
    return mutated.view(*sizes.shape, -1)


@dataclass
class _Mutation:
    """One entry for each try."""

    oracle: Oracle
    rows: Tensor
    change: Tensor
    size: Tensor
    is_old: Tensor  # the values to take back
    is_new: Tensor  # and those to draw
    values: Tensor  # uniform, as are the next two
    keeping: Tensor
    filling: Tensor

    @classmethod
    def draw(
        cls, oracle: Oracle, rows: Tensor, change: Tensor, sizes: Tensor, fills: bool
    ) -> "_Mutation":
        shape, turns = oracle.shape, torch.arange(sizes.shape[1], device=rows.device)
        keys = randomness.derive(oracle.keys(rows)[:, None], turns).flatten()
        rows, change = (each.repeat_interleave(len(turns), 0) for each in (rows, change))
        # A pixel's channels count as one change, and so they go together.
        places = (1, *shape[1:]) if oracle.norm is PIXEL_COUNT and len(shape) == 3 else shape
        each = change.shape[1] / math.prod(places)
        picks = randomness.uniform(keys, places).to(change).expand(-1, *shape).flatten(1)
        draws = randomness.uniform(randomness.derive(keys, 0), [change.shape[1] + 3]).to(change)
        boldness, keeping, filling = draws[:, :3, None].unbind(1)
        changed = change.sign().abs_().sum(1, keepdim=True) / each
        count = (changed / 3).clamp_min(2) ** boldness.square()
        is_old = _about(count, picks, change != 0, changed)
        is_new = _about(count, 1 - picks, oracle.moves.flatten(), oracle.free_values / each)
        filling = torch.ones_like(filling[:, 0]) if fills else filling[:, 0]
        values = draws[:, 3:] - 0.5
        return cls(oracle, rows, change, sizes.flatten(), is_old, is_new, values, keeping, filling)

    def redrawn(self) -> Tensor:
        fresh = self._extremes(self.size[:, None])
        return self._cut(torch.where(self.is_new, fresh, self.change), self.size)

    def swapped(self) -> Tensor:
        kept = self._cut(self.change.masked_fill(self.is_old, 0), self.size)
        room = self.size - self.oracle.size_of(kept)
        room = (room * (2 * self.filling).clamp_max(1)).floor()
        fresh = self._extremes(self.size.new_tensor(torch.inf))
        return kept + self._cut(fresh * (self.is_new & (kept == 0)), room)

    def traded(self) -> Tensor:
        """Old values go back, half the time only in part, and new ones get some of the room."""
        norm, power = self.oracle.norm, 1 if self.oracle.norm.sparse else 2
        share = (1 - (2 * self.keeping - 1) ** 3) * (self.keeping > 0.5)
        kept = self._cut(torch.where(self.is_old, self.change * share, self.change), self.size)
        room = (self.size**power - norm.size(kept) ** power).clamp_min(0) ** (1 / power)
        room *= (2 * self.filling - 1).clamp_min(0).sqrt()
        added = farthest(self.oracle, self.rows, self.values * self.is_new, room)
        both = kept + added
        return both if norm.sparse else both.clamp(*(s * kept.hypot(added) for s in (-1, 1)))

    def _extremes(self, limit: Tensor) -> Tensor:
        low, high = self.oracle.low[self.rows], self.oracle.high[self.rows]
        ends = (self.values / _INNER + 0.5).clamp_(0, 1)
        return torch.lerp(low.maximum(-limit), high.minimum(limit), ends)

    def _cut(self, change: Tensor, size: Tensor) -> Tensor:
        return cut_to(self.oracle, self.rows, change, size)


def _about(count: Tensor, draws: Tensor, among: Tensor, total: Tensor | float) -> Tensor:
    """About `count` of each row's `total` places in `among`, and at least one."""
    draws = draws.masked_fill(~among, 2)
    least = draws.amin(1, keepdim=True).maximum((count - 1) / (total + 1e-9)).clamp_max_(1)
    return draws <= least
