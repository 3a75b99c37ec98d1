"""Total-variation minimisation (Guo et al. 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.defences.checks import check_batch, read_positive
from brinkline.inputs.arguments import read_count

_CHUNK_VALUES = 1 << 16  # so that the solver's arrays stay in a processor's cache
_REACH = 0.03  # the primal step times the weight: about how far a dropped pixel moves in a step


class TotalVariation(nn.Module):
    """Keeps each pixel with chance `keep`, and rebuilds the image from those."""

    def __init__(self, keep: float = 0.5, weight: float = 0.03, steps: int = 20) -> None:
        super().__init__()
        self.keep, self.weight = read_positive(keep, "keep", 1), read_positive(weight, "weight")
        self.steps = read_count(steps, "steps")

    def forward(self, x: Tensor) -> Tensor:
        check_batch(x)
        kept = (torch.rand_like(x[:, :1]) < self.keep).to(x.dtype)
        rows = max(1, _CHUNK_VALUES // x.shape[1:].numel() if x.is_cpu else len(x))
        chunks = zip(x.detach().split(rows), kept.split(rows), strict=True)
        return torch.cat([minimise(*chunk, self.weight, self.steps) for chunk in chunks])

    def extra_repr(self) -> str:
        return f"keep={self.keep:g}, weight={self.weight:g}, steps={self.steps}"


def minimise(x: Tensor, kept: Tensor, weight: float, steps: int) -> Tensor:
    """The z with the least sum(kept * (z - x)**2) + weight * sum(|z - neighbour|).

    By the primal-dual method of Chambolle and Pock (2011).
    """
    primal_step = _REACH / weight
    dual_step = 1 / (8 * primal_step)
    shrink = 1 / (1 + 2 * primal_step * kept)
    pull = x * (1 - shrink)
    z = ahead = _filled_in(x, kept)
    down, across = torch.zeros_like(z[:, :, 1:]), torch.zeros_like(z[..., 1:])
    for _ in range(steps):
        down.add_(ahead.diff(dim=2), alpha=dual_step).clamp_(-weight, weight)
        across.add_(ahead.diff(dim=3), alpha=dual_step).clamp_(-weight, weight)
        moved = z.clone()
        moved[:, :, :-1].add_(down, alpha=primal_step)
        moved[:, :, 1:].sub_(down, alpha=primal_step)
        moved[..., :-1].add_(across, alpha=primal_step)
        moved[..., 1:].sub_(across, alpha=primal_step)
        moved = torch.addcmul(pull, moved, shrink)
        z, ahead = moved, torch.lerp(z, moved, 2.0)
    return z.clamp(0, 1)


def _filled_in(x: Tensor, kept: Tensor) -> Tensor:
    """A start that knows nothing of the dropped pixels: the mean of the kept ones around each."""
    known, plane = x * kept, (2, 3)
    mean = known.sum(plane, keepdim=True) / kept.sum(plane, keepdim=True).clamp_min(1)
    count = _sum_around(kept)
    around = torch.where(count > 0, _sum_around(known) / count, mean)
    return torch.lerp(around, known, kept)


def _sum_around(x: Tensor) -> Tensor:
    x = F.pad(x, (1, 1, 1, 1))
    x = x[:, :, :-2] + x[:, :, 1:-1] + x[:, :, 2:]
    return x[..., :-2] + x[..., 1:-1] + x[..., 2:]
