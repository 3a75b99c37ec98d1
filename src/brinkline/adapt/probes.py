"""Direct probes of the gradient that reaches the input, and of the output's saturation."""

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.goal import Goal
from brinkline.core.model import Model

_VANISHED = 1e-30  # a probability whose gradient is lost in float32
_SATURATED_SHARE = 0.2
_EXPLODED = 1e8  # times the logits' spread, over the data's


def saturated_share(logits: Tensor) -> float:
    """Of the rows, those whose softmax is one-hot; 0 if they are too few to matter."""
    if logits.shape[1] < 2:
        return 0.0
    share = float((logits.float().softmax(1).topk(2).values[:, 1] < _VANISHED).float().mean())
    return share if share > _SATURATED_SHARE else 0.0


def input_symptom(model: Model, x: Tensor, goal: Goal) -> str:
    """For a model whose gradients failed in no layer that could be told."""
    try:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            logits = model(x)
            (gradient,) = torch.autograd.grad(goal.margin(logits).sum(), x)
    except (InputError, RuntimeError):
        return "Shattered gradient: none reaches the input."
    model.meter.backward += len(x)
    size = gradient.flatten(1).abs().amax(1)
    if size.isnan().any():
        return "Shattered gradient: it is NaN at the input."
    if (size == 0).any():
        return "Vanishing gradient: it is zero at the input."
    if (size * x.detach().std() > _EXPLODED * logits.detach().std()).any():
        return "Exploding gradient: it is far too large at the input."
    return "Shattered gradient: it does not account for how the output moves."
