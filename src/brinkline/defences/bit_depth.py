"""Bit-depth reduction (Xu et al. 2018; Guo et al. 2018)."""

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.inputs.arguments import read_count

_MOST_BITS = 24  # all that float32 holds


class BitDepth(nn.Module):
    """Rounds values in 0..1 to the nearest of 2**bits evenly spaced levels."""

    def __init__(self, bits: int = 3) -> None:
        super().__init__()
        self.bits = read_count(bits, "bits")
        if self.bits > _MOST_BITS:
            raise InputError(f"bits must be at most {_MOST_BITS}, not {bits!r}")

    def forward(self, x: Tensor) -> Tensor:
        top = float(2**self.bits - 1)
        return torch.round(x * top) / top

    def extra_repr(self) -> str:
        return f"bits={self.bits}"
