"""The allowed points around a batch of rows, as a search moves among them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from brinkline.core.norms import LINF, clip
from brinkline.core.rows import Rows, per_row

if TYPE_CHECKING:
    from brinkline.core.threat import Threat

# A step this many radii long ends, once projected, on the optimum of the linearised model.
_ALL_THE_WAY = 1e4
_FAR = 1e4  # times the size of a row, stands in for a missing bound


@dataclass
class Region(Rows):
    """The allowed points around each row of a batch. For Linf, the ball is part of the box."""

    threat: "Threat"
    origin: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def eps(self) -> Tensor:
        assert self.threat.eps is not None
        return self.threat.eps.to(self.origin.dtype)

    def clip(self, point: Tensor) -> Tensor:
        return clip(point, self.lower, self.upper)

    def unblocked(self, gradient: Tensor, point: Tensor) -> Tensor:
        """The gradient, with zeros where the box stops `point` from moving against it."""
        return clip(gradient, *self.gradient_limits(point))

    def gradient_limits(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Per value: zero on the side that the box blocks, and otherwise no limit."""
        # Comparisons and `where` are several times slower on a CPU.
        most = torch.finfo(point.dtype).max
        above, below = (point - self.upper).mul_(most), (point - self.lower).mul_(most)
        return above.clamp_max_(0), below.clamp_min_(0)

    def room(self) -> tuple[Tensor, Tensor]:
        """The changes that reach the lower and the upper bounds, or go far if there are none."""
        fall, rise = self.lower - self.origin, self.upper - self.origin
        if self.threat.widest.isfinite():
            return fall, rise
        far = per_row(_FAR * LINF.size(self.origin).clamp_min(1), rise)
        return torch.where(fall.isinf(), -far, fall), torch.where(rise.isinf(), far, rise)

    def reach(self) -> Tensor:
        """Per row, the distance to the farthest corner of the box."""
        fall, rise = self.room()
        return self.threat.norm.size(torch.maximum(rise, fall.neg_()))

    def distance(self, point: Tensor) -> Tensor:
        return self.threat.norm.size(point - self.origin)

    def project(self, point: Tensor, share: Tensor | float = 1.0) -> Tensor:
        """The nearest allowed point. `share` scales a ball other than Linf's."""
        threat, origin = self.threat, self.origin
        if threat.eps is None or threat.norm is LINF:
            return self.clip(point)
        change, low, high = (p - origin for p in (point, self.lower, self.upper))
        ones = origin.new_ones(len(origin))
        if threat.norm.counts:
            kept = threat.norm.project(change, self.eps.expand(len(origin)), low, high)
            return torch.where(kept == 0, origin, self.clip(point))
        if threat.eps.numel() == 1 and 1e-12 < threat.eps < 1e12:  # its square stays in range
            radius = ones * share * self.eps.view(())
            return threat.norm.project(change, radius, low, high).add_(origin)
        change, low, high = map(threat.relative, (change, low, high))
        change = threat.norm.project(change, ones * share, low.nan_to_num_(), high.nan_to_num_())
        return torch.addcmul(origin, change, self.eps)

    def steepest(self, gradient: Tensor) -> Tensor:
        return self.threat.steepest(gradient)

    def lowest_along(self, gradient: Tensor) -> Tensor:
        """The allowed point at which a linear function with this gradient is lowest."""
        return self.project(torch.add(self.origin, self.steepest(gradient), alpha=-_ALL_THE_WAY))

    def random_point(self, key: Tensor) -> Tensor:
        change = self.threat.norm.inside(key, self.origin)
        return self.clip(torch.addcmul(self.origin, change, self.eps))
