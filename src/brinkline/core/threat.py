"""The threat model: which changes to a row are allowed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brinkline.core.grid import Grid
from brinkline.core.norms import EUCLIDEAN, LINF, Norm, clip
from brinkline.core.region import Region
from brinkline.core.rows import per_row

_STRETCHES = (1.25, 2, 4)  # of a change that no rounding of it keeps adversarial


@dataclass(frozen=True)
class Threat:
    """Points between `lower` and `upper` whose change, divided by `eps`, has a norm of at most 1.

    The tensors broadcast against one row. `eps` is float64, and None when any distance will do.
    For a norm that counts, `eps` is one number: the most changes allowed.
    """

    norm: Norm
    eps: Tensor | None
    lower: Tensor
    upper: Tensor
    frozen: Tensor | None = None  # bool: the features that keep their value
    levels: Tensor | None = None  # of a `Grid`: 1 for whole numbers, 255 for pixels, 0 for none
    grid_start: float = 0.0

    def to(self, device: torch.device) -> "Threat":
        moved: dict[str, Any] = {
            name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **moved)

    @property
    def grid(self) -> Grid:
        assert self.levels is not None
        return Grid(self.levels, self.grid_start)

    @property
    def _counts_levels(self) -> bool:
        return self.norm is LINF and self.levels is not None and self.grid.is_of_pixels

    @property
    def widest(self) -> Tensor:
        """The largest range of any one value."""
        return (self.upper - self.lower).max()

    def around(self, origin: Tensor) -> Region:
        lower, upper = self.lower, self.upper
        reach = self.eps if self.norm is LINF else None
        if self.levels is not None:
            lower, upper = self.grid.narrowed(origin, (lower, upper), reach)
        elif reach is not None:
            eps = reach.to(origin.dtype)
            lower, upper = torch.maximum(lower, origin - eps), torch.minimum(upper, origin + eps)
        lower, upper = (self._unfrozen(origin, end.expand_as(origin)) for end in (lower, upper))
        return Region(self, origin, lower.contiguous(), upper.contiguous())

    def relative(self, change: Tensor) -> Tensor:
        """A change in units of the radius. Features with a radius of zero give zero."""
        assert self.eps is not None
        return change * torch.where(self.eps > 0, 1 / self.eps, 0).to(change.dtype)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change as long as the radius that gains most along the gradient, box aside."""
        assert self.eps is not None
        eps = self.eps.to(gradient.dtype)
        return self.norm.steepest(gradient * eps if eps.numel() > 1 else gradient).mul_(eps)

    def admit(self, origin: Tensor, point: Tensor) -> Tensor:
        """`point`, moved if need be so that it is allowed in exact arithmetic too."""
        if not self._counts_levels:  # or else the rounding clips it
            point = self._within_ball(origin, point)
        return point if self.levels is None else self._rounded(origin, point, 0)

    def on_grid(self, point: Tensor) -> Tensor:
        """Rounded where only some values exist, whatever the ball."""
        return point if self.levels is None else self.grid.nearest(point)

    def other_roundings(self, origin: Tensor, point: Tensor) -> Iterator[Tensor]:
        """Ever farther points on the grid, to try when the nearest is no longer an example."""
        if self.levels is None or (self.eps is not None and self.norm is LINF):
            return
        features = math.prod(origin.shape[1:])
        point = self._within_ball(origin, torch.where(point.isfinite(), point, origin))
        if self.eps is None:
            for doublings in range((features - 1).bit_length()):
                yield self._rounded(origin, point, 1 << doublings)
        yield self._rounded(origin, point, features)
        for stretch in _STRETCHES if self.eps is None else ():
            farther = self._within_ball(origin, origin.lerp(point, stretch))
            yield self._rounded(origin, farther, features)

    def _rounded(self, origin: Tensor, point: Tensor, outwards: int) -> Tensor:
        """To the nearest values, but `outwards` more of each row's go away from the origin."""
        grid, region = self.grid, self.around(origin)
        has_budget = self.eps is not None and self.norm is not LINF and not self.norm.counts
        if outwards == 0 and not has_budget:
            return region.clip(grid.nearest(point))
        inner, outer, nearness = grid.either_side(origin, point, (region.lower, region.upper))
        if outwards >= math.prod(origin.shape[1:]) and not has_budget:
            return torch.where(nearness > 0, outer, inner)
        order = nearness.flatten(1).argsort(dim=1, descending=True, stable=True)
        count = per_row((nearness > 0.5).flatten(1).sum(1) + outwards, point)
        goes_out = (order.argsort(1).view_as(point) < count) & (nearness > 0)
        wanted = torch.where(goes_out, outer, inner)
        if self.eps is None or not has_budget:
            return wanted
        return grid.within_ball(
            origin, inner, wanted, order, self.eps, 1 + (self.norm is EUCLIDEAN)
        )

    def _unfrozen(self, origin: Tensor, point: Tensor) -> Tensor:
        return point if self.frozen is None else torch.where(self.frozen, origin, point)

    def _within_ball(self, origin: Tensor, point: Tensor) -> Tensor:
        point = self._unfrozen(origin, clip(point, self.lower, self.upper))
        if self.eps is None:
            return point
        if self.norm.counts:
            return self.around(origin).project(point)
        if self.norm is LINF:
            return _within_linf(origin, point, self.eps)
        exact_origin = origin.double()
        # The spare millionth lets a check that sums in float32 agree.
        change = self.around(exact_origin).project(point.double(), 1 - 1e-6) - exact_origin
        rounded = (exact_origin + change).to(origin.dtype)
        excess = (rounded.double() - exact_origin).abs_().sub_(change.abs_())
        inside = clip(_pulled_in(rounded, origin, excess), self.lower, self.upper)
        if origin.dtype is not torch.float64:
            return inside
        # An example on a tree's threshold does not survive the smallest move.
        return torch.where(per_row(self.allows(origin, point), point), point, inside)

    def allows(self, origin: Tensor, point: Tensor) -> Tensor:
        """Per row: finite, in the box, on the grid and in the ball."""
        # NaN and infinity both leave NaN or infinity here.
        allowed = LINF.size(clip(point, self.lower, self.upper).sub_(point)) == 0
        if self.frozen is not None or self.levels is not None:
            allowed &= LINF.size(self._unfrozen(origin, self.on_grid(point)) - point) == 0
        if self.eps is None:
            return allowed
        if self._counts_levels:
            return allowed & self.grid.are_within(origin, point, self.eps)
        exact = Tensor.double if self.levels is None else self.grid.exact
        change = exact(point) - exact(origin)
        if self.norm.counts:
            return allowed & (self.norm.size(change) <= self.eps)
        if not self.eps.all():
            allowed &= LINF.size(change * (self.eps == 0)) == 0
        return allowed & (self.norm.size(self.relative(change)) <= 1 + 1e-12)


def _within_linf(origin: Tensor, point: Tensor, eps: Tensor) -> Tensor:
    """The point clipped to the ball, exactly, with no wider type than the data's."""
    radius = eps.to(origin.dtype)
    radius = _pulled_in(radius, torch.zeros_like(radius), radius.double() - eps)
    point = clip(point, origin - radius, origin + radius)
    # A rounded sum less its larger term is exact (Dekker 1971), so one of these shows any excess.
    change = point - origin
    way = change.sign()
    less_radius = torch.addcmul(point, way, radius, value=-1).sub_(origin).mul_(way)
    less_origin = change.abs_().sub_(radius)
    return _pulled_in(point, origin, torch.maximum(less_origin, less_radius, out=way))


def _pulled_in(point: Tensor, origin: Tensor, excess: Tensor) -> Tensor:
    """One unit in the last place nearer to `origin` wherever `excess`, used up here, is above 0."""
    # With weights of 0 and 1, lerp selects exactly, and is much faster than where.
    goal = torch.lerp(point, origin, excess.sign_().clamp_min_(0).to(point.dtype))
    return torch.nextafter(point, goal, out=goal)
