"""Questions put to a model on a few rows, before any budget is spent."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Meter, Model
from brinkline.core.rows import spread
from brinkline.core.threat import Threat
from brinkline.inputs.borrowing import generator_states
from brinkline.inputs.classifier import Classifier
from brinkline.inputs.layout import Layout, find_layout
from brinkline.inputs.outputs import unsaturated
from brinkline.inputs.torch_use import TorchUse

_SAMPLE_ROWS = 4
_HALVINGS, _REPEATS = 10, 10
_RARE_REPEATS = 100
_BOUNDARY_PASSES = 50  # what the whole search for noise may cost


@dataclass(frozen=True)
class OnArrays:
    """A function that takes NumPy arrays, as one that takes tensors."""

    function: Callable[..., Any]

    def __call__(self, x: Tensor) -> Any:
        return self.function(x.detach().cpu().numpy())


def find_input(
    classifier: Classifier, meter: Meter, row: Tensor, findings: list[Finding]
) -> tuple[Classifier, Layout]:
    """How the model takes its rows. A function that is written for NumPy is given arrays."""
    if isinstance(classifier.network, nn.Module) or is_remote(classifier.network):
        return classifier, find_layout(Model(classifier, meter), row, findings)
    on_arrays = replace(classifier, network=OnArrays(classifier.network))
    try:
        # NumPy warns whenever it mixes a tensor with an array.
        with TorchUse() as seen, warnings.catch_warnings(action="ignore"):
            layout = find_layout(Model(classifier, meter), row, findings)
    except InputError as on_tensors:
        try:
            return on_arrays, find_layout(Model(on_arrays, meter), row, findings)
        except InputError as failure:
            if str(failure) == str(on_tensors):
                raise
            raise InputError(f"{on_tensors}. Given a NumPy array, {failure}") from on_tensors
    if seen.wants_arrays and not hasattr(classifier.network, "surrogate"):
        with suppress(InputError):
            Model(on_arrays, meter).scores(layout.apply(row))
            return on_arrays, layout
    return classifier, layout


def is_remote(network: Any) -> bool:
    return getattr(network, "is_remote", False) is True


def sample_of(x: Tensor) -> Tensor:
    """A few rows from all over the data, which may be sorted by class."""
    return spread(x, _SAMPLE_ROWS)


def far_points(sample: Tensor, threat: Threat) -> Tensor:
    """Two opposite corners of the box, where the range of a model's outputs shows."""
    reach = 10 * sample.abs().max() + 1
    signs = randomness.signs(randomness.row_keys(0, 1), sample.shape[1:]).to(sample)
    corners = torch.clamp(torch.cat([signs, -signs]) * reach, threat.lower, threat.upper)
    return threat.on_grid(corners)


def is_random(model: Model, sample: Tensor, first: Tensor, far: Tensor, threat: Threat) -> bool:
    """`first` are the scores that `sample` has got once, in a call of its own."""
    if not model.meter.affords(3 * len(sample)):
        return False

    def varies(repeats: int) -> bool:
        return any(_differ(first, model.scores(sample)) for _ in range(repeats))

    generators = generator_states()
    if varies(2):
        return True
    # A step that is taken on only some calls can give the same scores many times running.
    draws = generators != generator_states() and model.meter.affords(_RARE_REPEATS * len(sample))
    if draws and varies(_RARE_REPEATS):
        return True
    # Labels and saturated scores hide noise, except on the boundary between two answers.
    if not (first.sort(1).values.diff() == 0).any() and not (first.amax(1) == 1).any():
        return False
    if not model.meter.affords(_BOUNDARY_PASSES):
        return False
    points = torch.cat([sample, far])
    answers = model.scores(points).argmax(1)
    others = points[answers != answers[0]]
    if len(others) == 0:
        return False
    ends = torch.stack([points[0], others[0]])
    for _ in range(_HALVINGS):
        middle = threat.to(ends.device).on_grid(ends.mean(0, keepdim=True))
        ends[int(model.scores(middle).argmax() != answers[0])] = middle[0]
    seen = model.scores(ends).argmax(1)
    return any(not torch.equal(seen, model.scores(ends).argmax(1)) for _ in range(_REPEATS))


def check_rows_are_independent(model: Model, sample: Tensor, far: Tensor) -> None:
    if model.meter.batch_size == 1 or not model.meter.affords(4):
        return
    beside_itself, beside_other = (
        model.scores(torch.cat([sample[:1], other[:1]]))[:1] for other in (sample, far)
    )
    if _differ(beside_itself, beside_other):
        raise InputError(
            "rows interact: the model's output for one row depends on the other rows in its "
            "batch. Likely causes are a batch norm in train mode or a statistic taken over the "
            "batch. Fix the model, or pass batch_size=1 (--batch-size 1) to classify rows alone"
        )


def _differ(first: Tensor, second: Tensor) -> bool:
    """By more than rounding, however saturated the scores are, or however far from zero."""
    first, second = unsaturated(first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0))
    size, spread = first.abs().max(), first.max() - first.min()
    return bool((first - second).abs().max() > 1e-5 * size.minimum(spread + size / 25))
