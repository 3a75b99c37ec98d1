"""RayS (Chen and Gu 2020): flip ever smaller blocks of signs, and keep what shortens the ray."""

import torch
from torch import Tensor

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
    flip, cut = torch.zeros_like(oracle.left), torch.zeros_like(length)
    blocks = _blocks(values, int(oracle.left.max())).to(flip.device)
    # Entry k is 1 before place k and -1 from there on, so two of them multiply to a block's flip.
    edges = torch.cat([signs[0], -signs[0]]).unfold(0, values, 1)
    while len(rows := indices(oracle.spare() > 0)):
        last_cut = cut[rows]
        flips = last_cut < _TOLERANCE
        first, end = (values - blocks[flip[rows] % len(blocks) * flips]).unbind(1)
        tried = edges.index_select(0, first).mul_(edges.index_select(0, end))
        tried *= signs.index_select(0, rows)
        shorter = length[rows] * (1 - last_cut.clamp_min(_TOLERANCE))
        fooled = oracle.fools(rows, tried * shorter[:, None])
        if len(won := indices(fooled)):
            signs.index_copy_(0, rows[won], tried.index_select(0, won))
            length[rows[won]] = shorter[won]
        bolder = torch.where(flips, _FIRST_CUT, (2 * last_cut).clamp_max(0.5))
        cut[rows] = torch.where(fooled, bolder, last_cut / 4)
        flip[rows] += flips


def _blocks(values: int, most: int) -> Tensor:
    """The start and end of each flip: an empty one, the whole row, its halves, and so on."""
    blocks, count = [torch.zeros(1, 2, dtype=torch.long)], 1
    while count < 2 * values and count <= most:
        edges = torch.arange(count + 1) * values // count
        blocks.append(torch.stack([edges[:-1], edges[1:]], 1)[edges.diff() > 0])
        count *= 2
    return torch.cat(blocks)
