"""SPSA (Uesato et al. 2018): projected descent on gradients estimated from pairs of scores."""

import torch

from brinkline.attacks.queries import directions
from brinkline.attacks.queries.lines import cut_to, farthest
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core.rows import indices

_MOMENTUM = 0.9


def spsa(oracle: Oracle, *, pairs: int = 16, probe_size: float = 0.3, step: float = 1.0) -> None:
    """`probe_size` and the first `step` are shares of the radius. The steps shrink to nothing."""
    spare = int(oracle.spare().max())
    pairs = max(min(pairs, (spare - 1) // 2), 1)
    cost = 2 * pairs + 1
    change, pull = torch.zeros_like(oracle.origin), torch.zeros_like(oracle.origin)
    with oracle.stage("spsa"):
        for turn in range(spare // cost):
            rows = indices(oracle.spare() >= cost)
            if len(rows) == 0:
                break
            noise = oracle.norm.steepest(directions.white(oracle, pairs).sign())
            probes = torch.cat([noise, -noise]) * probe_size
            for part in oracle.chunks(len(rows), len(probes)):
                at = rows[part]
                up, down = oracle.ask(at, change[at, None] + probes, keep=False).chunk(2, 1)
                slope = directions.unit((down - up).nan_to_num_(0, 0, 0)) @ noise
                pull[at] = _MOMENTUM * pull[at] + slope
            radius = change.new_ones(len(rows))
            move = farthest(oracle, rows, pull[rows], radius) * step * (1 - turn * cost / spare)
            change[rows] = cut_to(oracle, rows, change[rows] + move, radius)
            oracle.fools(rows, change[rows])
