"""The attacks that make training examples."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.attacks.projected import ProjectedGradient, training_examples
from brinkline.core.norms import LINF
from brinkline.core.rows import per_row
from brinkline.core.threat import Threat
from brinkline.search.first_layer import speed_up_backward
from brinkline.search.rule import Batch, Seen, State
from brinkline.training.job import Job

_LEVELS = 127


@dataclass
class Strides(ProjectedGradient):
    """PGD whose steps are a share of the radius, from a given change if there is one."""

    stride: float = 1.0
    change: Tensor | None = None  # per row, in units of the radius

    def start(self, batch: Batch, given: Tensor | None) -> State:
        if self.change is None:
            return super().start(batch, given)
        region = batch.region
        return State(region.clip(torch.addcmul(region.origin, self.change[batch.row], region.eps)))

    def advance(self, state: State, batch: Batch, seen: Seen) -> Tensor:
        direction = batch.region.steepest(seen.gradient)
        state.point = batch.region.project(torch.add(state.point, direction, alpha=-self.stride))
        return batch.step + 1 >= self.steps


@dataclass(kw_only=True)
class Divergence(Strides):
    """TRADES's attack: away from the clean row's probabilities, whatever its label."""

    clean: Tensor  # logits

    def start(self, batch: Batch, given: Tensor | None) -> State:
        region = batch.region
        # The divergence is flat at the clean row itself.
        return State(torch.lerp(region.origin, region.random_point(batch.key), 0.01))

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return -divergence(self.clean[batch.row], logits)


def divergence(clean: Tensor, moved: Tensor) -> Tensor:
    """Per row, KL(softmax(clean) || softmax(moved))."""
    pair = moved.log_softmax(1), clean.log_softmax(1)
    return F.kl_div(*pair, reduction="none", log_target=True).sum(1)


def examples(
    job: Job, network: nn.Module, rule: Strides, x: Tensor, y: Tensor, threat: Threat, seed: int
) -> Tensor:
    with _frozen(network):
        logits = partial(job.logits, network)
        return training_examples(rule, logits, x, y, classes=job.classes, threat=threat, seed=seed)


def scaled(threat: Threat, share: float) -> Threat:
    assert threat.eps is not None
    return replace(threat, eps=threat.eps * share)


class Memory:
    """Each row's latest change, in a byte a value, for its next attack to carry on from."""

    def __init__(self, x: Tensor) -> None:
        self.codes = torch.zeros_like(x, dtype=torch.int8)

    def keep(self, rows: Tensor, change: Tensor, threat: Threat) -> None:
        change = threat.relative(change)
        scale = _LEVELS / LINF.size(change).clamp_min(1e-6)
        self.codes[rows] = change.mul_(per_row(scale, change)).round_().to("cpu", torch.int8)

    def recall(self, rows: Tensor, like: Tensor, threat: Threat) -> Tensor:
        """In units of the radius, and at its full length."""
        change = self.codes[rows].to(like)
        return change.div_(per_row(threat.norm.size(change).clamp_min(1), change))


@contextmanager
def _frozen(network: nn.Module) -> Iterator[None]:
    """As an attacker would meet it: in eval mode, and with no gradients for its weights."""
    was_training = network.training
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    layers = [m for m in network.modules() if type(m) is nn.Conv2d and "forward" not in vars(m)]
    try:
        network.eval().requires_grad_(False)
        for layer in layers:
            speed_up_backward(layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
        for weight in weights:
            weight.requires_grad_()
        network.train(was_training)
