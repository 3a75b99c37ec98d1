"""The remedies that a model's diagnosis suggests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from brinkline.adapt.diagnosis import Diagnosis, diagnose
from brinkline.adapt.probes import gradients_agree
from brinkline.adapt.remedy import DIAGNOSIS_ROWS, Remedy
from brinkline.adapt.replaying import Replayed
from brinkline.adapt.watching import Event, Operations, Submodules
from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.inputs.classifier import Logits
from brinkline.inputs.outputs import Form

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

    @property
    def has_faults(self) -> bool:
        return self.suspect or bool(self.diagnosis.symptoms)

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
        return every if self.has_faults else every[1:]


def examine(logits: Logits, pilot: Problem, reject: int | None) -> list[Examination]:
    """The ways of watching that found something, the cheapest first."""
    bare, network = Remedy(logits, Operations(), reject), logits.classifier.network
    found = _look_closely(bare, pilot)
    if found[0].diagnosis.is_split and not any(e.diagnosis.bridges for e in found):
        bare = replace(bare, row_by_row=True)
        found += _look_closely(bare, pilot)
    if any(e.has_faults for e in found) and isinstance(network, nn.Module):
        found.insert(0, _look(replace(bare, eyes=Submodules(network)), pilot, False))
    if pilot.surrogate.scripted:
        replayed = replace(logits, classifier=replace(logits.classifier, network=Replayed(network)))
        found += _look_closely(replace(bare, logits=replayed), pilot)
    return [examination for examination in found if examination.remedies()]


def _look_closely(bare: Remedy, pilot: Problem) -> list[Examination]:
    eyes = Operations()
    found = [_look(replace(bare, eyes=eyes), pilot, not pilot.surrogate.differentiable)]
    if Event.CUSTOM_BACKWARD in eyes.events and _backward_differs(bare, pilot):
        found.append(_look(replace(bare, eyes=Operations(overrules_backward=True)), pilot, True))
    if Event.THRESHOLD in eyes.events:
        found.append(_look(replace(bare, eyes=Operations(smooths_thresholds=True)), pilot, True))
    return found


def _look(bare: Remedy, pilot: Problem, suspect: bool) -> Examination:
    x, moved = (bare.one_batch(batch) for batch in nearby_batches(pilot))
    pilot.model.meter.forward += 2 * len(x)
    try:
        return Examination(bare, diagnose(bare, x, moved), suspect)
    except (InputError, RuntimeError):
        # Watching changes what a forward pass may do, so some models fail under it.
        return Examination(bare, Diagnosis(), suspect=True)


def _backward_differs(bare: Remedy, pilot: Problem) -> bool:
    """Whether custom backward passes are other than the derivatives of their forward passes."""
    own, true = (
        Model(replace(bare, eyes=Operations(overrules_backward=overrules)), pilot.model.meter)
        for overrules in (False, True)
    )
    return not gradients_agree(own, true, _repeated(pilot.x, DIAGNOSIS_ROWS))


def nearby_batches(pilot: Problem) -> tuple[Tensor, Tensor]:
    """Far enough apart to cross coarse steps, in a direction that compression does not erase."""
    x = _repeated(pilot.x, DIAGNOSIS_ROWS)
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
    by_column = x.ndim == 2 and len(pilot) > 1
    size = pilot.x.std(0 if by_column else None, correction=min(1, pilot.x.numel() - 1))
    moved = x + 0.25 * noise * size.nan_to_num().clamp_min(1e-3)
    return torch.clamp(moved, pilot.threat.lower, pilot.threat.upper)
