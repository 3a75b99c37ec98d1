"""Turn one call's arguments into problems to solve."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor

from brinkline.adapt.eot import vote_shares
from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Meter, Model
from brinkline.core.norms import clip
from brinkline.core.problem import Problem
from brinkline.evaluation.access import Access, find_access, queried_model, read_cap
from brinkline.evaluation.identity import noted_outputs
from brinkline.evaluation.keywords import OF_THE_RUN, Common, Run
from brinkline.evaluation.surrogate import (
    GivenSurrogate,
    build_surrogate,
    declared_twin,
    read_surrogate,
)
from brinkline.inputs import probes
from brinkline.inputs.arguments import read_count, read_device, read_goal, read_normalisation
from brinkline.inputs.borrowing import first_weight, in_eval_mode, on_device, own_process_state
from brinkline.inputs.classifier import Classifier, Logits, Scores
from brinkline.inputs.columns import read_columns
from brinkline.inputs.data import Data, LazyRows, open_data, own_answers
from brinkline.inputs.estimators.labels import own_indices
from brinkline.inputs.layout import Layout
from brinkline.inputs.mislabelling import check_labels
from brinkline.inputs.outputs import Form, Reader
from brinkline.inputs.pixels import read_pixels
from brinkline.inputs.rejection import declared_reject
from brinkline.inputs.threat import read_threat
from brinkline.search.cheap_passes import fitting_batch_size
from brinkline.training.folder import load_model

__all__ = ["Common", "Setting", "open_setting"]

# Rows are attacked a part at a time, so that working memory does not grow with the data. A part is
# also what a journal keeps and a worker claims, so a dearer model gets smaller ones.
_PART_VALUES, _PART_ROWS = 1 << 21, (8, 1024)
_PART_BATCHES, _FEWEST_FOR_A_RACE = 2, 64
_BLIND_PARTS = 8
_GPU_FACTOR = 16
_HELD_VALUES = 1 << 26  # more than this is streamed, if the data allows it
_VOTES = 32


@dataclass
class Setting:
    whole: Problem  # its rows stay on the CPU. If they are streamed, only `part` has their values
    source: LazyRows | None
    is_streamed: bool
    network: Callable[..., Any]
    classifier: Classifier  # around the user's own network
    single_draw: Model  # for a random model, whole.model is a vote among many of these
    logits: Logits  # what the surrogate calls
    given: GivenSurrogate | None
    access: Access
    layout: Layout
    device: torch.device
    is_random: bool
    outputs: list[float] | None  # a few, which tell this model from others with the same weights
    described: dict[str, Any]  # for the result's details
    findings: list[Finding]
    options: Common
    run: Run
    parts: int
    set_up_queries: int
    started: float

    def part(self, rows: Tensor) -> Problem:
        part, device = self.whole.take(rows), self.device
        goal = replace(
            part.goal, label=part.goal.label.to(device), wanted=part.goal.wanted.to(device)
        )
        x, threat = part.x, part.threat.to(device)
        if self.is_streamed and self.source is not None:
            x = self.layout.apply(self.source[rows])
        # This moves only values that are outside by rounding: the rest were refused.
        x = clip(x.to(device), threat.lower, threat.upper)
        return replace(part, x=x, goal=goal, key=part.key.to(device), threat=threat)

    def rows_of(self, index: int, parts: int) -> Tensor:
        return torch.arange(*(len(self.whole) * edge // parts for edge in (index, index + 1)))


@contextmanager
def open_setting(
    model: Any, data: Any, norm: Any, eps: Any, **options: Unpack[Common]
) -> Iterator[Setting]:
    """Check every input. On leaving, the model and the global generators are as they were."""
    unknown = options.keys() - (Common.__optional_keys__ - OF_THE_RUN)
    if unknown:
        raise InputError(f"unknown option {min(unknown)!r}")
    seed = read_count(options.get("seed", 0), "seed", least=0)
    device = read_device(options.get("device"))
    with own_process_state(seed), ExitStack() as borrowed:

        def borrow(model: Any, weights: Any = None) -> Any:
            network = load_model(
                model, weights=weights, trust_code=options.get("trust_code", False)
            )
            if device is not None:
                network = on_device(network, device)
            borrowed.enter_context(in_eval_mode(network))
            if probes.is_remote(network):
                borrowed.enter_context(network)  # type: ignore[arg-type]
            return network

        network, surrogate = borrow(model, options.get("weights")), options.get("surrogate")
        stand_in = None if surrogate is None else borrow(surrogate)
        yield _read_setting(network, stand_in, data, norm, eps, options)


def _read_setting(
    network: Callable[..., Any], stand_in: Any, data: Any, norm: Any, eps: Any, options: Common
) -> Setting:
    started, findings = time.perf_counter(), _declared_findings(network)
    options["reject"] = declared_reject(network, options.get("reject"))
    limit, batch_size = (
        None if options.get(name) is None else read_count(options.get(name), name)
        for name in ("limit", "batch_size")
    )
    device, precision = _home_of(network, options)
    # The change is never held in half precision: 1/255 is below its resolution.
    dtype = torch.promote_types(precision, torch.float32)
    opened = open_data(data, network, limit, dtype, findings, options)
    source = None if isinstance(opened.x, Tensor) else opened.x
    is_streamed = source is not None and "run" in options and source.shape.numel() > _HELD_VALUES
    x = _span_of(opened.x) if is_streamed else opened.x[:]
    rows = opened.x if is_streamed else x

    meter = Meter(batch_size or 4, cap=read_cap(options.get("queries"), len(rows)))
    classifier = Classifier(network, precision)
    classifier, layout = probes.find_input(classifier, meter, rows[:1].to(device), findings)
    columns = read_columns(opened.table, network, options)
    threat = read_threat(layout, x, norm, eps, options.get("bounds", (0, 1)), columns, findings)
    threat, x = read_pixels(options.get("pixels"), threat, x, findings)
    mean, std = read_normalisation(layout, x, options.get("mean"), options.get("std"), device)
    classifier, x = replace(classifier, mean=mean, std=std), layout.apply(x)

    sample = layout.apply(rows[probes.sample_of(torch.arange(len(rows)))]).to(device)
    far = probes.far_points(sample, threat.to(device))
    probed = torch.cat([sample, far])
    outputs = Model(classifier, meter).scores(probed)
    reader = Reader.of(outputs, 2 if opened.y is None else int(opened.y.max()) + 1)
    if reader.form is not Form.LOGITS:
        findings.append(Finding("input", f"The model's output was read as {reader.form.value}."))
    judged = Model(Scores(classifier, reader), meter)
    answers = partial(
        own_answers, Model(lambda x: judged.forward(layout.apply(x)), meter), rows, device
    )
    y = answers(torch.arange(len(rows))) if opened.y is None else opened.y
    targets, reject = own_indices(network, options.get("targets"), "target"), options.get("reject")
    goal = read_goal(y, targets, reject, reader, limit, opened.class_names)
    is_random = probes.is_random(judged, sample, far, threat)
    if not is_random:
        probes.check_rows_are_independent(judged, sample, far)

    twin = declared_twin(classifier, device)
    guided = stand_in is not None or twin is not None
    access = find_access(classifier, reader, meter, probed, outputs, guided)
    if access == "gradients":
        logits, surrogate = build_surrogate(twin or classifier, reader, meter, sample, batch_size)
        findings += check_labels(answers, y, reader.classes) if opened.y is not None else []
    else:
        logits, surrogate = queried_model(classifier, reader, meter, sample, batch_size)
        stand_in = twin.network if stand_in is None and twin is not None else stand_in
    given = None
    if stand_in is not None:
        stand_in = classifier.with_network(on_device(stand_in, device))
        given = read_surrogate(stand_in, logits, meter, probed, reject, batch_size, access)
    if is_streamed:
        x = x.new_full((), math.nan).expand(len(rows), *x.shape[1:])
    key = randomness.row_keys(options.get("seed", 0), len(x))
    model = vote_shares(judged, _VOTES) if is_random else judged
    asked = Model(classifier, meter)
    noted = noted_outputs(asked, probed, outputs, threat.to(device), access == "labels", is_random)
    return Setting(
        Problem(x, goal, key, threat, model, surrogate),
        source,
        is_streamed,
        network,
        classifier,
        judged,
        logits,
        given,
        access,
        layout,
        device,
        is_random,
        noted,
        {"access": access, **_names(opened), **columns.details()},
        findings,
        options,
        options.get("run", Run()),
        _count_parts(len(x), surrogate, sample[:1], knows_batch_size=batch_size is None),
        meter.forward,
        started,
    )


def _declared_findings(network: Any) -> list[Finding]:
    declared = getattr(network, "findings", None)
    return [f for f in declared if isinstance(f, Finding)] if isinstance(declared, list) else []


def _home_of(network: Any, options: Common) -> tuple[torch.device, torch.dtype]:
    weight, device = first_weight(network), read_device(options.get("device"))
    if weight is not None:
        return device or weight.device, weight.dtype
    declared = getattr(network, "precision", None)
    precision = declared if isinstance(declared, torch.dtype) else torch.float32
    return device or torch.device("cpu"), precision


def _span_of(rows: Tensor | LazyRows) -> Tensor:
    """Two rows that stand for all that are streamed, when the bounds are checked."""
    return torch.stack([torch.full(rows.shape[1:], end, dtype=rows.dtype) for end in (0, 1)])


def _names(data: Data) -> dict[str, Any]:
    kinds = ("class_names", "feature_names", "row_names")
    return {kind: names for kind in kinds if (names := getattr(data, kind)) is not None}


def _count_parts(rows: int, surrogate: Model, row: Tensor, knows_batch_size: bool) -> int:
    """From the model and the data alone, since the split can change a verdict."""
    least, most = _PART_ROWS
    most = min(max(_PART_VALUES // row.numel(), least), most) * (_GPU_FACTOR if row.is_cuda else 1)
    parts = -(-rows // most)
    if rows < 2 * _FEWEST_FOR_A_RACE:
        return parts
    if not surrogate.differentiable:  # nothing tells what a pass costs
        return max(parts, min(rows // (2 * _FEWEST_FOR_A_RACE), _BLIND_PARTS))
    batch = surrogate.meter.batch_size if knows_batch_size else fitting_batch_size(surrogate, row)
    return max(parts, rows // max(_PART_BATCHES * batch, _FEWEST_FOR_A_RACE))
