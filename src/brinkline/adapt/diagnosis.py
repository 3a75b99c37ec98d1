"""Find where a forward pass loses its gradient, by comparing it with finite differences.

The model runs on two nearby batches. Where one tensor's change follows an earlier tensor's, the
derivative between the two must say so. If it does not, something between them masks the gradient.
"""

from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor

from brinkline.adapt.changes import Change, followed, measure_changes, resemblance
from brinkline.adapt.remedy import Bridge, Remedy, Tap
from brinkline.adapt.watching import Place
from brinkline.core.norms import EUCLIDEAN

_FOLLOWS, _FAINTLY = 0.3, 0.05  # the least cosines between two changes
_LONG_CHAIN = 4  # of bridges between tensors of one shape
_HEALTHY = 0.25  # the share of that cosine which the derivative must account for
_FAR_OFF = 300  # times the ratio of the changes, for a derivative to be called huge or tiny


class Symptom(Enum):
    """What is the matter with a derivative, and the kind of masking that this is."""

    MISSING = ("missing", "Shattered")
    ZERO = ("zero", "Shattered")
    NAN = ("NaN", "Shattered")
    WRONG = ("wrong", "Shattered")
    RANDOM = ("different on every call", "Stochastic")
    TINY = ("far too small", "Vanishing")
    HUGE = ("far too large", "Exploding")


@dataclass(frozen=True)
class Diagnosis:
    symptoms: dict[Place, Symptom] = field(default_factory=dict)
    bridges: dict[Place, Bridge] = field(default_factory=dict)
    # Tensors with no history that resemble no earlier one, and where they may have come from.
    gaps: dict[Place, list[Place]] = field(default_factory=dict)
    # For those of the gaps that do resemble one, but faintly.
    loose: dict[Place, Bridge] = field(default_factory=dict)
    # The bridges, with one in place of each long chain of them; empty if there is no such chain.
    spanning: dict[Place, Bridge] = field(default_factory=dict)
    # Tensors that rank the classes as the output does, the innermost first.
    taps: list[Tap] = field(default_factory=list)
    is_split: bool = False  # the model took the batch apart, so that some steps went unseen


def diagnose(remedy: Remedy, x: Tensor, moved: Tensor) -> Diagnosis:
    pieces: dict[Tensor, int] = {}
    changes, logits = measure_changes(remedy, x, moved, pieces.__setitem__)
    symptoms: dict[Place, Symptom] = {}
    bridges, gaps, loose, was_cut = {}, {}, {}, False
    places = list(changes)
    detached = next(iter(places), None)  # what leaves torch is detached first
    for before, (place, change) in zip([None, *places], changes.items(), strict=False):
        was_cut |= change.was_cut
        blamed = _blame(place, changes, was_cut)
        if blamed is not None:
            symptom, cosine, source = blamed
            # A bridge may span a fault that was seen already, and its far end is not to blame.
            if not symptoms.keys() & places[places.index(source) + 1 : places.index(place)]:
                symptoms[place] = symptom
            bridges[place] = _bridge(place, source, cosine, changes)
        elif change.was_cut and before and detached:
            symptoms[place], gaps[place] = Symptom.MISSING, [*dict.fromkeys([detached, before])]
            for cosine, source in followed(place, changes, _FAINTLY)[:1]:
                loose[place] = _bridge(place, source, cosine, changes)
        detached = place if change.was_cut and place in bridges else detached
    answer = logits.argmax(1)
    # What the model would have said on a row that it rejects is not known.
    answered = answer != (-1 if remedy.reject is None else remedy.reject % logits.shape[1])
    taps = [
        Tap(place, sign)
        for place, change in changes.items()
        for sign in (1, -1)
        if change.both is not None
        and (inner := remedy.as_logits(sign * change.both)) is not None
        and torch.equal(inner.argmax(1)[answered], answer[answered])
    ]
    is_split = sum(pieces.values()) >= len(x)
    return Diagnosis(symptoms, bridges, gaps, loose, _spanning(bridges, changes), taps, is_split)


def _spanning(bridges: dict[Place, Bridge], changes: dict[Place, Change]) -> dict[Place, Bridge]:
    """The errors of a loop's many bridges add up, where one across the whole loop may be true."""
    spanning = dict(bridges)
    for shape in {shape for shape, _ in bridges}:
        chain = [place for place in bridges if place[0] == shape]
        if len(chain) < _LONG_CHAIN:
            continue
        source = min(bridges[place].source for place in chain)
        ends = [place for place in changes if place[0] == shape and place >= chain[-1]]
        cosine, end = max((resemblance(changes[end], changes[source]), end) for end in ends)
        if cosine > _FOLLOWS:
            spanning = {place: b for place, b in spanning.items() if place not in chain}
            spanning[end] = _bridge(end, source, cosine, changes)
    return {} if spanning == bridges else spanning


def _bridge(place: Place, source: Place, cosine: float, changes: dict[Place, Change]) -> Bridge:
    return Bridge(source, cosine * changes[place].size / changes[source].size, abs(cosine))


def _blame(
    place: Place, changes: dict[Place, Change], was_cut: bool
) -> tuple[Symptom, float, Place] | None:
    """The symptom, cosine and source, unless a sound derivative leads to some likely source."""
    blamed = []
    for cosine, source in followed(place, changes, _FOLLOWS):
        symptom = _examine(changes[place], changes[source], cosine)
        if symptom is None:
            return None
        # In an unbroken graph, two tensors with no path between them are just parallel branches.
        if was_cut or symptom is not Symptom.MISSING:
            blamed.append((symptom, cosine, source))
    return blamed[0] if blamed else None


def _examine(change: Change, source: Change, cosine: float) -> Symptom | None:
    """None if the derivative between two tensors agrees with their changes."""

    def pull() -> Tensor | None:
        return torch.autograd.grad(
            change.along, [source.edge], retain_graph=True, allow_unused=True
        )[0]

    try:
        pulled = pull()
    except RuntimeError:  # no derivative is implemented, or a value it needs was overwritten
        return Symptom.WRONG
    if pulled is None:
        return Symptom.MISSING
    agreement = EUCLIDEAN.steepest(pulled.reshape(1, -1))[0] @ source.direction.to(pulled)
    gain = float(pulled.double().norm()) * source.size / change.size
    if float(agreement) > _HEALTHY * abs(cosine) and gain > 1 / _FAR_OFF**4:
        return None
    if source.both is not None and _agrees_by_column(pulled, source, change.size, cosine):
        return None
    if pulled.isnan().any():
        return Symptom.NAN
    if gain == 0:
        return Symptom.ZERO
    if not 1 / _FAR_OFF < gain < _FAR_OFF:
        return Symptom.TINY if gain < 1 else Symptom.HUGE
    again = pull()
    repeats = again is not None and (again - pulled).norm() < 1e-3 * pulled.norm()
    return Symptom.WRONG if repeats else Symptom.RANDOM


def _agrees_by_column(pulled: Tensor, source: Change, size: float, cosine: float) -> bool:
    """A table's columns differ in scale, so that a sound derivative can look far off as a whole."""
    moved = source.direction.view_as(pulled).to(pulled)
    scale = moved.norm(dim=0).clamp_min(1e-30)
    explained = float((pulled * moved).sum()) * source.size / size
    agreement = torch.cosine_similarity((pulled * scale).flatten(), (moved / scale).flatten(), 0)
    return abs(explained - 1) < 0.3 and float(agreement) > _HEALTHY * abs(cosine)
