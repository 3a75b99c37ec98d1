"""How each tensor of a forward pass changes between two nearby batches."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from brinkline.adapt.remedy import Remedy
from brinkline.adapt.watching import OnPiece, Place, Visit
from brinkline.core.history import LeadsTo
from brinkline.core.norms import EUCLIDEAN
from brinkline.inputs.borrowing import own_process_state

_LOOK_BACK = 12  # tensors of the same shape, besides the first
_SUSPECTS = 3
_MOST_BYTES = 1 << 30  # of tensors kept for comparison


@dataclass
class Change:
    """How one tensor differs between the two batches."""

    direction: Tensor  # flat, of length 1
    size: float
    # The tensor's extent in that direction, with its history. Passing the direction to `grad`
    # instead would make torch import sympy, which takes longer than a small evaluation.
    along: Tensor
    edge: GradientEdge
    was_cut: bool
    both: Tensor | None  # both batches' values, if they are flat rows and so may be scores


def measure_changes(
    remedy: Remedy, x: Tensor, moved: Tensor, on_piece: OnPiece
) -> tuple[dict[Place, Change], Tensor]:
    """Every tensor that moves with the input, and the logits of both batches."""
    others: dict[Place, Tensor] = {}
    changes: dict[Place, Change] = {}
    room = _MOST_BYTES
    # A history that leads only to weights does not count.
    starts: dict[int, Tensor] = {}
    is_live = LeadsTo(lambda leaf: id(leaf) in starts)

    def started(tensor: Tensor) -> Tensor:
        leaf = tensor.detach().clone().requires_grad_()
        starts[id(leaf)] = leaf
        return leaf.clone()

    def remember(place: Place, tensor: Tensor) -> Tensor:
        nonlocal room
        room -= tensor.nbytes
        if room > 0 or tensor.ndim == 2:
            others[place] = tensor.detach().clone()
        return tensor

    def compare(place: Place, tensor: Tensor) -> Tensor:
        values = tensor.detach()
        other = others.pop(place, values)
        difference = (other - values).nan_to_num_(0, 0, 0).reshape(1, -1)
        direction = EUCLIDEAN.steepest(difference)[0]
        if (size := float(difference[0] @ direction)) == 0:
            return tensor
        if was_cut := not is_live(tensor):
            # A fresh graph from here on, so that one cut does not condemn all that follows.
            tensor = started(tensor)
        changes[place] = Change(
            direction,
            size,
            along=(tensor * direction.view_as(tensor)).sum(),
            edge=get_gradient_edge(tensor),
            was_cut=was_cut,
            both=torch.cat([values, other]) if values.shape[:-1] == x.shape[:1] else None,
        )
        return tensor

    def look(x: Tensor, visit: Visit, on_piece: OnPiece | None = None) -> Tensor:
        # A random model makes the same draws both times.
        with own_process_state(0), torch.enable_grad():
            return remedy.watched(started(x), visit, on_piece).detach()

    moved_logits = look(moved, remember)
    return changes, torch.cat([look(x, compare, on_piece), moved_logits])


def followed(place: Place, changes: dict[Place, Change], least: float) -> list[tuple[float, Place]]:
    """The earlier tensors whose change this one's resembles most, with the cosines."""
    shape, number = place
    earlier = [other for other in changes if other[0] == shape and other[1] < number]
    cosines = [
        (resemblance(changes[place], changes[other]), other)
        for other in dict.fromkeys(earlier[:1] + earlier[-_LOOK_BACK:])
    ]
    cosines.sort(key=lambda pair: (round(abs(pair[0]), 3), pair[1]), reverse=True)
    return [(cosine, other) for cosine, other in cosines[:_SUSPECTS] if abs(cosine) > least]


def resemblance(first: Change, second: Change) -> float:
    return float(first.direction @ second.direction.to(first.direction))
