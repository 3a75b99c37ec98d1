"""A user's callable to the two models of a problem: the judge's and the searches'."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.model import Meter, Model, is_out_of_memory
from brinkline.inputs.borrowing import first_weight
from brinkline.inputs.layout import as_declared
from brinkline.inputs.outputs import Reader, unwrap


@dataclass(frozen=True)
class Classifier:
    """A network, and how rows in the data's units are fed to it."""

    network: Callable[..., Any]
    dtype: torch.dtype
    mean: Tensor | None = None
    std: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        try:
            return unwrap(self.network(self._prepare(x)), x)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"the model failed on a batch of shape {tuple(x.shape)} with "
                f"{type(error).__name__}: {error}"
            ) from error

    def _prepare(self, x: Tensor) -> Tensor:
        if self.mean is not None:
            x = x - self.mean
        if self.std is not None:
            x = x / self.std
        x = as_declared(x, self.network)
        # Always a copy, since some models write to their input.
        return x.to(self.dtype, copy=self.mean is None and self.std is None)

    def with_network(self, network: Callable[..., Any]) -> "Classifier":
        weight = first_weight(network)
        return replace(self, network=network, dtype=self.dtype if weight is None else weight.dtype)


@dataclass(frozen=True)
class Scores:
    """What the judge calls."""

    classifier: Classifier
    reader: Reader

    def __call__(self, x: Tensor) -> Tensor:
        return self.reader.scores(self.classifier(x))


class Logits(Scores):
    """What the searches call."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.reader.logits(self.classifier(x))


def gives_gradients(logits: Logits, sample: Tensor, meter: Meter) -> bool:
    """Whether a backward pass reaches the input without an error."""
    model = Model(logits, meter)
    try:
        with torch.enable_grad():
            x = sample.clone().requires_grad_()
            total = model(x).sum()
            meter.backward += len(x)
            torch.autograd.grad(total, x)
    except (InputError, RuntimeError) as error:
        return is_out_of_memory(error)
    return True
