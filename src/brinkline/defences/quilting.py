"""Image quilting (Guo et al. 2018)."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.defences.checks import check_batch, read_images
from brinkline.defences.fitted import Fitted
from brinkline.inputs.arguments import read_count

_CHUNK_DISTANCES = 1 << 19  # on a CPU, so that they stay in its cache
_LEAST_CHUNK = 64  # tiles; with fewer, reading the patches costs more than the products


class Quilting(Fitted):
    """Replaces each tile with a random one of the nearest clean patches, and averages overlaps."""

    patches: Tensor  # (count, channels, size, size)

    def __init__(self, size: int = 5, overlap: int = 2, neighbours: int = 10) -> None:
        super().__init__("patches")
        self.size, self.neighbours = read_count(size, "size"), read_count(neighbours, "neighbours")
        self.stride = self.size - read_count(overlap, "overlap", least=0)
        if self.stride < 1:
            raise InputError(f"overlap must be below size, which is {size}, not {overlap}")

    def fit(self, images: Any, patches: int = 5000, seed: int = 0) -> Self:
        """Cut `patches` patches from random places in clean images."""
        x, count = read_images(images), read_count(patches, "patches", least=self.neighbours)
        if min(x.shape[2:]) < self.size:
            raise InputError(f"a patch of {self.size} does not fit images of {tuple(x.shape[2:])}")
        generator = torch.Generator().manual_seed(read_count(seed, "seed", least=0))
        windows = x.unfold(2, self.size, 1).unfold(3, self.size, 1).movedim(1, 3)
        places = [torch.randint(end, (count,), generator=generator) for end in windows.shape[:3]]
        self.patches = windows[tuple(places)].to(self.patches).contiguous()
        return self

    def forward(self, x: Tensor) -> Tensor:
        self.check_fitted()
        check_batch(x, self.patches.shape[1])
        height, width = x.shape[2:]
        padded = F.pad(x.detach(), (0, self._lack(width), 0, self._lack(height)), "replicate")
        tiles = F.unfold(padded, self.size, stride=self.stride).mT
        patches = self.patches.flatten(1).to(x.dtype)
        candidates = nearest(tiles.flatten(0, 1), patches, self.neighbours)
        chosen = candidates.gather(1, torch.randint_like(candidates[:, :1], self.neighbours))
        total, layers = (
            F.fold(pieces.mT, padded.shape[2:], self.size, stride=self.stride)
            for pieces in (patches[chosen].view(tiles.shape), x.new_ones(1, *tiles.shape[1:]))
        )
        return (total / layers)[..., :height, :width].contiguous()

    def _lack(self, side: int) -> int:
        """The pixels to add so that the last tile ends at the edge."""
        return max(self.size - side, (self.size - side) % self.stride)

    def extra_repr(self) -> str:
        return f"size={self.size}, overlap={self.size - self.stride}, neighbours={self.neighbours}"


def nearest(tiles: Tensor, patches: Tensor, count: int) -> Tensor:
    """For each tile, the indices of the `count` nearest patches, in no order.

    Those lie in the `count` groups with the nearest best members. A group's best takes a plain
    minimum, which is many times faster than ranking all the patches.
    """
    members = max(1, int((len(patches) / count) ** 0.5))
    groups = -(-len(patches) // members)
    spare = members * groups - len(patches)
    # One product gives each squared distance, less the tile's own square.
    squares = F.pad(patches.square().sum(1), (0, spare), value=torch.finfo(patches.dtype).max)
    table = torch.cat([F.pad(-2 * patches, (0, 0, 0, spare)), squares[:, None]], 1).T.contiguous()
    budget = _CHUNK_DISTANCES * (1 if tiles.is_cpu else 256)
    found = []
    for chunk in F.pad(tiles, (0, 1), value=1).split(max(_LEAST_CHUNK, budget // len(patches))):
        distances = (chunk @ table).view(len(chunk), members, groups)
        leading = distances.amin(1).topk(count, largest=False, sorted=False).indices
        within = distances.gather(2, leading[:, None].expand(-1, members, -1))
        best = within.flatten(1).topk(count, largest=False, sorted=False).indices
        found.append(best // count * groups + leading.gather(1, best % count))
    return torch.cat(found).clamp_max(len(patches) - 1)  # a tile with NaN may pick a spare
