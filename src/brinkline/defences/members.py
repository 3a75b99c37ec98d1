"""Layers for running an ensemble's members on the same rows."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from brinkline.inputs.outputs import Form, Reader, unwrap


class InTurn(nn.Module):
    """Every member's logits, shaped (rows, members, classes)."""

    def __init__(self, members: Iterable[nn.Module], probabilities: bool = False) -> None:
        super().__init__()
        self.members, self.probabilities = nn.ModuleList(members), probabilities

    def forward(self, x: Tensor) -> Tensor:
        # Copies, since some nets write to their input.
        outputs = torch.stack([unwrap(member(x.clone()), x) for member in self.members], 1)
        form = Form.PROBABILITIES if self.probabilities else Form.LOGITS
        return Reader(form, outputs.shape[2]).logits(outputs)

    def constructor_arguments(self) -> dict[str, object]:
        return {"members": list(self.members), "probabilities": self.probabilities}


class GroupedLinear(nn.Module):
    """Dense layers side by side: each maps its own run of the columns. The weights start at 0."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.groups, self.inputs, self.outputs = groups, inputs, outputs
        self.weight = nn.Parameter(torch.zeros(groups, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(groups, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        by_group = x.unflatten(1, (self.groups, self.inputs)).transpose(0, 1)
        return torch.baddbmm(self.bias, by_group, self.weight).transpose(0, 1).flatten(1)

    def extra_repr(self) -> str:
        return f"groups={self.groups}, inputs={self.inputs}, outputs={self.outputs}"
