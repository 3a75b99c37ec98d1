"""Input reductions: principal components (Bhagoji et al. 2018) and a median (Xu et al. 2018).

Both keep a row's shape, so that any net can follow them and attacks are measured on the raw rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.inputs.arguments import read_count
from brinkline.inputs.borrowing import own_process_state

_SPARE_COMPONENTS, _POWER_ITERATIONS = 20, 6


class PCA(nn.Module):
    """Keeps only the part of each row that lies along the leading principal components."""

    mean: Tensor
    axes: Tensor

    def __init__(self, features: int, components: int) -> None:
        super().__init__()
        self.features, self.components = features, read_count(components, "components")
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("axes", torch.eye(components, features))

    @classmethod
    def of(cls, x: Tensor, components: int) -> "PCA":
        rows = x.flatten(1)
        most = min(rows.shape)
        if read_count(components, "components") > most:
            raise InputError(f"this data has at most {most} components, not {components}")
        made, rank = cls(rows.shape[1], components), min(components + _SPARE_COMPONENTS, most)
        made.mean = rows.mean(0)
        with own_process_state(0):
            _, _, axes = torch.pca_lowrank(rows, rank, niter=_POWER_ITERATIONS)
        made.axes = axes[:, :components].T.contiguous()
        return made

    def forward(self, x: Tensor) -> Tensor:
        coordinates = F.linear(x.flatten(1) - self.mean, self.axes)
        return torch.addmm(self.mean, coordinates, self.axes).view(x.shape)

    def extra_repr(self) -> str:
        return f"features={self.features}, components={self.components}"


class MedianFilter(nn.Module):
    """Each value becomes the median of a square around it; of two middle values, the upper."""

    def __init__(self, size: int = 2, channels_last: bool = False) -> None:
        super().__init__()
        self.size, self.channels_last = read_count(size, "the median's size"), channels_last

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, 1) if self.channels_last else x
        before, after = self.size // 2, (self.size - 1) // 2
        padded = F.pad(x, (before, after, before, after), mode="replicate")
        (height, width), offsets = x.shape[2:], range(self.size)
        values = [padded[:, :, i : i + height, j : j + width] for i in offsets for j in offsets]
        # Passes of a bubble sort over whole images: many times faster than `median` on windows.
        for _ in range(len(values) - len(values) // 2):
            largest, smaller = values[0], []
            for value in values[1:]:
                smaller.append(torch.minimum(largest, value))
                largest = torch.maximum(largest, value)
            values = smaller
        return largest.movedim(1, -1) if self.channels_last else largest

    def extra_repr(self) -> str:
        return f"size={self.size}"
