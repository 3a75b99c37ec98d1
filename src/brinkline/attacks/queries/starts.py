"""A first example for each row, from other rows of the data or from noise."""

import torch
from torch import Tensor

from brinkline.attacks.queries.lines import cut_to, shorten
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core import randomness
from brinkline.core.judge import NO_ANSWER
from brinkline.core.norms import LINF
from brinkline.core.rows import indices

_FIRST_STEPS, _LATER_STEPS = 7, 4
_MOST_ROWS, _MOST_NOISE = 15, 400
_FIRST_OF_CLASS = 0.7  # the nearest row of a class counts as this much nearer
_WORTH_SWITCHING = 0.93  # of the size so far


def find_starts(oracle: Oracle) -> None:
    with oracle.stage("starting points", 0.6):
        count = min(max(int(oracle.spare().max()) // 25, 1), _MOST_ROWS)
        rows, others = _nearest_wanted(oracle, count)
        # In groups of 1, 2, 4 and so on, each of which has to beat the one before.
        for group in others.tensor_split([1, 3, 7], dim=1):
            offer(oracle, rows, _towards(oracle, rows, group))
        _from_noise(oracle)


def another(oracle: Oracle, rank: int) -> tuple[Tensor, Tensor]:
    """Rows, and for each a change on the boundary that does not come from its best so far."""
    rows, others = _nearest_wanted(oracle, rank + 1)
    changes = _towards(oracle, rows, others[:, -1:])[:, 0]
    fooled = indices(oracle.fools(rows, changes))
    rows, changes = rows[fooled], changes[fooled]
    return rows, shorten(oracle, rows, changes, oracle.size_of(changes), _FIRST_STEPS)


def from_other_rows(oracle: Oracle, count: int) -> None:
    """Try on each row what worked on the nearest rows of its class."""
    label, scaled = oracle.problem.goal.label, oracle.as_change(oracle.origin)
    rows, givers = oracle.started(), indices(oracle.best.any(1))
    apart = torch.cdist(scaled[rows], scaled[givers])
    apart.masked_fill_((label[rows, None] != label[givers]) | (rows[:, None] == givers), torch.inf)
    rows, nearest = _nearest(rows, apart, count)
    offer(oracle, rows, oracle.best[givers[nearest]], stretch=True)


def offer(oracle: Oracle, rows: Tensor, changes: Tensor, stretch: bool = False) -> None:
    """Each row's first change that beats its best is shortened. They are (rows, tries, values)."""
    if changes.numel() == 0:
        return
    best, own = oracle.size[rows, None], oracle.size_of(changes)
    sizes = torch.where(best.isinf(), own, best * _WORTH_SWITCHING)
    if stretch and not oracle.norm.counts:
        changes = changes * (sizes / own.clamp_min(1e-30)).clamp_min(1)[:, :, None]
    each = rows.repeat_interleave(own.shape[1])
    changes = cut_to(oracle, each, changes.flatten(0, 1), sizes.flatten()).view_as(changes)
    fooled, which = (oracle.ask(rows, changes) < 0).max(1)
    wins = indices(fooled)
    steps = _FIRST_STEPS if best[wins].isinf().any() else _LATER_STEPS
    shorten(oracle, rows[wins], changes[wins, which[wins]], sizes[wins, which[wins]], steps)


def _towards(oracle: Oracle, rows: Tensor, others: Tensor) -> Tensor:
    return oracle.as_change(oracle.pool.x.flatten(1)[others] - oracle.origin[rows, None])


def _nearest_wanted(oracle: Oracle, count: int) -> tuple[Tensor, Tensor]:
    """Places in the pool. Each class gets its turn early, since a search seldom changes class."""
    rows, others = indices(oracle.spare() > 0), oracle.pool.x.flatten(1)
    classes, wanted = oracle.pool.classes, oracle.problem.goal.wanted[rows]
    apart = torch.cdist(oracle.as_change(oracle.origin[rows]), oracle.as_change(others))
    apart.masked_fill_(~wanted[:, classes] | (classes == NO_ANSWER), torch.inf)
    column = classes.clamp_min(0).expand_as(apart)
    least = apart.new_full(wanted.shape, torch.inf).scatter_reduce_(1, column, apart, "amin")
    is_first = apart == least.gather(1, column)
    return _nearest(rows, torch.where(is_first, apart * _FIRST_OF_CLASS, apart), count)


def _nearest(rows: Tensor, apart: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rows that have a column at a finite distance, and the nearest such columns of each."""
    known = apart.isfinite().sum(1)
    rows, apart, known = rows[known > 0], apart[known > 0], known[known > 0]
    if len(rows) == 0:
        return rows, rows[:, None]
    places = torch.arange(min(count, int(known.max())), device=rows.device)
    return rows, apart.topk(len(places), largest=False).indices.gather(1, places % known[:, None])


def _from_noise(oracle: Oracle) -> None:
    """For rows that have no start: random points and corners, near and far."""
    for turn in range(_MOST_NOISE):
        rows = indices((oracle.spare() > 0) & oracle.size.isinf())
        if len(rows) == 0:
            return
        low, high = oracle.low[rows], oracle.high[rows]
        draws = randomness.uniform(oracle.keys(rows), [low.shape[1] + 1]).to(low)
        draws, tilt = draws[:, 1:], draws[:, :1]
        # Even noise looks alike to a model, so also try points that are mostly dark or bright.
        share = (draws, draws.round(), (draws < tilt).to(draws), tilt)[turn % 4]
        reach = LINF.size(torch.maximum(high, -low))[:, None]
        limit = reach if turn % 3 < 2 else reach / 2 ** (turn % 17)
        offer(oracle, rows, torch.lerp(low, high, share).clamp(-limit, limit)[:, None])
