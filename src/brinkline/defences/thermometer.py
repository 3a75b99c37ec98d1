"""Thermometer encoding (Buckman et al. 2018)."""

import torch
from torch import Tensor, nn

from brinkline.inputs.arguments import read_count


class Thermometer(nn.Module):
    """Each channel in 0..1 becomes `levels` channels; bit k says whether x >= k / levels."""

    def __init__(self, levels: int = 16) -> None:
        super().__init__()
        self.levels = read_count(levels, "levels", least=2)

    def forward(self, x: Tensor) -> Tensor:
        marks = torch.arange(self.levels, dtype=x.dtype, device=x.device) / self.levels
        bits = x.unsqueeze(2) >= marks.view(-1, *[1] * (x.ndim - 2))
        return bits.flatten(1, 2).to(x.dtype)

    def extra_repr(self) -> str:
        return f"levels={self.levels}"
