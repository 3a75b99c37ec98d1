"""Name the layer of the user's model in which each thing happens."""

import inspect
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.adapt.remedy import Remedy
from brinkline.adapt.watching import Event, Operations, Place
from brinkline.inputs import rejection
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.classifier import Classifier

SOMEWHERE, OUR_THRESHOLD = "the model", "the threshold"
_PLUMBING = ("torch.", "brinkline.adapt.", "brinkline.inputs.outputs", "brinkline.search.")


@dataclass
class Layers:
    made: dict[Place, str] = field(default_factory=dict)
    used: dict[Place, str] = field(default_factory=dict)  # first
    events: dict[Event, str] = field(default_factory=dict)  # the first of each


def locate(remedy: Remedy, x: Tensor) -> Layers:
    network, layers = remedy.logits.classifier.network, Layers()
    modules = network.named_modules() if isinstance(network, nn.Module) else ()
    paths = {id(module): path for path, module in modules}
    makers: dict[int, tuple[Any, str]] = {}
    latest = SOMEWHERE

    def observe(event: Event, output: Any) -> None:
        nonlocal latest
        if event is Event.NO_GRAD and any(map(_is_our_speed_up, _frames())):
            return
        # A custom function is found out only later, when its output is used.
        is_late = event is Event.CUSTOM_BACKWARD and output is not None
        latest = makers[id(output)][1] if is_late else _running_layer(paths)
        makers.setdefault(id(output), (output, latest))
        layers.events.setdefault(event, latest)

    def visit(place: Place, tensor: Tensor) -> Tensor:
        # What came from outside torch is put down to the layer that last did anything.
        layers.made[place] = makers.get(id(tensor), (None, latest))[1]
        layers.used[place] = _running_layer(paths)
        return tensor

    assert isinstance(remedy.eyes, Operations)
    observed = replace(remedy, eyes=replace(remedy.eyes, observer=observe))
    with own_process_state(0), torch.enable_grad():
        observed.watched(x.clone().requires_grad_().clone(), visit)
    return layers


def random_layer(remedy: Remedy, x: Tensor) -> str:
    """Where the first tensor is made that differs from one call to the next."""

    def totals(seed: int) -> dict[Place, float]:
        found = {}

        def visit(place: Place, tensor: Tensor) -> Tensor:
            values = tensor.detach().flatten().double().nan_to_num(0, 0, 0)
            found[place] = float(values @ torch.arange(len(values)).to(values).cos())
            return tensor

        with own_process_state(seed):
            remedy.watched(x.clone(), visit)
        return found

    first, *others = map(totals, range(3))
    varying = (place for place in first if any(o.get(place) != first[place] for o in others))
    made = locate(remedy, x).made
    return next((made[place] for place in varying if place in made), SOMEWHERE)


def is_inside(layer: str, other: str) -> bool:
    return layer.startswith(other.partition("' (")[0] + ".")


def _running_layer(paths: dict[int, str]) -> str:
    """The innermost submodule on the call stack, or else the innermost function with a name."""
    functions: list[str] = []
    for frame in _frames():
        if not functions and _module_of(frame) == rejection.__name__:
            return OUR_THRESHOLD
        owner = frame.f_locals.get("self")
        if id(owner) in paths:
            path, kind = paths[id(owner)], type(owner).__name__
            if path:
                return f"layer '{path}' ({kind})"
            return functions[0] if functions else f"{kind}.forward"
        name = frame.f_code.co_qualname.rpartition("<locals>.")[2]
        if not (_module_of(frame).startswith(_PLUMBING) or name.endswith(">")):  # as <lambda> does
            functions.append(name)
    return functions[0] if functions else SOMEWHERE


def _frames() -> list[FrameType]:
    """The calls that are under way inside the user's model, the innermost first."""
    frames, frame = [], inspect.currentframe()
    while frame is not None and frame.f_code is not Classifier.__call__.__code__:
        frames.append(frame)
        frame = frame.f_back
    return [] if frame is None else frames


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_our_speed_up(frame: FrameType) -> bool:
    return _module_of(frame).startswith("brinkline.search.")
