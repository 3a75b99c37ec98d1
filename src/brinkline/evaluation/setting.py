"""Turn one call's arguments into problems to solve."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from brinkline.adapt.eot import vote_shares
from brinkline.adapt.wary import WaryJudge
from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.model import Meter, Model
from brinkline.core.norms import clip
from brinkline.core.problem import Problem
from brinkline.evaluation.surrogate import GivenSurrogate, build_surrogate, read_surrogate
from brinkline.inputs import probes
from brinkline.inputs.arguments import read_count, read_device, read_goal, read_normalisation
from brinkline.inputs.borrowing import first_weight, in_eval_mode, on_device, own_process_state
from brinkline.inputs.classifier import Classifier, Logits, Scores
from brinkline.inputs.data import read_data
from brinkline.inputs.layout import Layout, find_layout
from brinkline.inputs.outputs import Form, Reader
from brinkline.inputs.rejection import declared_reject
from brinkline.inputs.threat import read_threat
from brinkline.training.folder import load_model

# Rows are attacked a part at a time, so that working memory does not grow with the data.
_PART_VALUES = 1 << 21
_PART_ROWS = (8, 1024)
_VOTES = 32


class Common(TypedDict, total=False):
    """Keywords that every entry point takes."""

    bounds: Any
    mean: Any
    std: Any
    targets: Any
    reject: int | None
    surrogate: Any  # a model for the searches to run on, in any form that the model may take
    seed: int
    limit: int | None
    batch_size: int | None
    device: str | torch.device | None
    progress: Callable[[int, int], None] | None  # told the rows done and the rows in all


@dataclass
class Setting:
    whole: Problem  # its rows stay on the CPU
    network: Callable[..., Any]
    single_draw: Model  # for a random model, whole.model is a vote among many of these
    logits: Logits  # what the surrogate calls
    given: GivenSurrogate | None
    layout: Layout
    device: torch.device
    is_random: bool
    findings: list[Finding]
    options: Common
    started: float

    def solve(self, work: Callable[[Judge], None]) -> tuple[Tensor, Tensor]:
        """Run `work` on a judge for each part. Returns the examples and their distances."""
        whole, report = self.whole, self.options.get("progress") or (lambda done, total: None)
        adversarial, distance = torch.empty_like(whole.x), whole.x.new_empty(len(whole))
        report(0, len(whole))
        for rows in whole.all_rows().tensor_split(-(-len(whole) // self._part_size())):
            part = self.part(rows)
            judge = WaryJudge(part, self.single_draw) if self.is_random else Judge(part)
            work(judge)
            adversarial.index_copy_(0, rows, judge.adversarial.cpu())
            distance[rows] = judge.distance.cpu()
            report(int(rows[-1]) + 1, len(whole))
        return self.layout.restore(adversarial), distance

    def part(self, rows: Tensor) -> Problem:
        part, device = self.whole.take(rows), self.device
        goal = replace(
            part.goal, label=part.goal.label.to(device), wanted=part.goal.wanted.to(device)
        )
        threat = part.threat.to(device)
        # This moves only values that are outside by rounding: the rest were refused.
        x = clip(part.x.to(device), threat.lower, threat.upper)
        return replace(part, x=x, goal=goal, key=part.key.to(device), threat=threat)

    def _part_size(self) -> int:
        least, most = _PART_ROWS
        scale = 1 if self.device.type == "cpu" else 16
        return scale * min(max(_PART_VALUES // self.whole.x[0].numel(), least), most)


@contextmanager
def open_setting(
    model: Any, data: Any, norm: Any, eps: Any, **options: Unpack[Common]
) -> Iterator[Setting]:
    """Check every input. On leaving, the model and the global generators are as they were."""
    unknown = options.keys() - Common.__optional_keys__
    if unknown:
        raise InputError(f"unknown option {min(unknown)!r}")
    seed = read_count(options.get("seed", 0), "seed", least=0)
    device = read_device(options.get("device"))
    with own_process_state(seed), ExitStack() as borrowed:

        def borrow(model: Any) -> Any:
            network = load_model(model)
            if device is not None:
                network = on_device(network, device)
            borrowed.enter_context(in_eval_mode(network))
            return network

        network, surrogate = borrow(model), options.get("surrogate")
        stand_in = None if surrogate is None else borrow(surrogate)
        yield _read_setting(network, stand_in, data, norm, eps, options)


def _read_setting(
    network: Callable[..., Any], stand_in: Any, data: Any, norm: Any, eps: Any, options: Common
) -> Setting:
    started, findings = time.perf_counter(), list[Finding]()
    options["reject"] = declared_reject(network, options.get("reject"))
    limit, batch_size = (
        None if options.get(name) is None else read_count(options.get(name), name)
        for name in ("limit", "batch_size")
    )
    weight = first_weight(network)
    device = read_device(options.get("device")) or (
        torch.device("cpu") if weight is None else weight.device
    )
    # The change is never held in half precision: 1/255 is below its resolution.
    precision = torch.float32 if weight is None else weight.dtype
    x, y = read_data(data, limit, torch.promote_types(precision, torch.float32), findings)

    meter = Meter(batch_size or 4)
    classifier = Classifier(network, precision)
    layout = find_layout(Model(classifier, meter), x[:1].to(device), findings)
    threat = read_threat(layout, x, norm, eps, options.get("bounds", (0, 1)))
    mean, std = read_normalisation(layout, x, options.get("mean"), options.get("std"), device)
    classifier, x = replace(classifier, mean=mean, std=std), layout.apply(x)

    sample = probes.sample_of(x).to(device)
    far = probes.far_points(sample, threat.to(device))
    reader = Reader.of(Model(classifier, meter).scores(torch.cat([sample, far])), int(y.max()) + 1)
    if reader.form is not Form.LOGITS:
        findings.append(Finding("input", f"The model's output was read as {reader.form.value}."))
    goal = read_goal(y, options.get("targets"), options.get("reject"), reader, limit)
    judged = Model(Scores(classifier, reader), meter)
    is_random = probes.is_random(judged, sample, far)
    if not is_random:
        probes.check_rows_are_independent(judged, sample, far)
    logits, surrogate = build_surrogate(classifier, reader, meter, sample, batch_size)
    key = randomness.row_keys(options.get("seed", 0), len(x))
    whole = Problem(
        x, goal, key, threat, vote_shares(judged, _VOTES) if is_random else judged, surrogate
    )
    given = None
    if stand_in is not None:
        stand_in = classifier.with_network(on_device(stand_in, device))
        rows = torch.cat([sample, far])
        given = read_surrogate(stand_in, logits, meter, rows, options.get("reject"), batch_size)
    return Setting(
        whole, network, judged, logits, given, layout, device, is_random, findings, options, started
    )
