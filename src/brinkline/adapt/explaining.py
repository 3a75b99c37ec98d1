"""What a diagnosis saw and what was done about it, in words."""

from contextlib import suppress

from torch import Tensor

from brinkline.adapt.candidates import Examination
from brinkline.adapt.locating import (
    OUR_THRESHOLD,
    SOMEWHERE,
    Layers,
    is_inside,
    locate,
    random_layer,
)
from brinkline.adapt.mirroring import Mirrored
from brinkline.adapt.probes import are_saturated
from brinkline.adapt.remedy import Remedy, Tap
from brinkline.adapt.watching import Event, Operations
from brinkline.core.errors import InputError
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.classifier import Logits

_MOST_NAMED = 3


def what_was_seen(examinations: list[Examination], remedy: Remedy | None, x: Tensor) -> str:
    """A sentence for each fault: its kind, its layers and its symptom."""
    # Only watching every operation tells one layer from the next.
    close = [e for e in examinations if isinstance(e.bare.eyes, Operations)]
    if not close:
        return ""
    seen = next((e for e in close if remedy and e.bare.eyes is remedy.eyes), close[0])
    layers = Layers()
    with suppress(InputError, RuntimeError):
        layers = locate(seen.bare, seen.bare.one_batch(x))
    tap = remedy.tap if remedy else None
    if remedy and tap and seen.bare.eyes is not remedy.eyes:
        tap = next(iter(seen.diagnosis.taps), tap)
    grouped: dict[tuple[str, str], list[str]] = {}
    faults = _faults(seen, tap, layers, x)
    for layer, fault in faults.items():
        if layer != OUR_THRESHOLD and not any(is_inside(layer, other) for other in faults):
            grouped.setdefault(fault, []).append(layer)
    return " ".join(
        f"{kind} gradient in {_listed(names)}: {symptom}."
        for (kind, symptom), names in grouped.items()
    )


def _faults(
    seen: Examination, tap: Tap | None, layers: Layers, x: Tensor
) -> dict[str, tuple[str, str]]:
    """Per layer, the kind and the symptom of its first fault."""
    eyes, faults = seen.bare.eyes, dict[str, tuple[str, str]]()
    assert isinstance(eyes, Operations)

    def note(layer: str | None, kind: str, symptom: str) -> None:
        faults.setdefault(layer or SOMEWHERE, (kind, symptom))

    if eyes.smooths_thresholds:
        note(layers.events.get(Event.THRESHOLD), "Shattered", "it thresholds or quantises values")
    if eyes.overrules_backward:
        symptom = "its backward pass is not the derivative of its forward pass"
        note(layers.events.get(Event.CUSTOM_BACKWARD), "Shattered", symptom)
    order = list(layers.made)
    after_tap = order[order.index(tap.place) + 1 :] if tap and tap.place in order else []
    for place, found in seen.diagnosis.symptoms.items():
        state, kind = found.value
        if place not in after_tap or kind in ("Stochastic", "Exploding"):
            symptom = f"the output moves with the input, but the derivative is {state}"
            note(layers.made.get(place), kind, symptom)
    if tap:
        note(layers.used.get(tap.place), *_after_scores(seen.bare, tap, x))
    if not faults and Event.NO_GRAD in layers.events:
        note(layers.events[Event.NO_GRAD], "Shattered", "it turns gradients off")
    return faults


def _after_scores(bare: Remedy, tap: Tap, x: Tensor) -> tuple[str, str]:
    """The kind and the symptom of what lies between the inner scores and the output."""
    if bare.reject is not None and tap.place[0][-1] < bare.logits.reader.classes:
        return "Misleading", "it follows the detector's score, where that beats the class scores"
    with own_process_state(0):
        if are_saturated(bare.logits(x)):
            return "Vanishing", "it saturates the class scores"
    return "Shattered", "it alters the class scores"


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def what_was_done(remedy: Remedy) -> str:
    steps = []
    learned = [callable(bridge.through) for bridge in remedy.bridges.values()]
    if not all(learned):
        steps.append("differentiated such steps as a multiple of their input (BPDA)")
    if isinstance(remedy, Mirrored):
        steps.append("kept to the changes that the step lets through (reparameterisation)")
    if any(learned):
        steps.append("differentiated a stand-in that it fitted to the step (BPDA)")
    if isinstance(remedy.eyes, Operations) and remedy.eyes.smooths_thresholds:
        steps.append("differentiated smooth steps in place of the hard ones (BPDA)")
    if isinstance(remedy.eyes, Operations) and remedy.eyes.overrules_backward:
        steps.append("differentiated the forward pass itself")
    if remedy.tap is not None:
        steps.append("attacked the logits further inside")
    return f"The search {', and '.join(steps or ['turned gradients back on'])}."


def where_random(logits: Logits, x: Tensor) -> str:
    with suppress(InputError, RuntimeError):
        return random_layer(Remedy(logits, Operations()), x)
    return SOMEWHERE


def where_output(logits: Logits, x: Tensor) -> str:
    with suppress(InputError, RuntimeError):
        return next(reversed(locate(Remedy(logits, Operations()), x).made.values()), SOMEWHERE)
    return SOMEWHERE
