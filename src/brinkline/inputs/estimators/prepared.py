"""A pipeline's transformers as torch layers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brinkline.inputs.estimators.pipeline import Preparation, dense
from brinkline.inputs.estimators.structure import Linear
from brinkline.inputs.estimators.twins import linear_layer

_STEP = 1e-6  # of a value's size, for finite differences
_MOST_VALUES = 1 << 22  # in one call of the transformers


def preparing_layers(preparation: Preparation) -> list[nn.Module]:
    if not preparation.steps:
        return []
    if preparation.shape.affine and not preparation.categories:
        return [linear_layer(Linear(dense(preparation.slope).T, preparation.offset))]
    return [Transformers(preparation)]


class Transformers(nn.Module):
    """Calls scikit-learn's own. Their slope is known if they are affine, and else measured."""

    def __init__(self, preparation: Preparation) -> None:
        super().__init__()
        self.preparation = preparation

    def forward(self, x: Tensor) -> Tensor:
        return _Transform.apply(x, self.preparation)  # type: ignore[no-any-return]


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, preparation: Preparation) -> Tensor:
        context.x, context.preparation = x.detach().cpu().numpy().copy(), preparation
        context.z = preparation(context.x)
        return torch.tensor(context.z, device=x.device)

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor, None]:
        preparation, weights = context.preparation, pull.cpu().numpy()
        if preparation.shape.affine:
            gradient = weights @ preparation.slope.T
        else:
            gradient = _by_differences(preparation, context.x, context.z, weights)
        return torch.tensor(gradient, device=pull.device), None


def _by_differences(
    preparation: Preparation, x: np.ndarray, z: np.ndarray, pull: np.ndarray
) -> np.ndarray:
    step, gradient = _STEP * (abs(x) + 0.01), np.empty_like(x)
    row, column = np.indices(x.shape).reshape(2, -1)
    size = max(_MOST_VALUES // max(x.shape[1], z.shape[1]), 1)
    for start in range(0, len(row), size):
        rows, columns = row[start : start + size], column[start : start + size]
        moved = x[rows]
        moved[np.arange(len(rows)), columns] += step[rows, columns]
        gradient[rows, columns] = ((preparation(moved) - z[rows]) * pull[rows]).sum(1)
    return gradient / step  # type: ignore[no-any-return]
