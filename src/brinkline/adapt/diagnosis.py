"""Find where a forward pass loses its gradient, by comparing it with finite differences.

The model runs on two nearby batches. Where one tensor's change follows an earlier tensor's, the
derivative between the two must say so. If it does not, something between them masks the gradient.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from brinkline.adapt.remedy import Bridge, Remedy
from brinkline.adapt.watching import Place, Visit
from brinkline.core.norms import EUCLIDEAN
from brinkline.inputs.borrowing import own_process_state

_LOOK_BACK = 12  # tensors of the same shape, besides the first
_FOLLOWS = 0.3  # the least cosine between two changes
_SUSPECTS = 3
_HEALTHY = 0.25  # the share of that cosine which the derivative must account for
_MOST_BYTES = 1 << 30  # of tensors kept for comparison


@dataclass(frozen=True)
class Diagnosis:
    bridges: dict[Place, Bridge]
    taps: list[Place]  # tensors that rank the classes as the output does, the innermost first
    was_cut: bool  # some tensor that moves with the input has no history


@dataclass
class _Change:
    """How one tensor differs between the two batches."""

    direction: Tensor  # flat, of length 1
    size: float
    along: Tensor  # the tensor's extent in that direction, with its history
    edge: GradientEdge
    was_cut: bool
    as_logits: Tensor | None  # both batches' values, if their shape allows that reading


def diagnose(remedy: Remedy, x: Tensor, moved: Tensor) -> Diagnosis:
    changes, logits = _compare(remedy, x, moved)
    bridges, was_cut = {}, False
    for place, change in changes.items():
        was_cut |= change.was_cut
        verdicts = {
            (cosine, source): _explains(change, changes[source], cosine)
            for cosine, source in _followed(place, changes)
        }
        # In an unbroken graph, two tensors with no path between them are just parallel branches.
        blamed = [pair for pair, verdict in verdicts.items() if was_cut or verdict is not None]
        if blamed and not any(verdicts.values()):
            cosine, source = blamed[0]
            bridges[place] = Bridge(source, cosine * change.size / changes[source].size)
    taps = [
        place
        for place, change in changes.items()
        if change.as_logits is not None
        and torch.equal(change.as_logits.argmax(1), logits.argmax(1))
    ]
    return Diagnosis(bridges, taps, was_cut)


def _compare(remedy: Remedy, x: Tensor, moved: Tensor) -> tuple[dict[Place, _Change], Tensor]:
    """Every tensor that moves with the input, and the logits of both batches."""
    others: dict[Place, Tensor] = {}
    changes: dict[Place, _Change] = {}
    room = _MOST_BYTES

    def remember(place: Place, tensor: Tensor) -> Tensor:
        nonlocal room
        room -= tensor.nbytes
        if room > 0 or tensor.ndim == 2:
            others[place] = tensor.detach().clone()
        return tensor

    def compare(place: Place, tensor: Tensor) -> Tensor:
        values, was_cut = tensor.detach(), not tensor.requires_grad
        other = others.pop(place, values)
        difference = (other - values).nan_to_num(0, 0, 0).reshape(1, -1)
        if not difference.any():
            return tensor
        if was_cut:
            # A fresh graph from here on, so that one cut does not condemn all that follows.
            tensor = tensor.detach().requires_grad_().clone()
        direction = EUCLIDEAN.steepest(difference)[0]
        changes[place] = _Change(
            direction,
            size=float(difference[0] @ direction),
            along=(tensor * direction.view_as(tensor)).sum(),
            edge=get_gradient_edge(tensor),
            was_cut=was_cut,
            as_logits=remedy.logits.reader.inner_logits(torch.cat([values, other])),
        )
        return tensor

    moved_logits = _look(remedy, moved, remember)
    return changes, torch.cat([_look(remedy, x, compare), moved_logits])


def _look(remedy: Remedy, x: Tensor, visit: Visit) -> Tensor:
    # A random model makes the same draws both times.
    with own_process_state(0), torch.enable_grad():
        return remedy.watched(x.clone().requires_grad_().clone(), visit).detach()


def _followed(place: Place, changes: dict[Place, _Change]) -> list[tuple[float, Place]]:
    """The earlier tensors whose change this one's resembles most, with the cosines."""
    shape, number = place
    earlier = [other for other in changes if other[0] == shape and other[1] < number]
    own = changes[place].direction
    cosines = [
        (float(own @ changes[other].direction.to(own)), other)
        for other in dict.fromkeys(earlier[:1] + earlier[-_LOOK_BACK:])
    ]
    cosines.sort(key=lambda pair: (round(abs(pair[0]), 3), pair[1]), reverse=True)
    return [(cosine, other) for cosine, other in cosines[:_SUSPECTS] if abs(cosine) > _FOLLOWS]


def _explains(change: _Change, source: _Change, cosine: float) -> bool | None:
    """Whether the derivative between two tensors agrees with their changes; None if no path."""
    try:
        (pulled,) = torch.autograd.grad(
            change.along, [source.edge], retain_graph=True, allow_unused=True
        )
    except RuntimeError:  # no derivative is implemented, or a value it needs was overwritten
        return False
    if pulled is None:
        return None
    agreement = EUCLIDEAN.steepest(pulled.reshape(1, -1))[0] @ source.direction.to(pulled)
    return float(agreement) / cosine > _HEALTHY
