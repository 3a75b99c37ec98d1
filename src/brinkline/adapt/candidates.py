"""The remedies that a model's diagnosis suggests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from brinkline.adapt.diagnosis import Diagnosis, diagnose
from brinkline.adapt.remedy import Remedy
from brinkline.adapt.replaying import Replayed
from brinkline.adapt.watching import Event, Operations, Submodules
from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.model import Model
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.problem import Problem
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.classifier import Logits
from brinkline.inputs.outputs import Form

_DIAGNOSIS_ROWS = 5
_MANY_FAULTS = 32


@dataclass(frozen=True)
class Examination:
    """One way of watching the model, and what it showed."""

    bare: Remedy
    diagnosis: Diagnosis
    suspect: bool  # watching alone, which overrules `no_grad`, may help

    @property
    def is_tangled(self) -> bool:
        """As when a loop is watched, step by step. That is slow, and seldom the best remedy."""
        return len(self.diagnosis.symptoms) > _MANY_FAULTS

    def remedies(self) -> list[Remedy]:
        """The simplest first. A healthy model has none."""
        found = self.diagnosis
        # The last tensor is the output itself, unless that is a label.
        inner = found.taps if self.bare.logits.reader.form is Form.LABELS else found.taps[:-1]
        taps = [None, *dict.fromkeys(inner[-1:] + inner[:1])]
        bridge_sets = [found.bridges] if found.bridges else []
        bridge_sets += [found.bridges | found.loose] if found.loose else []
        if isinstance(self.bare.eyes, Submodules):
            return [replace(self.bare, bridges=b, tap=tap) for b in bridge_sets for tap in taps]
        every = [replace(self.bare, bridges=b, tap=tap) for b in ({}, *bridge_sets) for tap in taps]
        return every if self.suspect or found.symptoms else every[1:]


def examine(logits: Logits, pilot: Problem, reject: int | None) -> list[Examination]:
    """The ways of watching that found something, the cheapest first."""
    plain, network = pilot.surrogate, logits.classifier.network
    x, moved = nearby_batches(pilot)

    def look(logits: Logits, eyes: Operations | Submodules, suspect: bool) -> list[Examination]:
        bare = Remedy(logits, eyes, reject)
        plain.meter.forward += 2 * len(x)
        try:
            found = Examination(bare, diagnose(bare, x, moved), suspect)
        except (InputError, RuntimeError):
            # Watching changes what a forward pass may do, so some models fail under it.
            found = Examination(bare, Diagnosis({}, {}, {}, {}, []), suspect=True)
        return [found] if found.remedies() else []

    def look_closely(logits: Logits, suspect: bool) -> list[Examination]:
        eyes = Operations()
        found = look(logits, eyes, suspect)
        if Event.CUSTOM_BACKWARD in eyes.events and _backward_differs(logits, pilot, x):
            found += look(logits, Operations(overrules_backward=True), True)
        if Event.THRESHOLD in eyes.events:
            found += look(logits, Operations(smooths_thresholds=True), True)
        return found

    found = look_closely(logits, not plain.differentiable)
    if found and isinstance(network, nn.Module):
        found = look(logits, Submodules(network), False) + found
    if plain.scripted:
        replayed = replace(logits.classifier, network=Replayed(network))
        found += look_closely(replace(logits, classifier=replayed), not plain.differentiable)
    return found


def _backward_differs(logits: Logits, pilot: Problem, x: Tensor) -> bool:
    """Whether custom backward passes are other than the derivatives of their forward passes."""

    def direction(eyes: Operations) -> Tensor:
        with own_process_state(0):
            model = Model(Remedy(logits, eyes), pilot.model.meter)
            return EUCLIDEAN.steepest(model.gradient(x, lambda z: z.amax(1) - z.mean(1))[2])

    try:
        own, true = direction(Operations()), direction(Operations(overrules_backward=True))
    except (InputError, RuntimeError):
        return True
    return bool(dot(own, true).median() < 0.99)


def nearby_batches(pilot: Problem) -> tuple[Tensor, Tensor]:
    """Far enough apart to cross coarse steps, in a direction that compression does not erase."""
    x = _repeated(pilot.x, _DIAGNOSIS_ROWS)
    return x, _shaken(pilot, x.lerp(x.roll(1, 0), 0.25), seed=0)


def noisy_batches(pilot: Problem, rows: int) -> Iterator[Tensor]:
    x = _repeated(pilot.x, rows)
    for seed in range(1 << 30):
        pilot.model.meter.forward += rows
        yield _shaken(pilot, x, seed)


def _repeated(x: Tensor, rows: int) -> Tensor:
    return x[torch.arange(rows, device=x.device) % len(x)]


def _shaken(pilot: Problem, x: Tensor, seed: int) -> Tensor:
    noise = randomness.normal(randomness.row_keys(seed, len(x)).to(x.device), x.shape[1:]).to(x)
    size = pilot.x.std(0) if x.ndim == 2 and len(pilot) > 1 else pilot.x.std()
    moved = x + 0.25 * noise * size.nan_to_num().clamp_min(1e-3)
    return torch.clamp(moved, pilot.threat.lower, pilot.threat.upper)
