"""Passes in bfloat16, for the parts of a search that can bear their noise.

The choice follows from the processor's declared features, the model's size and a check on a few
rows, and never from a clock.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from brinkline.core.errors import InputError
from brinkline.core.model import Model
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.problem import Problem
from brinkline.search.batches import Linearised

_CHECKED_ROWS = 4
# With less than any of these, the check and the conversions cost more than they save.
_LEAST_PASSES = 100
_LEAST_PRODUCTS, _LEAST_TOTAL = 2e6, 1e10  # in one row's pass, and in all
_LEAST_USES = 64  # of each weight, in one pass of every row
_MOST_ERROR = 0.02  # of a margin, as a share of the spread of the logits
_LEAST_COSINE = 0.9  # between the two gradients, for most rows
_WEIGHTED = {"conv1d", "conv2d", "conv3d", "convolution", "linear"}


@dataclass(frozen=True)
class Rough:
    model: Model
    error: float  # the largest that the check saw in any margin


def has_native_bfloat16(device: torch.device) -> bool:
    features = torch.cpu.get_capabilities()
    return (
        device.type == "cpu"
        and bool(features.get("avx512_bf16") or features.get("amx_bf16"))
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )


def roughened(problem: Problem, rows: Tensor, passes: int) -> Rough | None:
    """The surrogate in bfloat16, if it agrees and would gain on `passes` for each of `rows`."""
    exact = problem.surrogate
    if not (
        has_native_bfloat16(problem.x.device)
        and problem.x.dtype == torch.float32
        and exact.differentiable
        and len(rows) * passes >= _LEAST_PASSES
    ):
        return None

    def attempt() -> Rough | None:
        count = min(_CHECKED_ROWS, exact.meter.batch_size)
        return _checked(problem.take(rows[:: -(-len(rows) // count)]), len(rows), passes)

    return exact.within_memory(attempt)


def _checked(sample: Problem, rows: int, passes: int) -> Rough | None:
    exact, loss_of, work = sample.surrogate, sample.goal.log_odds, _Work()

    def counted(x: Tensor) -> Tensor:
        with work:
            return exact.forward(x)

    def in_bfloat16(x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return exact.forward(x).to(x.dtype)

    here = Linearised(replace(exact, forward=counted), sample.x)
    products = work.products / len(sample)
    if (
        products < _LEAST_PRODUCTS
        or products * rows * passes < _LEAST_TOTAL
        or products * rows < _LEAST_USES * work.weights
    ):
        return None
    rough = replace(exact, forward=in_bfloat16)
    try:
        logits, _, gradient = rough.gradient(sample.x, loss_of)
    except (InputError, RuntimeError):  # some step of the model takes no bfloat16
        return None
    error = float(_spread(logits - here.logits).max())
    cosine = dot(EUCLIDEAN.steepest(gradient), EUCLIDEAN.steepest(here.gradient(loss_of)))
    if error <= _MOST_ERROR * _spread(here.logits).mean() and cosine.median() >= _LEAST_COSINE:
        return Rough(rough, error)
    return None


def _spread(logits: Tensor) -> Tensor:
    return logits.amax(1) - logits.amin(1)


class _Work(TorchFunctionMode):
    """Counts what convolutions and dense layers multiply."""

    def __init__(self) -> None:
        super().__init__()
        self.products = self.weights = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        # An exported program calls "conv2d.default".
        if getattr(func, "__name__", "").partition(".")[0] in _WEIGHTED and len(args) > 1:
            self.products += output.numel() * args[1].shape[1:].numel()
            self.weights += args[1].numel()
        return output
