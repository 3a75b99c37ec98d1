"""Decide once whether a model can be proved, and how far; then prove each part of the rows."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.evaluation.preparing.setting import Setting
from brinkline.inputs import probes
from brinkline.inputs.borrowing import on_device
from brinkline.inputs.classifier import Classifier
from brinkline.proofs.bounding.precision import coarse_products
from brinkline.proofs.bounding.reach import Reach
from brinkline.proofs.budget import Budget, Spent
from brinkline.proofs.graphs.graph import Graph, TooLarge, Unprovable
from brinkline.proofs.plan import Method, Plan
from brinkline.proofs.reading.network import read_network
from brinkline.proofs.verifier import Verifier

# A processor core does some 2e10 of these products a second.
PLANS = {
    "quick": Plan(Method.CROWN, room=1 << 22, crown_work=5e8, crown_patience=24),
    "standard": Plan(
        Method.SLOPES,
        room=1 << 23,
        crown_work=1.5e9,
        crown_patience=24,
        work=2e9,
        mean_work=1.5e7,
        patience=4,
    ),
    "thorough": Plan(Method.BRANCHING, crown_work=5e10, work=1e11, patience=16),
}
_VACUOUS = 10  # intervals that miss by this many times the spread of the scores prove nothing


class Prover:
    """`reason` says why nothing can be proved, or is None."""

    def __init__(self, setting: Setting, plan: Plan) -> None:
        self.reason: str | None = None
        self.findings: list[Finding] = []
        self.verifier: Verifier | None = None
        try:
            self.verifier = self._prepare(setting, plan)
        except TooLarge:
            self.reason = "the model is too large" + _more_effort(plan)
        except Unprovable as why:
            self.reason = str(why)
        if self.reason:
            self.findings = [Finding("no-proof", f"No proof was tried: {self.reason}.")]

    def prove(self, judge: Judge, between: Callable[[Tensor], None] | None = None) -> Tensor:
        """Each row's `Method`. Counterexamples that turn up go to the judge.

        `between` is told which rows the cheap methods left, before the dear ones start on them.
        """
        assert self.verifier
        with judge.stage("proofs"):
            progress = self.verifier.bound(judge)
            if between is not None:
                self.verifier.finish_near_misses(judge, progress)
        if between is not None:
            between((progress.method <= Method.NONE) & ~judge.success)
        with judge.stage("proofs"):
            self.verifier.refine(judge, progress)
        gave_up = progress.method == Method.OUT_OF_BUDGET
        return progress.method.masked_fill(gave_up & judge.success, Method.NONE)

    def _prepare(self, setting: Setting, plan: Plan) -> Verifier:
        classifier = _open_to_view(setting)
        sample = setting.part(probes.sample_of(setting.whole.all_rows()))
        Reach.of(sample.threat, sample.x)  # refuses the other norms
        points = torch.cat([sample.x, probes.far_points(sample.x, sample.threat)])
        network = read_network(classifier, setting.logits.reader, points, sample.model, plan.room)
        self.findings += _coarseness(network.graph, setting.device)
        verifier, scores = Verifier(network, plan), sample.model.scores(sample.x)
        if _affords_crown(verifier, sample.take(sample.all_rows()[:1]), scores[:1]):
            return verifier
        margins, bounds = verifier.by_intervals(sample, scores)
        logits, missed_by = bounds.centre[-1], -margins.spare.amax(1).amin(1)
        if not (missed_by < _VACUOUS * (logits.amax(1) - logits.amin(1))).any():
            raise TooLarge
        message = (
            f"Only intervals were tried: the model is too large for CROWN{_more_effort(plan)}."
        )
        self.findings.append(Finding("weak-proof", message))
        return Verifier(network, replace(plan, strongest=Method.INTERVALS))


def tally(methods: Tensor) -> dict[str, int]:
    """How many rows each method proved, and on how many the budget ran out."""
    counts = {each.name.lower(): int((methods == each).sum()) for each in Method}
    return {name: count for name, count in counts.items() if count and name != "none"}


def _open_to_view(setting: Setting) -> Classifier:
    """The model, or the module that a model from outside torch declares to be its equal."""
    network = setting.network
    if setting.is_random:
        raise Unprovable("the model's output is random")
    if setting.whole.model.meter.cap is not None or probes.is_remote(network):
        raise Unprovable("the model may only be queried")
    if isinstance(twin := getattr(network, "exact_module", None), nn.Module):
        return setting.classifier.with_network(on_device(twin, setting.device))
    if isinstance(reason := getattr(network, "no_proof", None), str):
        raise Unprovable(reason.rstrip("."))
    if hasattr(network, "exact_module"):
        raise Unprovable("the model has no exact translation to torch")
    if setting.access != "gradients":
        raise Unprovable("the model computes outside torch")
    return setting.classifier


def _coarseness(graph: Graph, device: torch.device) -> list[Finding]:
    coarse = coarse_products(device)
    if not any(type(each) in coarse for node in graph.nodes for each in node.maps):
        return []
    message = (
        "The model multiplies in TF32 or bfloat16 here, so proofs allow for much more rounding. "
        "If it is deployed in full float32, turn those off in torch.backends to prove more rows."
    )
    return [Finding("weak-proof", message)]


def _affords_crown(verifier: Verifier, row: Problem, scores: Tensor) -> bool:
    if math.isinf(verifier.plan.crown_work):
        return True
    try:
        verifier.by_crown(row, scores, Budget(verifier.plan.crown_work))
    except Spent:
        return False
    return True


def _more_effort(plan: Plan) -> str:
    return "" if math.isinf(plan.crown_work) else " at this effort (certify allows more)"
