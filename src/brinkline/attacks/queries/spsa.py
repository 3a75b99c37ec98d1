"""SPSA (Uesato et al. 2018): projected descent on gradients estimated from pairs of scores."""

import math

import torch

from brinkline.attacks.queries import directions
from brinkline.attacks.queries.lines import cut_to, farthest
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core.norms import LINF
from brinkline.core.rows import indices

_MOMENTUM = 0.8


def spsa(oracle: Oracle, *, pairs: int = 16, probe_size: float = 0.3, step: float = 0.5) -> None:
    """`probe_size` and the first `step` are shares of the radius. The steps shrink to nothing."""
    with oracle.stage("spsa"):
        estimate_and_descend(oracle, pairs, probe_size, step, is_smooth=False)


def estimate_and_descend(
    oracle: Oracle, pairs: int, probe_size: float, step: float, is_smooth: bool
) -> None:
    pairs = max(min(pairs, (int(oracle.spare().max()) - 1) // 2), 1)
    cost = 2 * pairs + 1
    turns = int(oracle.spare().max()) // cost
    change, pull = torch.zeros_like(oracle.origin), torch.zeros_like(oracle.origin)
    for turn in range(turns):
        rows = indices(oracle.spare() >= cost)
        if len(rows) == 0:
            return
        if is_smooth:
            noise = directions.smooth(oracle, pairs, 4 * 4 ** (turn / turns))
            noise *= math.sqrt(oracle.free_values) if oracle.norm is LINF else 1
        else:
            noise = oracle.norm.steepest(directions.white(oracle, pairs).sign())
        probes = torch.cat([noise, -noise]) * probe_size
        for part in oracle.chunks(len(rows), len(probes)):
            at = rows[part]
            up, down = oracle.ask(at, change[at, None] + probes, keep=False).chunk(2, 1)
            slope = directions.unit((down - up).nan_to_num_(0, 0, 0)) @ noise
            pull[at] = _MOMENTUM * pull[at] + slope
        radius = change.new_ones(len(rows))
        corner = farthest(oracle, rows, pull[rows], radius)
        share = step * (1 - turn / turns)
        change[rows] = cut_to(oracle, rows, change[rows] + share * corner, radius)
        oracle.fools(rows, change[rows])
