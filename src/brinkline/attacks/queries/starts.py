"""A first example for each row, from other rows of the data or from noise."""

import torch
from torch import Tensor

from brinkline.attacks.queries.lines import cut_to, shorten
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core import randomness
from brinkline.core.norms import LINF, clip
from brinkline.core.rows import indices

_FIRST_STEPS, _LATER_STEPS = 7, 4
_MOST_ROWS, _MOST_NOISE, _MOST_SHARE = 24, 400, 0.3
_WORTH_SWITCHING = 0.95  # of the size so far


def find_starts(oracle: Oracle) -> None:
    with oracle.stage("starting points", _MOST_SHARE):
        from_data(oracle, min(max(int(oracle.spare().max()) // 25, 2), _MOST_ROWS))
    with oracle.stage("starting points", 0.5):
        from_noise(oracle, _MOST_NOISE)


def from_data(oracle: Oracle, count: int) -> None:
    """Head for each of the `count` nearest rows of a wanted class."""
    pool = oracle.pool
    rows, others = indices(oracle.spare() > 0), pool.x.flatten(1)
    apart = torch.cdist(oracle.as_change(oracle.origin[rows]), oracle.as_change(others))
    apart.masked_fill_(~oracle.problem.goal.wanted[rows][:, pool.classes], torch.inf)
    nearest = apart.topk(min(count, len(others)), largest=False)
    for distance, other in zip(nearest.values.T, nearest.indices.T, strict=True):
        exists = indices(distance.isfinite())
        changes = oracle.as_change(others[other[exists]] - oracle.origin[rows[exists]])
        offer(oracle, rows[exists], changes)


def from_noise(oracle: Oracle, count: int) -> None:
    """For rows that have no start: random points and corners, ever farther out."""
    reach = torch.maximum(oracle.high, -oracle.low)
    for turn in range(count):
        rows = indices((oracle.spare() > 0) & oracle.size.isinf())
        if len(rows) == 0:
            return
        draws = randomness.uniform(oracle.keys(rows), [oracle.origin.shape[1] + 1]).to(reach)
        low, high = oracle.low[rows], oracle.high[rows]
        draws, tilt = draws[:, 1:], draws[:, :1]
        # Even noise looks alike to a model, so also try corners that are mostly dark or bright.
        share = (draws, draws.round(), (draws < tilt).to(draws), tilt)[turn % 4]
        limit = LINF.size(reach[rows])[:, None] * (1 if turn % 3 < 2 else 0.5 ** (turn % 16))
        offer(oracle, rows, torch.lerp(low, high, share).clamp(-limit, limit))


def from_other_rows(oracle: Oracle, count: int) -> None:
    """Try on each row what worked on the nearest rows of its class."""
    label, scaled = oracle.problem.goal.label, oracle.as_change(oracle.origin)
    found = oracle.as_change((oracle.judge.adversarial - oracle.problem.x).flatten(1))
    changes = torch.where(oracle.judge.success[:, None] & oracle.has_radius, found, oracle.best)
    rows, givers = indices(oracle.spare() > 0), indices(changes.any(1))
    apart = torch.cdist(scaled[rows], scaled[givers])
    apart.masked_fill_((label[rows, None] != label[givers]) | (rows[:, None] == givers), torch.inf)
    nearest = apart.topk(min(count, len(givers)), largest=False)
    for distance, giver in zip(nearest.values.T, nearest.indices.T, strict=True):
        exists = indices(distance.isfinite())
        offer(oracle, rows[exists], changes[givers[giver[exists]]], stretch=True)


def offer(oracle: Oracle, rows: Tensor, changes: Tensor, stretch: bool = False) -> None:
    """One query tells whether each change beats its row's best. Those that do are shortened."""
    if len(rows) == 0:
        return
    size, own = oracle.size[rows], oracle.norm.size(changes.view(-1, *oracle.shape))
    is_first = size.isinf()
    size = torch.where(is_first, own, size * _WORTH_SWITCHING)
    if stretch and not oracle.norm.counts:
        changes = changes * (size / own.clamp_min(1e-30)).clamp_min(1)[:, None]
    changes = clip(changes, oracle.low[rows], oracle.high[rows])
    fooled = oracle.fools(rows, cut_to(oracle, rows, changes, size))
    for among, steps in ((is_first, _FIRST_STEPS), (~is_first, _LATER_STEPS)):
        wins = indices(fooled & among)
        shorten(oracle, rows[wins], changes[wins], size[wins], steps)
