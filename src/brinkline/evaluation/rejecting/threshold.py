"""Give a model that has no reject output a threshold."""

from typing import Any

from torch import nn

from brinkline.core.errors import InputError
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.inputs.outputs import Form
from brinkline.inputs.rejection import RejectBelow

_USUAL_THRESHOLD = 0.5


def rejecting(
    model: Any, data: Any, threshold: float | None, common: dict[str, Any]
) -> tuple[Any, float | None, dict[str, Any]]:
    """The model with a reject output, the threshold if that had to be added, and its options."""
    alone: dict[str, Any] = common | {"surrogate": None}
    with open_setting(model, data, "linf", None, **alone) as setting:
        network, form = setting.network, setting.logits.reader.form
        has_own_rule = setting.options["reject"] is not None
    common = common | {"weights": None}  # the network has them now
    if has_own_rule:
        return network, None, common
    if form is Form.LABELS:
        raise InputError(
            "the model returns labels, which have no probability to reject by. Name the label "
            "that means 'no answer' with reject= (--reject)"
        )
    threshold = _USUAL_THRESHOLD if threshold is None else threshold
    probabilities = form in (Form.PROBABILITIES, Form.ONE_PROBABILITY)
    made = RejectBelow(network, threshold, probabilities=probabilities)
    # A model from outside torch keeps the module that gives its gradients.
    twin = None if isinstance(network, nn.Module) else getattr(network, "surrogate", None)
    if isinstance(twin, nn.Module) and common.get("surrogate") is None:
        common["surrogate"] = RejectBelow(twin, threshold, probabilities=probabilities)
    return made, made.threshold, common
