"""Direct probes of the gradient that reaches the input, and of the output's saturation."""

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.goal import Goal
from brinkline.core.model import Model
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.inputs.borrowing import own_process_state

_VANISHED = 1e-30  # a probability whose gradient is lost in float32
_SATURATED_SHARE = 0.2
_EXPLODED = 1e8  # times the logits' spread, over the data's


def saturated_share(logits: Tensor) -> float:
    """Of the rows, those whose softmax is one-hot; 0 if they are too few to matter."""
    if logits.shape[1] < 2:
        return 0.0
    share = float((logits.float().softmax(1).topk(2).values[:, 1] < _VANISHED).float().mean())
    return share if share > _SATURATED_SHARE else 0.0


def are_saturated(logits: Tensor) -> bool:
    """Whether many rows have ties or reach a common floor, so that progress would not show."""
    tied = (logits.sort(1).values.diff() == 0).any(1)
    floored = logits.amin(1) == logits.min()
    return bool(tied.float().mean() > 0.25 or floored.float().mean() > max(0.25, 1 / len(logits)))


def gradients_agree(first: Model, second: Model, x: Tensor) -> bool:
    def direction(model: Model) -> Tensor:
        with own_process_state(0):
            return EUCLIDEAN.steepest(model.gradient(x, lambda z: z.amax(1) - z.mean(1))[2])

    try:
        return bool(dot(direction(first), direction(second)).median() >= 0.99)
    except (InputError, RuntimeError):
        return False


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
