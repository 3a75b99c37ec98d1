"""Starting points for sparse searches, from trying every value at each of its bounds.

A whole swing of one value can wake a unit that no gradient near the row knows about. This takes
up to two forward passes per value, so it suits small rows only.
"""

import torch
from torch import Tensor

from brinkline.core.problem import Problem


def best_swings(problem: Problem, rows: Tensor, aims: Tensor) -> Tensor:
    """For each row and each of its aims, the fewest swings whose gains add up to the gap."""
    parts = zip(rows.split(1), aims, strict=True)
    return torch.cat([_for_one_row(problem.take(row), row_aims) for row, row_aims in parts])


def _for_one_row(problem: Problem, aims: Tensor) -> Tensor:
    region, values = problem.threat.around(problem.x), problem.x.numel()
    swings = torch.cat(region.room()).view(2, values)
    side, place = swings.nonzero().unbind(1)
    tried = problem.x.flatten().repeat(len(place) + 1, 1)  # the last stays clean
    tried[torch.arange(len(place)).to(place), place] += swings[side, place]
    logits = problem.surrogate.scores(region.clip(tried.view(-1, *problem.x.shape[1:])))
    gaps = problem.goal.gaps(logits)[:, aims].T.to(swings).nan_to_num()

    gains = swings.new_zeros(len(aims), 2, values)
    gains[:, side, place] = gaps[:, -1:] - gaps[:, :-1]
    gain, best_side = gains.max(1)
    ordered, order = gain.sort(descending=True, stable=True)
    needed = (ordered.cumsum(1) - ordered <= gaps[:, -1:]) & (ordered > 0)
    change = swings.gather(0, best_side) * torch.zeros_like(needed).scatter_(1, order, needed)
    return region.clip(problem.x + change.view(-1, *problem.x.shape[1:]))
