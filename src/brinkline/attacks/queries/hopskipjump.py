"""HopSkipJump (Chen, Jordan and Wainwright 2020): estimate the boundary's normal from labels."""

import math

import torch
from torch import Tensor

from brinkline.attacks.queries import directions
from brinkline.attacks.queries.lines import shorten
from brinkline.attacks.queries.oracle import Oracle
from brinkline.attacks.queries.starts import find_starts
from brinkline.core.norms import clip

_BISECTIONS, _HALVINGS = 10, 6
_MOST_AT_ONCE = 64


def hopskipjump(oracle: Oracle, *, probes: int = 30, probe_radius: float = 0.1) -> None:
    """Round k has `probes` * sqrt(k) probes, at `probe_radius` times the L2 distance so far."""
    find_starts(oracle)
    change, turn = oracle.best.clone(), 0
    with oracle.stage("hopskipjump"):
        while len(rows := oracle.started(2 * (_BISECTIONS + _HALVINGS))):
            turn += 1
            affordable = int(oracle.spare()[rows].min()) - _BISECTIONS - _HALVINGS
            count = min(int(probes * math.sqrt(turn)), affordable)
            normal = _normal(oracle, rows, change[rows], count, probe_radius)
            beyond = _jump(oracle, rows, change[rows], normal, turn)
            change[rows] = shorten(oracle, rows, beyond, oracle.norm.size(beyond), _BISECTIONS)


def _normal(oracle: Oracle, rows: Tensor, change: Tensor, count: int, radius: float) -> Tensor:
    reach = radius * change.norm(dim=1)[:, None, None]
    signed, plain = torch.zeros_like(change), torch.zeros_like(change[0])
    balance = torch.zeros_like(change[:, :1])
    for first in range(0, count, _MOST_AT_ONCE):
        noise = directions.white(oracle, min(_MOST_AT_ONCE, count - first))
        plain += noise.sum(0)
        for part in oracle.chunks(len(rows), len(noise)):
            probes = torch.addcmul(change[part, None], reach[part], noise)
            outcomes = -oracle.ask(rows[part], probes, keep=False).sign()
            signed[part] += outcomes @ noise
            balance[part] += outcomes.sum(1, keepdim=True)
    # Less the mean outcome, unless all agree, which would leave nothing.
    return signed - balance / count * (balance.abs() < count) * plain


def _jump(oracle: Oracle, rows: Tensor, change: Tensor, normal: Tensor, turn: int) -> Tensor:
    step = oracle.norm.steepest(normal) * oracle.norm.size(change)[:, None] / math.sqrt(turn)
    left = torch.arange(len(rows), device=rows.device)
    for halving in range(_HALVINGS):
        tried = change[left] + step[left] / 2**halving
        tried = clip(tried, oracle.low[rows[left]], oracle.high[rows[left]])
        fooled = oracle.fools(rows[left], tried)
        change[left[fooled]], left = tried[fooled], left[~fooled]
    return change
