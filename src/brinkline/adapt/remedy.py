"""A classifier with its forward pass intact and its backward pass mended."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from brinkline.adapt.watching import Operations, Place, Submodules, Visit, Watcher
from brinkline.core.graft import graft
from brinkline.inputs.classifier import Logits


@dataclass(frozen=True)
class Bridge:
    """BPDA: differentiate a tensor as `slope` times an earlier one that it closely follows."""

    source: Place
    slope: float


@dataclass(frozen=True)
class Remedy:
    logits: Logits
    eyes: Operations | Submodules
    bridges: dict[Place, Bridge] = field(default_factory=dict)
    # Scores from further inside, to attack in place of the output.
    tap: Place | None = None

    def __call__(self, x: Tensor) -> Tensor:
        wanted = {self.tap, *(bridge.source for bridge in self.bridges.values())}
        kept: dict[Place, Tensor] = {}

        def visit(place: Place, tensor: Tensor) -> Tensor:
            bridge = self.bridges.get(place)
            if bridge is not None and bridge.source in kept:
                tensor = graft(tensor, (kept[bridge.source] * bridge.slope).to(tensor))
            if place in wanted:
                kept[place] = tensor.clone()  # the model may go on to overwrite it
            return tensor

        output = self.watched(x, visit)
        inner = self.logits.reader.inner_logits(kept[self.tap]) if self.tap in kept else None
        return output if inner is None else inner.to(output)

    def watched(self, x: Tensor, visit: Visit) -> Tensor:
        """The logits, with every tensor on the way put through `visit`."""
        watcher = Watcher(x, visit)
        with torch.inference_mode(False):
            x = watcher(x)
            with self.eyes.watch(watcher):
                outputs = self.logits.classifier(x)
            return self.logits.reader.logits(watcher(outputs))
