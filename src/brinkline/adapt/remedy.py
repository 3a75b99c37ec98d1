"""A classifier with its forward pass intact and its backward pass mended."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from brinkline.adapt.watching import Operations, Place, Submodules, Visit, Watcher
from brinkline.core.graft import graft
from brinkline.inputs.classifier import Logits


@dataclass(frozen=True)
class Bridge:
    """BPDA: differentiate a tensor as a multiple, or a learned function, of an earlier one."""

    source: Place
    through: float | Callable[[Tensor, Tensor], Tensor]  # a function takes source and target
    fit: float  # the cosine between the tensor's changes and those that the bridge predicts

    def twin(self, source: Tensor, target: Tensor) -> Tensor:
        through = self.through
        return through(source, target) if callable(through) else (source * through).to(target)


@dataclass(frozen=True)
class Tap:
    """Scores from further inside, to attack in place of the output."""

    place: Place
    sign: int = 1  # -1 for distances, of which the smallest wins


@dataclass(frozen=True)
class Remedy:
    logits: Logits
    eyes: Operations | Submodules
    reject: int | None = None
    bridges: dict[Place, Bridge] = field(default_factory=dict)
    tap: Tap | None = None

    def __call__(self, x: Tensor) -> Tensor:
        tap = self.tap
        if tap is None and not x.requires_grad:
            return self.logits(x)
        wanted = {tap and tap.place, *(bridge.source for bridge in self.bridges.values())}
        kept: dict[Place, Tensor] = {}

        def visit(place: Place, tensor: Tensor) -> Tensor:
            bridge = self.bridges.get(place)
            if bridge is not None and bridge.source in kept:
                tensor = graft(tensor, bridge.twin(kept[bridge.source], tensor))
            if place in wanted:
                kept[place] = tensor.clone()  # the model may go on to overwrite it
            return tensor

        output = self.watched(x, visit)
        if tap is None or tap.place not in kept:
            return output
        inner = self.as_logits(tap.sign * kept[tap.place])
        return output if inner is None else inner.to(output)

    def as_logits(self, values: Tensor) -> Tensor | None:
        return self.logits.reader.inner_logits(values, self.reject)

    def watched(self, x: Tensor, visit: Visit) -> Tensor:
        """The logits, with every tensor on the way put through `visit`."""
        watcher = Watcher(x, self.logits.reader.classes, visit)
        with torch.inference_mode(False):
            x = watcher(x)
            with self.eyes.watch(watcher):
                outputs = self.logits.classifier(x)
            return self.logits.reader.logits(watcher(outputs))
