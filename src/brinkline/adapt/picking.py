"""The exact derivative of an opaque step that picks each value from among its neighbours.

Median, minimum and maximum filters do that, and so do small shifts and pixel swaps.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

_SIDES = (1, 3, 5, 7)
_NEARLY_ALL = 0.97  # a border may be padded with other values


@dataclass(frozen=True)
class Pick:
    side: int

    def __call__(self, source: Tensor, target: Tensor) -> Tensor:
        near = self.neighbours(source.to(target))
        picked = near.detach() == target.detach()[:, :, None]
        return (near * picked).sum(2) / picked.sum(2).clamp_min(1)

    def neighbours(self, images: Tensor) -> Tensor:
        padded = F.pad(images, [self.side // 2] * 4, mode="replicate")
        return F.unfold(padded, self.side).view(*images.shape[:2], -1, *images.shape[2:])


def pick_between(source: Tensor, target: Tensor) -> Pick | None:
    """None if the step does something else, or nothing."""
    if source.ndim != 4 or source.shape != target.shape:
        return None
    for pick in map(Pick, _SIDES):
        found = (pick.neighbours(source[:2]) == target[:2, :, None]).any(2)
        if found.float().mean() > _NEARLY_ALL:
            return pick if pick.side > 1 else None
    return None
