"""Random search by changing a few values at a time, for tables and for the sparse norms."""

import math

import torch
from torch import Tensor

from brinkline.attacks.queries.lines import cut_to
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core import randomness
from brinkline.core.norms import PIXEL_COUNT
from brinkline.core.rows import indices

_TRIES = 8
_INNER = 0.25  # the share of new values that are not at a limit
_SHRINKS = (0, 0, 0, 0.001, 0.004, 0.015, 0.06, 0.25)


def climb(oracle: Oracle) -> None:
    """Inside the ball, keep whatever does not raise the margin. Labels make it a random walk."""
    rows = indices(oracle.spare() >= _TRIES)
    radius = oracle.origin.new_full((len(rows),), oracle.radius)
    change = cut_to(oracle, rows, oracle.best[rows], radius) if len(rows) else radius
    margin = torch.full_like(radius, torch.inf)
    while len(open_ := indices(oracle.spare()[rows] >= _TRIES)):
        for part in oracle.chunks(len(open_), _TRIES):
            at = open_[part]
            tried = _mutated(oracle, rows[at], change[at], radius[at, None].expand(-1, _TRIES))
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
            sizes = size[at, None] * (1 - size.new_tensor(_SHRINKS))
            sizes = sizes.floor().clamp_min(1) if oracle.norm.counts else sizes
            tried = _mutated(oracle, rows[at], change[at], sizes)
            sizes = oracle.norm.size(tried.view(-1, *oracle.shape)).view_as(sizes)
            least, which = sizes.masked_fill_(oracle.ask(rows[at], tried) >= 0, torch.inf).min(1)
            better = indices(least.isfinite())
            change[at[better]], size[at[better]] = tried[better, which[better]], least[better]


def _mutated(oracle: Oracle, rows: Tensor, change: Tensor, sizes: Tensor) -> Tensor:
    """For each of a row's `sizes`, its change with some values undone and some drawn afresh."""
    shape, turns = oracle.shape, torch.arange(sizes.shape[1], device=rows.device)
    keys = randomness.derive(oracle.keys(rows)[:, None], turns).flatten()
    rows, size = rows.repeat_interleave(len(turns)), sizes.flatten()
    change = change.repeat_interleave(len(turns), 0)
    # A pixel's channels count as one change, and so they go together.
    together = (1, *shape[1:]) if oracle.norm is PIXEL_COUNT and len(shape) == 3 else shape
    picks = randomness.uniform(keys, together).expand(-1, *shape).flatten(1)
    draws = randomness.uniform(randomness.derive(keys, 0), [change.shape[1] + 3]).to(change)
    values, (boldness, undoing, redrawing) = draws[:, 3:], draws[:, :3, None].unbind(1)

    changed = change.sign().abs_().sum(1, keepdim=True) * math.prod(together) / change.shape[1]
    count = (changed / 3).clamp_min(2) ** boldness.square()
    undone = picks < count / changed.clamp_min(1) * (undoing < 0.7)
    redrawn = 1 - picks <= count / math.prod(together) * (redrawing < 0.7)
    low, high = oracle.low[rows], oracle.high[rows]
    if not oracle.norm.counts:
        low, high = low.maximum(-size[:, None]), high.minimum(size[:, None])
    fresh = torch.lerp(low, high, ((values - 0.5) / _INNER + 0.5).clamp_(0, 1))
    mutated = torch.where(redrawn, fresh, change.masked_fill(undone, 0))
    return cut_to(oracle, rows, mutated, size).view(*sizes.shape, -1)
