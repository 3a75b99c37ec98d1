"""What a diagnosis saw and what was done about it, in words."""

from contextlib import suppress

from torch import Tensor

from brinkline.adapt.candidates import Examination
from brinkline.adapt.locating import SOMEWHERE, Layers, locate, random_layer
from brinkline.adapt.remedy import Remedy
from brinkline.adapt.watching import Event, Operations
from brinkline.core.errors import InputError
from brinkline.inputs.classifier import Logits

_MOST_NAMED = 3


def what_was_seen(examinations: list[Examination], remedy: Remedy | None, x: Tensor) -> str:
    """A sentence for each fault: its kind, its symptom and its layer."""
    # Only watching every operation tells one layer from the next.
    close = [e for e in examinations if isinstance(e.bare.eyes, Operations)]
    alike = [e for e in close if remedy and e.bare.logits is remedy.logits]
    if not close:
        return ""
    seen = next((e for e in alike if remedy and e.bare.eyes is remedy.eyes), (alike or close)[0])
    layers = Layers()
    with suppress(InputError, RuntimeError):
        layers = locate(seen.bare, x)
    tap = remedy and remedy.tap and (remedy.tap if seen.bare.eyes is remedy.eyes else None)
    tap = tap or (seen.diagnosis.taps[0] if remedy and remedy.tap and seen.diagnosis.taps else None)
    order = list(layers.made)
    beyond = set(order[order.index(tap.place) + 1 :]) if tap and tap.place in order else set()

    faults: dict[str, str] = {}
    if isinstance(seen.bare.eyes, Operations) and seen.bare.eyes.smooths_thresholds:
        layer = layers.events.get(Event.THRESHOLD, SOMEWHERE)
        faults[layer] = f"Shattered gradient in {layer}: it thresholds or quantises values."
    for place, symptom in seen.diagnosis.symptoms.items():
        layer, (state, kind) = layers.made.get(place, SOMEWHERE), symptom.value
        if place not in beyond:
            text = f"{kind} gradient in {layer}: its output moves with its input, but the "
            faults.setdefault(layer, f"{text}derivative is {state}.")
    sentences = list(faults.values())[:_MOST_NAMED]
    if len(faults) > _MOST_NAMED:
        sentences.append(f"Likewise in {len(faults) - _MOST_NAMED} more layers.")
    if remedy and remedy.tap:
        layer = layers.used.get(tap.place, SOMEWHERE) if tap else SOMEWHERE
        sentences.append(f"Vanishing gradient in {layer}: it saturates or alters the class scores.")
    if not sentences and Event.NO_GRAD in layers.events:
        layer = layers.events[Event.NO_GRAD]
        sentences.append(f"Shattered gradient in {layer}: it turns gradients off.")
    return " ".join(sentences)


def what_was_done(remedy: Remedy) -> str:
    steps = []
    learned = [callable(bridge.through) for bridge in remedy.bridges.values()]
    if not all(learned):
        steps.append("differentiated such steps as a multiple of their input (BPDA)")
    if any(learned):
        steps.append("differentiated a stand-in that it fitted to the step (BPDA)")
    if isinstance(remedy.eyes, Operations) and remedy.eyes.smooths_thresholds:
        steps.append("differentiated smooth steps in place of the hard ones (BPDA)")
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
