"""Adversarial training, in five ways."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.threat import Threat
from brinkline.defences.fitting import Step, adam
from brinkline.training.collapse import Collapse, Watch
from brinkline.training.examples import Divergence, Memory, Strides, divergence, examples, scaled
from brinkline.training.job import Job
from brinkline.training.muon import muon

# The full radius from the first step can drive a net to one constant answer.
RAMP = 0.3
_PAST_THE_RADIUS = 1.1  # makes up for what so short an attack misses
_CROSSING = 2.5  # radii that the steps of an attack with no memory cover together
_CARRIED_STRIDE = 0.5  # a longer one would wipe out what was carried
_FAST = Strides(1, random_start=True, stride=1.25)
_LOGIT_PAIRING = 1e-4
_LEAST_SCALE = 5  # radii


def adversarial(
    job: Job,
    *,
    method: Literal["pgd", "fgsm", "fast", "trades", "cascade"] = "pgd",
    steps: int | None = None,
    carry: bool | None = None,
    beta: float | None = None,
) -> nn.Module:
    """`steps` is the training attack's; `carry` is for pgd, and `beta` for trades."""
    threat = job.threat
    if threat.norm.sparse:
        raise InputError(f"adversarial training works in linf and l2, not in {threat.norm.name}")
    if threat.eps is None or not threat.eps.any():
        raise InputError("adversarial training needs a radius above zero")
    if not job.blueprint.can_be_attacked:
        raise InputError(
            "the architecture gives no gradient for its input, so the training attack would have "
            "nothing to follow. Remove any detach or no_grad, and put rounding in bl.BPDA"
        )
    run, accepted = _METHODS[method]
    given = {"steps": steps, "carry": carry, "beta": beta}
    options = {name: value for name, value in given.items() if value is not None}
    if idle := options.keys() - accepted:
        raise InputError(f"{min(idle)} has no meaning for the method {method}")
    trainee = _Trainee(job, _new_network(job), threat)
    return run(trainee, **options) or trainee.network


def _new_network(job: Job) -> nn.Module:
    network, eps = job.new_network(), job.threat.eps
    if job.blueprint.name and job.x.ndim == 2 and eps is not None:
        # Standardising a column that varies less than the radius would magnify the attack.
        std = network.get_buffer("0.std")
        std.clamp_min_(_LEAST_SCALE * eps.to(std))
    return network


@dataclass(frozen=True)
class _Trainee:
    job: Job
    network: nn.Module
    threat: Threat

    def logits(self, x: Tensor) -> Tensor:
        return self.job.logits(self.network, x)

    def threat_at(self, step: Step) -> Threat:
        return scaled(self.threat, min(1, step.share / RAMP))

    def attack(self, rule: Strides, x: Tensor, y: Tensor, step: Step) -> Tensor:
        return examples(self.job, self.network, rule, x, y, self.threat_at(step), step.seed)


def _pgd(trainee: _Trainee, steps: int | None = None, carry: bool = True) -> None:
    """Madry et al. (2018). With `carry`, each row's attack goes on from epoch to epoch, as in
    Zheng et al. (2020), so that two steps do the work of many."""
    job, memory = trainee.job, Memory(trainee.job.x if carry else torch.empty(0))
    steps = steps or (2 if carry else 10)
    stride = min(1, _CROSSING / steps)
    if carry:
        trainee = replace(trainee, threat=scaled(trainee.threat, _PAST_THE_RADIUS))

    def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
        (x, y), threat = batch, trainee.threat
        if carry and step.epoch:
            start = memory.recall(step.rows, x, threat)
            rule = Strides(steps, stride=min(stride, _CARRIED_STRIDE), change=start)
        else:
            rule = Strides(steps, random_start=True, stride=stride)
        moved = trainee.attack(rule, x, y, step)
        if carry:
            memory.keep(step.rows, moved - x, threat)
        return F.cross_entropy(trainee.logits(moved), y)

    # Muon's long steps could wreck a net that comes with weights, or with layers of other kinds.
    optimiser, epochs = (adam, 8) if job.blueprint.name in (None, "mlp") else (muon, 4)
    carried = {"changes": memory.codes}
    job.fit(trainee.network, loss, usual_epochs=epochs, optimiser=optimiser, carried=carried)


def _fgsm(trainee: _Trainee) -> None:
    """Goodfellow et al. (2015): half the clean loss and half the loss under FGSM."""

    def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
        x, y = batch
        both = torch.cat([x, trainee.attack(Strides(1), x, y, step)])
        return F.cross_entropy(trainee.logits(both), y.repeat(2))

    trainee.job.fit(trainee.network, loss)


def _fast(trainee: _Trainee) -> None:
    """Wong et al. (2020): one long step from a random start, for as long as that holds."""
    watch = Watch(trainee.job, trainee.network, _FAST)

    def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
        x, y = batch
        return F.cross_entropy(trainee.logits(trainee.attack(_FAST, x, y, step)), y)

    def watched(batch: Sequence[Tensor], step: Step) -> Tensor:
        watch.look(step)
        return loss(batch, step)

    try:
        trainee.job.fit(trainee.network, watched, usual_epochs=10, carried=watch.state)
    except Collapse as collapse:
        trainee.job.warnings.append(str(collapse))
        watch.go_back()


def _trades(trainee: _Trainee, steps: int = 10, beta: float = 6.0) -> None:
    """Zhang et al. (2019): the clean loss, and `beta` times how far an attack moves the output."""

    def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
        x, y = batch
        with torch.no_grad():
            trainee.network.eval()
            rule = Divergence(steps, stride=min(1, _CROSSING / steps), clean=trainee.logits(x))
            trainee.network.train()
        moved, clean = trainee.attack(rule, x, y, step), trainee.logits(x)
        return F.cross_entropy(clean, y) + beta * divergence(clean, trainee.logits(moved)).mean()

    trainee.job.fit(trainee.network, loss)


def _cascade(first: _Trainee, steps: int = 10) -> nn.Module:
    """Na et al. (2018): a second net also learns from iterated attacks on a finished first one."""
    job, bim = first.job, Strides(steps, stride=min(1, _CROSSING / steps))

    def train(trainee: _Trainee, stage: str, *inherited: Tensor) -> None:
        def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
            x, y, *ready = batch
            own = -(-len(x) // 2) if ready else len(x)
            moved = trainee.attack(_FAST, x[:own], y[:own], step)
            logits = trainee.logits(torch.cat([x, moved, *(rows[own:] for rows in ready)]))
            apart = torch.sub(*logits.chunk(2)).square().sum(1).mean()
            return F.cross_entropy(logits, y.repeat(2)) + _LOGIT_PAIRING * apart

        job.fit(trainee.network, loss, (job.x, job.y, *inherited), stage=stage)

    train(first, "First net")
    inherited = job.by_batch(
        lambda x, y: examples(job, first.network, bim, x, y, first.threat, 0), job.x, job.y
    )
    second = replace(first, network=_new_network(job))
    train(second, "Second net", inherited)
    return second.network


_METHODS: dict[str, tuple[Any, set[str]]] = {
    "pgd": (_pgd, {"steps", "carry"}),
    "fgsm": (_fgsm, set()),
    "fast": (_fast, set()),
    "trades": (_trades, {"steps", "beta"}),
    "cascade": (_cascade, {"steps"}),
}
