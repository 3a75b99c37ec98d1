"""Muon (Jordan et al. 2024) for the hidden layers, and Adam for the rest.

The steps are those of `torch.optim.Muon`, which takes no convolutions and always works in bfloat16:
on a processor that lacks it, they take twenty times as long.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.defences.fitting import NewOptimiser

_MOMENTUM = 0.9
_RATE_FACTOR = 5  # times Adam's
_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 4


class Muon(torch.optim.AdamW):
    """`weights` are in the order of their layers, so that the last matrix gives the logits."""

    def __init__(self, weights: Iterable[nn.Parameter], rate: float) -> None:
        weights = list(weights)
        super().__init__(weights, rate, weight_decay=0, fused=True)
        self.hidden = [weight for weight in weights if weight.ndim > 1][:-1]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        rate = _RATE_FACTOR * self.param_groups[0]["lr"]
        for weight in self.hidden:
            gradient, state, weight.grad = weight.grad, self.state[weight], None  # Adam skips it
            assert gradient is not None
            if not state:  # Adam reads no state back without a step count
                state.update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
            ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
            weight.sub_(orthogonalised(ahead.flatten(1)).view(weight.shape), alpha=rate)
        super().step()


def muon(rate: float) -> NewOptimiser:
    return partial(Muon, rate=rate)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with the singular values brought near 1 by Newton-Schulz."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        higher = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, higher, matrix, beta=linear)
    return matrix
