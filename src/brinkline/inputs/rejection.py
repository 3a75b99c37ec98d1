"""Models that may decline to answer."""

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.inputs.outputs import Form, Reader, unwrap

_FAR = 1e4  # log-odds that stand in for those of a probability of 0 or 1
# What a model may say of its rows and classes, and stays true when it is given a threshold.
_DECLARED = """
    class_names class_codes classes feature_names categories unused_features
    framing input_shape precision takes_unit_range findings
"""


def declared_reject(network: Any, given: int | None = None) -> int | None:
    """The output that means "no answer": the caller's, or else the model's `reject_class`."""
    return getattr(network, "reject_class", None) if given is None else given


def read_threshold(value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < 1):
        raise InputError(f"a threshold is a probability from 0 up to, but not, 1; not {value!r}")
    return float(value)


def class_odds(logits: Tensor) -> Tensor:
    """Each class's log-odds against all the others. Unlike probabilities, they never saturate."""
    top = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.topk(1).indices, True)
    shares = logits.log_softmax(1)
    others = shares.masked_fill(top | shares.isneginf(), -_FAR)
    return shares - torch.where(top, others.logsumexp(1, True), (-others.exp()).log1p())


class RejectBelow(nn.Module):
    """`model`, with one more output that wins when the top probability is below `threshold`.

    `model` returns logits, or else say `probabilities=True`.
    """

    reject_class = -1

    def __init__(self, model: Any, threshold: float, *, probabilities: bool = False) -> None:
        super().__init__()
        if not callable(model):
            raise InputError(f"the model must be a module or a function, not {model!r}")
        self.model, self.threshold = model, read_threshold(threshold)
        self.gives_probabilities = probabilities
        for name in _DECLARED.split():
            if not isinstance(value := getattr(model, name, self), nn.Module):
                vars(self)[name] = value
        if declared_reject(self.model) is not None:
            raise InputError("the model has a reject output already")

    def probabilities(self, x: Tensor) -> Tensor:
        return self.class_logits(x).softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        odds = class_odds(self.class_logits(x))
        # No top probability is as low as this floor, which keeps the column at the others' scale.
        share = max(self.threshold, 0.5 / odds.shape[1])
        return F.pad(odds, (0, 1), value=math.log(share / (1 - share)))

    def class_logits(self, x: Tensor) -> Tensor:
        outputs = unwrap(self.model(x), x)
        forms = (Form.LOGITS, Form.PROBABILITIES), (Form.ONE_LOGIT, Form.ONE_PROBABILITY)
        form = forms[outputs.shape[1] == 1][self.gives_probabilities]
        return Reader(form, outputs.shape[1]).logits(outputs)
