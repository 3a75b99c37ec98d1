"""A classifier with its forward pass intact and its backward pass mended."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from brinkline.adapt.watching import OnPiece, Operations, Place, Submodules, Visit, Watcher
from brinkline.core.graft import graft
from brinkline.inputs.classifier import Logits

DIAGNOSIS_ROWS = 5  # few layers have a multiple of this many of anything


class _Split(BaseException):
    """The model works on pieces of this many rows. Not an Exception, which it may swallow."""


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
    row_by_row: bool = False  # the model split even the batch of the diagnosis

    def __call__(self, x: Tensor) -> Tensor:
        if self.tap is None and not x.requires_grad:
            return self.logits(x)
        if self.row_by_row:
            return torch.cat([self._mended(row) for row in x.split(1)])
        if not (self.bridges or self.tap):
            return self._mended(x)
        if len(x) == 1:  # a constant such as a mean image would pass for the row, and shift places
            return self(torch.cat([x, x]))[:1]
        try:
            return self._mended(x, _stop_at_piece)
        except _Split as split:
            return torch.cat([self(piece) for piece in x.split(split.args[0])])

    def _mended(self, x: Tensor, on_piece: OnPiece | None = None) -> Tensor:
        tap, bridges = self.tap, self.bridges if x.requires_grad else {}
        wanted = {tap and tap.place, *(bridge.source for bridge in bridges.values())}
        kept: dict[Place, Tensor] = {}

        def visit(place: Place, tensor: Tensor) -> Tensor:
            bridge = bridges.get(place)
            if bridge is not None and bridge.source in kept:
                tensor = graft(tensor, bridge.twin(kept[bridge.source], tensor))
            if place in wanted:
                kept[place] = tensor.clone()  # the model may go on to overwrite it
            return tensor

        output = self.watched(x, visit, on_piece)
        if tap is None or tap.place not in kept:
            return output
        inner = self.as_logits(tap.sign * kept[tap.place])
        return output if inner is None else inner.to(output)

    def one_batch(self, x: Tensor) -> Tensor:
        """As many of the rows as can be watched at once."""
        return x[:1] if self.row_by_row else x

    def as_logits(self, values: Tensor) -> Tensor | None:
        return self.logits.reader.inner_logits(values, self.reject)

    def watched(self, x: Tensor, visit: Visit, on_piece: OnPiece | None = None) -> Tensor:
        """The logits, with every tensor on the way put through `visit`."""
        watcher = Watcher(x, self.logits.reader.classes, visit, on_piece)
        with torch.inference_mode(False):
            x = watcher(x)
            with self.eyes.watch(watcher):
                outputs = self.logits.classifier(x)
            return self.logits.reader.logits(watcher(outputs))


def _stop_at_piece(piece: Tensor, rows: int) -> None:
    """Places hold only for a batch that the model treats as it did that of the diagnosis."""
    if rows >= DIAGNOSIS_ROWS:
        raise _Split(rows)
