"""RayS (Chen and Gu 2020): flip ever smaller blocks of signs, and keep what shortens the ray."""

import torch

from brinkline.attacks.queries.oracle import Oracle
from brinkline.core.norms import LINF
from brinkline.core.rows import indices

_TOLERANCE = 1e-3  # the least share by which a flip must shorten the ray
_FIRST_CUT = 0.02


def rays(oracle: Oracle) -> None:
    with oracle.stage("rays"):
        _flip_blocks(oracle)


def _flip_blocks(oracle: Oracle) -> None:
    """A row either tries its next flip or, after one that worked, cuts its ray. None waits."""
    signs = torch.ones_like(oracle.origin)
    reach = LINF.size(torch.maximum(oracle.high, -oracle.low))
    length, values = oracle.size.minimum(reach), signs.shape[1]
    # The blocks of all stages are numbered as a heap: 1, then 2 and 3, then 4 to 7.
    flip, cut = torch.zeros_like(oracle.left), torch.zeros_like(length)
    places, last = torch.arange(values, device=signs.device), 2 << (values - 1).bit_length()
    while len(rows := indices(oracle.spare() > 0)):
        flips = cut[rows] < _TOLERANCE
        number = flip[rows] % last
        blocks = 1 << number.clamp_min(1).float().log2().long()
        first, end = ((number - blocks + edge) * values // blocks for edge in (0, 1))
        end = end.maximum(first + 1) * (flips & (number > 0))
        inside = (places >= first[:, None]) & (places < end[:, None])
        tried = torch.where(inside, -signs[rows], signs[rows])
        shorter = length[rows] * (1 - cut[rows].clamp_min(_TOLERANCE))
        fooled = oracle.fools(rows, tried * shorter[:, None])
        signs[rows[fooled]], length[rows[fooled]] = tried[fooled], shorter[fooled]
        bolder = torch.where(flips, _FIRST_CUT, (2 * cut[rows]).clamp_max(0.5))
        cut[rows] = torch.where(fooled, bolder, cut[rows] / 4)
        flip[rows] += flips
