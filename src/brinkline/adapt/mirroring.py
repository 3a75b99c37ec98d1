"""Reparameterisation with no decoder given: a step's own forward pass as its backward pass.

A step that projects or denoises lets some changes through and undoes the rest. Differentiated as
the identity, it has the attack spend its radius on both. But such a step's Jacobian is symmetric,
so the true gradient is what the step lets through of a change along the identity's gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.adapt.remedy import Remedy
from brinkline.adapt.watching import OnPiece, Place, Visit
from brinkline.core.model import Meter
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.problem import Problem
from brinkline.core.rows import per_row
from brinkline.inputs.borrowing import own_process_state

_NEARLY_IDENTITY = 0.95  # a bridge's fit
_STRIDE = 0.5  # of the way to the ball's edge; a short one would see only the step's roughness


@dataclass(frozen=True, kw_only=True)
class Mirrored(Remedy):
    place: Place  # the end of the bridge that is mirrored
    stride: float  # for each value, as a share of the spread of the step's input
    meter: Meter

    def watched(self, x: Tensor, visit: Visit, on_piece: OnPiece | None = None) -> Tensor:
        if not x.requires_grad:
            return super().watched(x, visit, on_piece)
        seed, source = int(torch.randint(1 << 62, ())), self.bridges[self.place].source
        given, seen = x.detach().clone(), dict[Place, Tensor]()

        def backward(gradient: Tensor) -> Tensor:
            before, downhill = seen[source], -EUCLIDEAN.steepest(gradient).to(seen[source])
            length = self.stride * before.std(correction=0) * before[0].numel() ** 0.5
            # The step may not be meant for values beyond those that it is usually given.
            moved = (before + length * downhill).clamp(before.min(), before.max())
            after = self._answer(given, seed, moved).get(self.place, seen[self.place])
            change = (after - seen[self.place]).to(gradient)
            scale = dot(gradient, downhill.to(gradient)) / length
            return change * per_row(scale, change)

        def noting(place: Place, tensor: Tensor) -> Tensor:
            tensor = visit(place, tensor)
            if place in (source, self.place):
                seen[place] = tensor.detach().clone()
            if place == self.place and source in seen and tensor.requires_grad:
                tensor.register_hook(backward)
            return tensor

        with _draws(seed):
            return super().watched(x, noting, on_piece)

    def _answer(self, x: Tensor, seed: int, moved: Tensor) -> dict[Place, Tensor]:
        """The step's output, on the same draws, when its input is `moved`."""
        source, answer = self.bridges[self.place].source, {}

        def swap(place: Place, tensor: Tensor) -> Tensor:
            if place == self.place:
                answer[place] = tensor.detach().clone()
            return moved.requires_grad_().clone() if place == source else tensor

        self.meter.forward += len(x)
        with _draws(seed):
            super().watched(x.clone().requires_grad_().clone(), swap)
        return answer


def mirrored(remedy: Remedy, pilot: Problem) -> Remedy | None:
    """`remedy` with its roughest bridge mirrored; None if all are nearly the identity."""
    fits = {place: b.fit for place, b in remedy.bridges.items() if not callable(b.through)}
    if min(fits.values(), default=1) >= _NEARLY_IDENTITY:
        return None
    x, region = pilot.x, pilot.threat.around(pilot.x)
    reach = region.steepest(torch.ones_like(x)).square().mean().sqrt()
    return Mirrored(
        **vars(remedy),
        place=min(fits, key=fits.__getitem__),
        stride=float(_STRIDE * reach / x.std(correction=0)),
        meter=pilot.model.meter,
    )


@contextmanager
def _draws(seed: int) -> Iterator[None]:
    with own_process_state(seed), torch.enable_grad():
        yield
