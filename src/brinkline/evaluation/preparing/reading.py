"""Read one call's data and threat model, and learn from a few rows how its model answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brinkline.core.findings import Finding
from brinkline.core.goal import Goal
from brinkline.core.model import Meter, Model
from brinkline.core.threat import Threat
from brinkline.evaluation.preparing.access import read_cap
from brinkline.evaluation.preparing.keywords import Common
from brinkline.inputs import probes
from brinkline.inputs.arguments import (
    check_unit_range,
    read_count,
    read_device,
    read_goal,
    read_normalisation,
)
from brinkline.inputs.borrowing import first_weight
from brinkline.inputs.classifier import Classifier, Scores
from brinkline.inputs.data import open_data, own_answers
from brinkline.inputs.estimators.labels import own_indices
from brinkline.inputs.layout import Layout
from brinkline.inputs.outputs import Form, Reader
from brinkline.inputs.pixels import only_real_images, read_pixels
from brinkline.inputs.tables.columns import read_columns
from brinkline.inputs.tensors import Data, LazyRows
from brinkline.inputs.threat import read_threat

_HELD_VALUES = 1 << 26  # more than this is streamed, if the data allows it
_NAMES = ("class_names", "feature_names", "row_names")


@dataclass(frozen=True)
class Inputs:
    data: Data
    rows: Tensor | LazyRows  # in the user's layout
    x: Tensor  # in the model's layout. All NaN, and of no size in memory, if the rows are streamed
    layout: Layout
    threat: Threat
    classifier: Classifier
    meter: Meter
    device: torch.device
    described: dict[str, Any]  # for the result's details


@dataclass(frozen=True)
class Behaviour:
    sample: Tensor
    probed: Tensor  # the sample, and two far points
    outputs: Tensor  # on those
    reader: Reader
    judged: Model
    answers: Callable[[Tensor], Tensor]  # from the numbers of rows
    goal: Goal
    is_random: bool


def read_inputs(
    network: Any, data: Any, norm: Any, eps: Any, options: Common, findings: list[Finding]
) -> Inputs:
    limit, batch_size = (
        None if options.get(name) is None else read_count(options.get(name), name)
        for name in ("limit", "batch_size")
    )
    device, precision = _home_of(network, options)
    # The change is never held in half precision: 1/255 is below its resolution.
    dtype = torch.promote_types(precision, torch.float32)
    opened = open_data(data, network, limit, dtype, findings, options)
    is_large = "run" in options and opened.x.shape.numel() > _HELD_VALUES
    rows = opened.x if is_large else opened.x[:]
    x = rows if isinstance(rows, Tensor) else _span_of(rows)

    meter = Meter(batch_size or 4, cap=read_cap(options.get("queries"), len(rows)))
    classifier = Classifier(network, precision, answers_in=opened.text_labels)
    classifier, layout = probes.find_input(classifier, meter, rows[:1].to(device), findings)
    columns = read_columns(opened.table, network, options)
    threat = read_threat(layout, x, norm, eps, options.get("bounds", (0, 1)), columns, findings)
    if options.get("pixels") is not None:
        options["pixels"] = read_pixels(options["pixels"])
    if options.get("pixels") == "8bit":
        threat, x = only_real_images(threat, x, findings)
    mean, std = read_normalisation(layout, x, options.get("mean"), options.get("std"), device)
    classifier, x = replace(classifier, mean=mean, std=std), layout.apply(x)
    check_unit_range(network, x, mean, std)
    if not isinstance(rows, Tensor):
        x = x.new_full((), torch.nan).expand(len(rows), *x.shape[1:])
    described = {kind: names for kind in _NAMES if (names := getattr(opened, kind)) is not None}
    described |= columns.details()
    return Inputs(opened, rows, x, layout, threat, classifier, meter, device, described)


def probe_model(inputs: Inputs, options: Common, findings: list[Finding]) -> Behaviour:
    rows, layout, classifier, meter = inputs.rows, inputs.layout, inputs.classifier, inputs.meter
    sample = layout.apply(rows[probes.sample_of(torch.arange(len(rows)))]).to(inputs.device)
    far = probes.far_points(sample, inputs.threat.to(inputs.device))
    probed, y, names = torch.cat([sample, far]), inputs.data.y, inputs.data.class_names
    outputs = torch.cat([Model(classifier, meter).scores(part) for part in (sample, far)])
    reader = Reader.of(
        outputs, len(classifier.answers_in) or (2 if y is None else int(y.max()) + 1)
    )
    if reader.form is not Form.LOGITS:
        findings.append(Finding("input", f"The model's output was read as {reader.form.value}."))
    judged = Model(Scores(classifier, reader), meter)

    def answers(numbers: Tensor) -> Tensor:
        as_given = Model(lambda x: judged.forward(layout.apply(x)), meter)
        return own_answers(as_given, rows, inputs.device, numbers)

    y = answers(torch.arange(len(rows))) if y is None else y
    targets = own_indices(classifier.network, options.get("targets"), "target")
    goal = read_goal(y, targets, options.get("reject"), reader, options.get("limit"), names)
    first = reader.scores(outputs[: len(sample)])
    is_steady = getattr(classifier.network, "is_steady", False) is True
    is_random = not is_steady and probes.is_random(judged, sample, first, far, inputs.threat)
    if not (is_steady or is_random):
        probes.check_rows_are_independent(judged, sample, far)
    return Behaviour(sample, probed, outputs, reader, judged, answers, goal, is_random)


def _home_of(network: Any, options: Common) -> tuple[torch.device, torch.dtype]:
    weight, device = first_weight(network), read_device(options.get("device"))
    if weight is not None:
        return device or weight.device, weight.dtype
    declared = getattr(network, "precision", None)
    precision = declared if isinstance(declared, torch.dtype) else torch.float32
    return device or torch.device("cpu"), precision


def _span_of(rows: LazyRows) -> Tensor:
    """Two rows that stand for all that are streamed, when the bounds are checked."""
    return torch.stack([torch.full(rows.shape[1:], end, dtype=rows.dtype) for end in (0, 1)])
