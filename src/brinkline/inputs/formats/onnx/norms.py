"""The ONNX operators that normalise, and dropout."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.inputs.formats.program import Unsupported


def _refuse_training(name: str, training_mode: Any) -> None:
    if training_mode:
        raise Unsupported(f"it has a {name} in train mode")


def _dropout(x: Tensor, ratio: Any = 0.5, training_mode: Any = None, seed: int = 0) -> Tensor:
    _refuse_training("Dropout", training_mode)
    return x


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
) -> Tensor:
    _refuse_training("BatchNormalization", training_mode)
    return F.batch_norm(x, mean, var, scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return F.layer_norm(x, shape, scale, bias, epsilon)
    return F.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    # Before opset 21 there is one scale for each group.
    scale, bias = (t.repeat_interleave(x.shape[1] // len(t)) for t in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Dropout": _dropout,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": lambda x, scale, axis=-1, epsilon=1e-5: (
        scale * F.rms_norm(x, x.shape[axis:], eps=epsilon)
    ),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis, torch.finfo(x.dtype).tiny),
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(
        x, size, alpha, beta, bias
    ),  # onnxruntime takes odd sizes only, where the two agree
}
