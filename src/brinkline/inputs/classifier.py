"""A user's callable to the two models of a problem: the judge's and the searches'."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.model import Meter, Model, is_out_of_memory
from brinkline.inputs.borrowing import first_weight
from brinkline.inputs.class_names import texts_in
from brinkline.inputs.layout import as_declared
from brinkline.inputs.outputs import Reader, unwrap


@dataclass(frozen=True)
class Classifier:
    """A network, and how rows in the data's units are fed to it."""

    network: Callable[..., Any]
    dtype: torch.dtype
    mean: Tensor | None = None
    std: Tensor | None = None
    answers_in: tuple[str, ...] = ()  # the labels, if they are text and so must its answers be

    def __call__(self, x: Tensor) -> Tensor:
        try:
            output = self.network(self._prepare(x))
            return unwrap(self._indices(output) if self.answers_in else output, x)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"the model failed on a batch of shape {tuple(x.shape)} with "
                f"{type(error).__name__}: {error}"
            ) from error

    def _indices(self, output: Any) -> Tensor:
        if (answers := texts_in(output)) is None:
            raise InputError(
                f"the labels are text, such as {self.answers_in[0]!r}, but the model answers in "
                "numbers. Give class indices as labels, or give the model a list class_names"
            )
        places = {label: place for place, label in enumerate(self.answers_in)}
        return torch.tensor([places.get(answer, -1) for answer in answers.tolist()])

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
        dtype = self.dtype if weight is None else weight.dtype
        return replace(self, network=network, dtype=dtype, answers_in=())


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
