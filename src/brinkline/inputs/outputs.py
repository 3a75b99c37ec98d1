"""Whatever a model returns to one score per class."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.core.errors import InputError

_LEAST_SHARE = 1e-30


class Form(Enum):
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    ONE_LOGIT = "the logit of class 1, out of two classes"
    ONE_PROBABILITY = "the probability of class 1, out of two classes"
    LABELS = "labels"


@dataclass(frozen=True)
class Reader:
    form: Form
    classes: int

    @classmethod
    def of(cls, outputs: Tensor, least_classes: int) -> "Reader":
        """Tell the form from a sample of unwrapped outputs."""
        if outputs.shape[1] == 1 and not outputs.is_floating_point():
            return cls(Form.LABELS, max(least_classes, int(outputs.max()) + 1, 2))
        known = outputs[~outputs.isnan().any(1)].double()
        shares = bool(((known >= 0) & (known <= 1)).all())
        if outputs.shape[1] == 1:
            if least_classes > 2 and bool((known == known.round()).all()):
                return cls(Form.LABELS, max(least_classes, int(known.max()) + 1))
            return cls(Form.ONE_PROBABILITY if shares else Form.ONE_LOGIT, 2)
        shares = shares and bool(((known.sum(1) - 1).abs() < 0.02).all())
        return cls(Form.PROBABILITIES if shares else Form.LOGITS, outputs.shape[1])

    def scores(self, outputs: Tensor) -> Tensor:
        """Scores whose largest is exactly the model's own answer."""
        if self.form is Form.LABELS:
            # Classes that the data never names are all wrong, and get the last column.
            known = (outputs[:, 0] >= 0) & (outputs[:, 0] < self.classes)
            answers = torch.where(known, outputs[:, 0].long(), self.classes)
            return F.one_hot(answers, self.columns).float()
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.form is Form.ONE_LOGIT:
            return torch.cat([torch.zeros_like(outputs), outputs], 1)
        if self.form is Form.ONE_PROBABILITY:
            return torch.cat([1 - outputs, outputs], 1)
        return outputs

    def logits(self, outputs: Tensor) -> Tensor:
        scores = self.scores(outputs)
        if self.form in (Form.PROBABILITIES, Form.ONE_PROBABILITY):
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        return scores

    def inner_logits(self, values: Tensor, reject: int | None = None) -> Tensor | None:
        """A tensor from inside the model, laid out as `logits` are; None if it cannot be.

        Scores that lack the `reject` column get one that never wins.
        """
        if values.ndim != 2:
            return None
        if values.shape[1] == 1 and self.classes == 2 + (reject is not None):
            values = torch.cat([torch.zeros_like(values), values], 1)
        if reject is not None and values.shape[1] == self.classes - 1:
            place, never = reject % self.classes, values.detach().amin(1, keepdim=True) - 1
            values = torch.cat([values[:, :place], never, values[:, place:]], 1)
        if self.form is Form.LABELS and values.shape[1] >= self.classes:
            named, unnamed = values[:, : self.classes], values[:, self.classes :]
            never = named.detach().amin(1, keepdim=True) - 1
            return torch.cat([named, torch.cat([unnamed, never], 1).amax(1, keepdim=True)], 1)
        return values if values.shape[1] == self.columns else None

    @property
    def columns(self) -> int:
        return self.classes + (self.form is Form.LABELS)


def unwrap(output: Any, x: Tensor) -> Tensor:
    """The model's main output, shaped (rows, columns)."""
    if not isinstance(output, Tensor):
        output = _main_entry(output)
        try:
            output = torch.as_tensor(output)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"the model returned a {type(output).__name__}, not scores or class indices"
            ) from None
    values: Tensor = output.to(x.device)
    if len(x) == 1 and values.ndim < 2:
        values = values.reshape(1, -1)  # a squeeze() in the model drops the batch of one
    if values.shape[:1] != x.shape[:1] or sum(size > 1 for size in values.shape[1:]) > 1:
        raise InputError(
            f"the model returned shape {tuple(values.shape)} for {len(x)} rows; "
            "a classifier returns (rows, classes)"
        )
    # A needless view would look like a step between the logits and the output.
    return values if values.ndim == 2 else values.reshape(len(x), -1)


def unsaturated(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Two sets of outputs to compare: probabilities as logarithms, in which small ones count."""
    if first.is_floating_point() and ((first >= 0) & (first <= 1)).all():
        first, second = (each.double().clamp_min(_LEAST_SHARE).log() for each in (first, second))
    return first, second


def _main_entry(output: Any) -> Any:
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, Mapping):
        if "logits" in output or len(output) == 1:
            return output.get("logits", next(iter(output.values())))
        raise InputError(
            f"the model returned the entries {list(output)}; name the class scores 'logits'"
        )
    first = output[0] if isinstance(output, tuple | list) and output else None
    # onnxruntime and Keras return lists of arrays; a list of flat ones has one for each row.
    if isinstance(first, Tensor) or getattr(first, "ndim", 0) > 1:
        return first
    return output
