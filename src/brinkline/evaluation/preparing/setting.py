"""Turn one call's arguments into problems to solve."""

import difflib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Unpack

import torch
from torch import Tensor

from brinkline.adapt.eot import vote_shares
from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Model
from brinkline.core.norms import clip
from brinkline.core.problem import Problem
from brinkline.evaluation.preparing.access import Access, find_access, queried_model
from brinkline.evaluation.preparing.keywords import OF_THE_RUN, Common, Run
from brinkline.evaluation.preparing.reading import Behaviour, Inputs, probe_model, read_inputs
from brinkline.evaluation.preparing.surrogate import (
    GivenSurrogate,
    build_surrogate,
    declared_twin,
    read_surrogate,
)
from brinkline.evaluation.storing.identity import noted_outputs
from brinkline.inputs import probes
from brinkline.inputs.arguments import read_count, read_device
from brinkline.inputs.borrowing import in_eval_mode, on_device, own_process_state
from brinkline.inputs.classifier import Classifier, Logits
from brinkline.inputs.layout import Layout
from brinkline.inputs.mislabelling import check_labels
from brinkline.inputs.rejection import declared_reject
from brinkline.inputs.tensors import LazyRows
from brinkline.search.cheap_passes import fitting_batch_size
from brinkline.training.folder import load_model

__all__ = ["Common", "Setting", "open_setting"]

# Rows are attacked a part at a time, so that working memory does not grow with the data. A part is
# also what a journal keeps and a worker claims, so a dearer model gets smaller ones.
_PART_VALUES, _PART_ROWS = 1 << 21, (8, 1024)
_PART_BATCHES, _ROWS_FOR_ANOTHER_BATCH, _FEWEST_FOR_A_RACE = 2, 32, 64
_BLIND_PARTS = 8
_GPU_FACTOR = 16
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

    @property
    def has_rough_twin(self) -> bool:
        """The model says that its declared surrogate's gradients are only a guide."""
        return getattr(self.network, "surrogate_is_rough", None) is True

    def split_finer(self, rows: int, most_parts: int) -> None:
        """For work that is slow on each row: parts of about `rows`, unless they are smaller."""
        self.parts = max(self.parts, _in_pairs(min(len(self.whole) // rows, most_parts)))

    def rows_of(self, index: int, parts: int) -> Tensor:
        return torch.arange(*(len(self.whole) * edge // parts for edge in (index, index + 1)))


@contextmanager
def open_setting(
    model: Any, data: Any, norm: Any, eps: Any, **options: Unpack[Common]
) -> Iterator[Setting]:
    """Check every input. On leaving, the model and the global generators are as they were."""
    unknown = options.keys() - (Common.__optional_keys__ - OF_THE_RUN)
    if unknown:
        close = difflib.get_close_matches(min(unknown), Common.__optional_keys__, 1, 0.8)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise InputError(f"unknown option {min(unknown)!r}{hint}")
    seed = read_count(options.get("seed", 0), "seed", least=0)
    device = read_device(options.get("device"))
    with own_process_state(seed), ExitStack() as borrowed:
        if "torch._dynamo" in sys.modules:  # or else nothing is compiled, and it is slow to import
            # Each batch size would compile anew, and remedies cannot see into compiled code.
            borrowed.enter_context(torch.compiler.set_stance("force_eager"))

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
    inputs = read_inputs(network, data, norm, eps, options, findings)
    seen = probe_model(inputs, options, findings)
    x, meter, batch_size = inputs.x, inputs.meter, options.get("batch_size")
    access, logits, surrogate, given = _choose_searched(inputs, seen, stand_in, options)
    if access == "gradients" and inputs.data.y is not None:
        classes, reject = seen.reader.classes, options["reject"]
        findings += check_labels(seen.answers, seen.goal.label, classes, reject)
    key = randomness.row_keys(options.get("seed", 0), len(x))
    model = vote_shares(seen.judged, _VOTES) if seen.is_random else seen.judged
    asked, threat = Model(inputs.classifier, meter), inputs.threat.to(inputs.device)
    return Setting(
        whole=Problem(x, seen.goal, key, inputs.threat, model, surrogate),
        source=None if isinstance(inputs.data.x, Tensor) else inputs.data.x,
        is_streamed=not isinstance(inputs.rows, Tensor),
        network=network,
        classifier=inputs.classifier,
        single_draw=seen.judged,
        logits=logits,
        given=given,
        access=access,
        layout=inputs.layout,
        device=inputs.device,
        is_random=seen.is_random,
        outputs=noted_outputs(
            asked, seen.probed, seen.outputs, threat, access == "labels", seen.is_random
        ),
        described={"access": access, **inputs.described},
        findings=findings,
        options=options,
        run=options.get("run", Run()),
        parts=_count_parts(len(x), surrogate, seen.sample[:1], knows_batch_size=batch_size is None),
        set_up_queries=meter.forward,
        started=started,
    )


def _choose_searched(
    inputs: Inputs, seen: Behaviour, stand_in: Any, options: Common
) -> tuple[Access, Logits, Model, GivenSurrogate | None]:
    """What the model offers, and what the searches run on."""
    classifier, meter, batch_size = inputs.classifier, inputs.meter, options.get("batch_size")
    twin = declared_twin(classifier, inputs.device)
    guided = stand_in is not None or twin is not None
    access = find_access(classifier, seen.reader, meter, seen.probed, seen.outputs, guided)
    if access == "gradients":
        build, searched = build_surrogate, twin or classifier
    else:
        build, searched = queried_model, classifier
        stand_in = twin.network if stand_in is None and twin is not None else stand_in
    logits, surrogate = build(searched, seen.reader, meter, seen.sample, batch_size)
    if stand_in is None:
        return access, logits, surrogate, None
    other, reject = classifier.with_network(on_device(stand_in, inputs.device)), options["reject"]
    given = read_surrogate(other, logits, meter, seen.probed, reject, batch_size, access)
    return access, logits, surrogate, given


def _declared_findings(network: Any) -> list[Finding]:
    declared = getattr(network, "findings", None)
    return [f for f in declared if isinstance(f, Finding)] if isinstance(declared, list) else []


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
    # A race's fixed cost shows on a small model, which has large batches.
    batches = max(_PART_BATCHES, batch // _ROWS_FOR_ANOTHER_BATCH)
    return max(parts, _in_pairs(rows // max(batches * batch, _FEWEST_FOR_A_RACE)))


def _in_pairs(parts: int) -> int:
    """Two processes gain only 1.5 times on three parts."""
    return parts + parts % 2 if parts > 1 else parts
