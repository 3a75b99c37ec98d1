"""The changes that a threat model allows, and the lowest that a linear form gets on them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from brinkline.core.norms import L2, LINF
from brinkline.core.threat import Threat
from brinkline.proofs.graphs.forms import Forms, dot
from brinkline.proofs.graphs.graph import Unprovable

_SPARE = 1 + 1e-9  # the judge lets a point be outside the ball by float64's rounding
_NEWTON_STEPS = 4
_LONG_ENOUGH = 0.01  # missing from a squared length; the bound loses about an eighth of its square
_TINY = 1e-30


@dataclass(frozen=True)
class Reach:
    """Each tensor is (rows, values). With `eps`, the changes are in an L2 ball as well."""

    fall: Tensor
    rise: Tensor
    eps: Tensor | None

    @classmethod
    def of(cls, threat: Threat, x: Tensor) -> "Reach":
        if threat.eps is None or not (threat.norm is LINF or isinstance(threat.norm, L2)):
            raise Unprovable(f"networks are proved in Linf and L2, not {threat.norm.name.title()}")
        x = x.double()
        eps = (threat.eps * _SPARE).expand_as(x)
        eps = eps if threat.frozen is None else eps.masked_fill(threat.frozen, 0)
        fall = torch.maximum(threat.lower - x, -eps).clamp_max(0)
        rise = torch.minimum(threat.upper - x, eps).clamp_min(0)
        return cls(
            fall.flatten(1), rise.flatten(1), None if threat.norm is LINF else eps.flatten(1)
        )

    def in_float32(self) -> "Reach":
        eps = None if self.eps is None else self.eps.float()
        return Reach(self.fall.float(), self.rise.float(), eps)

    @property
    def middle(self) -> Tensor:
        """Of the box, or of the ball if there is one."""
        return self._box[0] if self.eps is None else torch.zeros_like(self.eps)

    def lowest(self, forms: Forms) -> Tensor:
        weights = forms.weights
        if self.eps is not None:
            return _in_ball(weights, *map(forms.align, self._ball))[0]
        middle, radius = map(forms.align, self._box)
        return dot(weights, middle) - dot(weights.abs(), radius)

    def lowest_of(self, weights: Tensor) -> Tensor:
        """For one row, and weights shaped (values, forms)."""
        return self.lowest(Forms(weights.T[None]))[0]

    def worst(self, weights: Tensor, softness: float) -> Tensor:
        """The changes at which `lowest_of` is met. With `softness`, values that matter less than
        that share of the average stop short of their ends."""
        if self.eps is not None:
            return _in_ball(weights.T, *self._ball)[1].mul_(self.eps).T
        middle, radius = (each.T for each in self._box)
        pull = weights * radius
        reaches_end = (softness * pull.abs().mean(0)).clamp_min_(_TINY)
        return torch.addcmul(middle, pull.div_(reaches_end).clamp_(-1, 1), radius, value=-1)

    @cached_property
    def _box(self) -> tuple[Tensor, Tensor]:
        return (self.rise + self.fall) / 2, (self.rise - self.fall) / 2

    @cached_property
    def _ball(self) -> tuple[Tensor, Tensor, Tensor]:
        """The radii, and the box in units of them."""
        assert self.eps is not None
        unit = self.eps.clamp_min(_TINY)
        return self.eps, self.fall / unit, self.rise / unit


def _in_ball(weights: Tensor, eps: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """A lower bound, summed over the last dimension, and the change in radii that it is met at.

    The ball is priced into the form, which any price does soundly. The best makes the change as
    long as the radius, and Newton's steps approach it as in `L2.project`.
    """
    pull = (weights * eps).neg_()
    stretch = _squared_length(pull).clamp_min_(_TINY).rsqrt_()
    for steps_left in range(_NEWTON_STEPS, -1, -1):
        wanted = pull * stretch
        change = wanted.clamp(low, high)
        spare = 1 - _squared_length(change)
        if steps_left == 0 or spare.max() < _LONG_ENOUGH:
            break
        free = _squared_length(wanted.eq_(change).mul_(pull))
        stretch = (stretch.square() + spare.clamp_min_(0) / free.clamp_min_(_TINY)).sqrt_()
    return -(spare / (2 * stretch)).squeeze(-1) - pull.mul_(change).sum(-1), change


def _squared_length(values: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(values, dim=-1, keepdim=True)
    return lengths.square_()
