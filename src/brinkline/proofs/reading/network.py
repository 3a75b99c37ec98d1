"""A user's model as a graph, checked against the model itself."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.jit import optimized_execution  # type: ignore[attr-defined]

from brinkline.core.errors import InputError
from brinkline.core.model import Meter, Model
from brinkline.inputs.borrowing import generator_states
from brinkline.inputs.classifier import Classifier
from brinkline.inputs.outputs import Form, Reader
from brinkline.proofs.graphs.graph import Graph, Unprovable
from brinkline.proofs.graphs.maps import Pick
from brinkline.proofs.reading.building import Builder, NoRule, Value
from brinkline.proofs.reading.traced import Traced
from brinkline.proofs.reading.tracing import Tracer

_ONE_OUTPUT = (Form.ONE_LOGIT, Form.ONE_PROBABILITY)
_AGREEMENT = 5e-3  # of the largest score; TF32 on a GPU is this coarse


@dataclass
class Network:
    graph: Graph  # ends in one logit for each class
    reader: Reader
    heads: list[Callable[[Tensor], Tensor]]  # the model's last steps, which the graph stops before

    def scores(self, logits: Tensor) -> Tensor:
        """What the judge would see, from the graph's last node."""
        outputs = logits[:, 1:] if self.reader.form in _ONE_OUTPUT else logits
        if self.reader.form is Form.ONE_PROBABILITY and not self.heads:
            outputs = outputs + 0.5
        for step in reversed(self.heads):
            outputs = step(outputs.contiguous())
        return self.reader.scores(outputs.reshape(len(logits), -1))

    def by_logit(self, wanted: Tensor) -> Tensor:
        """A mask over the judge's columns, as one over the graph's logits."""
        places = torch.arange(self.graph.nodes[-1].size, device=wanted.device)
        return wanted[:, places.clamp_max(wanted.shape[1] - 1)]


def read_network(
    classifier: Classifier, reader: Reader, points: Tensor, judged: Model, room: int
) -> Network:
    """`judged` is what the judge calls. Raises `Unprovable`, with the reason."""
    scores, generators = judged.scores(points), generator_states()
    first, second = (
        _trace(classifier, reader, row[None], judged.meter, room) for row in points[[0, -1]]
    )
    if generators != generator_states():
        raise Unprovable("the model draws random numbers from a global generator")
    contents, again = first.graph.contents(), second.graph.contents()
    if not all(each.sum().isfinite() for each in contents if isinstance(each, Tensor)):
        raise Unprovable("the model holds a constant that is not finite")
    if len(contents) != len(again) or not all(map(_are_equal, contents, again)):
        raise Unprovable("the model computes something else each time that it is called")
    ours = first.scores(first.graph.values(points)[-1])
    if (
        ours.shape != scores.shape
        or not (ours - scores).abs().max() <= _AGREEMENT * ours.abs().max()
    ):
        raise Unprovable(
            "the model's scores are not those of the operations that it was seen to do"
        )
    return first


def _trace(classifier: Classifier, reader: Reader, row: Tensor, meter: Meter, room: int) -> Network:
    tracer = Tracer(Builder(row.device, room), classifier.network)
    start = tracer.start(row)
    try:
        # Fused TorchScript kernels would go round the tracer.
        with torch.no_grad(), optimized_execution(False), tracer:
            output = Model(classifier, meter)(start)
    except InputError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[-1:]
        failure = Unprovable(f"the model's operations could not be followed ({''.join(reason)})")
        raise tracer.refusal or failure from error
    finally:
        tracer.is_open = False
    if tracer.refusal:
        raise tracer.refusal
    builder, heads = tracer.builder, list[Callable[[Tensor], Tensor]]()
    value = builder.operand(output.labels) if isinstance(output, Traced) else None
    if not isinstance(value, Value):
        raise Unprovable("the model's output is not computed from its input by torch")
    try:
        while (last := builder.node_of(value)) in tracer.heads:
            before, step = tracer.heads[last]
            # One output is read against a threshold, which only a single sigmoid carries to zero.
            if reader.form in _ONE_OUTPUT and (heads or before.names.numel() > 1):
                break
            value = before
            heads.append(step)
    except NoRule as error:
        raise Unprovable("the model's output does not depend on its input") from error
    if reader.form is Form.LABELS and not heads:
        Graph.leading_to(builder.nodes, last)  # names the operation, if one is to blame
        raise Unprovable("the model returns labels, and no scores were found behind them")
    if reader.form in _ONE_OUTPUT:
        second = torch.tensor([0.0, 1.0]).to(value.names)
        middle = 0.5 if reader.form is Form.ONE_PROBABILITY and not heads else 0
        value = value.through(
            Pick(second, torch.zeros_like(second).long(), 1), (1, 2), -middle * second
        )
    elif not builder.nodes[last].maps or builder.nodes[last].larger_of:
        value = builder.sum((value, 1))
    return Network(Graph.leading_to(builder.nodes, builder.node_of(value)), reader, heads)


def _are_equal(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    return type(one) is type(other) and one == other
