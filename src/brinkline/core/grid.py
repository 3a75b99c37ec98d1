"""Features that take only some values, such as whole numbers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.norms import clip
from brinkline.core.rows import per_row

_NOISE = 1e-4  # of a step: what dividing by the levels and multiplying again may leave


@dataclass(frozen=True)
class Grid:
    """Values `start` + k / `levels` for whole k, or any where `levels` is 0. Rows lie on it."""

    levels: Tensor
    start: float = 0.0

    @property
    def is_of_pixels(self) -> bool:
        """Then float32 is exact, which spares a photo its copies in float64."""
        return self.levels.numel() == 1 and bool(self.levels > 1) and not self.start

    def nearest(self, point: Tensor) -> Tensor:
        if self.is_of_pixels:
            return (point * float(self.levels)).round_().div_(float(self.levels))
        return self._values(self._steps(point).round(), point)

    def exact(self, point: Tensor) -> Tensor:
        """A point on the grid as float64, without the rounding of its own type."""
        return self.nearest(point.double())

    def narrowed(
        self, origin: Tensor, box: tuple[Tensor, Tensor], reach: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The outermost values in `box` that are within `reach` of `origin`."""
        low, high = (self._steps(box[0]) - _NOISE).ceil(), (self._steps(box[1]) + _NOISE).floor()
        if reach is not None and self.is_of_pixels:
            home, steps = (origin * float(self.levels)).round_(), self._whole(reach).to(origin)
            low, high = (home - steps).clamp_min_(low.to(home)), high.to(home)
            high = home.add_(steps).clamp_max_(high)
            return low.div_(float(self.levels)), high.div_(float(self.levels))
        if reach is not None:
            home, steps = self._steps(origin).round(), self._whole(reach)
            low, high = low.maximum(home - steps), high.minimum(home + steps)
            box = (
                box[0].maximum(origin - reach.to(origin)),
                box[1].minimum(origin + reach.to(origin)),
            )
        return self._values(low, box[0]), self._values(high, box[1])

    def are_within(self, origin: Tensor, point: Tensor, reach: Tensor) -> Tensor:
        """Per row, for a grid of pixels: whether no value has moved by more than `reach`."""
        moves = (point - origin).mul_(float(self.levels)).round_().abs_()
        return moves.sub_(self._whole(reach).to(moves)).flatten(1).amax(1) <= 0

    def either_side(
        self, origin: Tensor, point: Tensor, box: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`point` rounded towards `origin` and away from it, and how near it is to the latter."""
        home = self._steps(origin).round()
        steps = self._steps(point) - home
        inner = self._values(home + steps.trunc(), point)
        outer = clip(self._values(home + steps.trunc() + steps.sign(), point), *box)
        nearness = steps.frac().abs()
        return inner, outer, nearness * ((nearness > _NOISE) & (outer != inner) & (self.levels > 0))

    def within_ball(
        self, origin: Tensor, inner: Tensor, wanted: Tensor, order: Tensor, eps: Tensor, power: int
    ) -> Tensor:
        """Values go from `inner` to `wanted`, in `order`, while an L1 or L2 ball has room.

        The features off the grid then share what room is left.
        """
        stepped, home = self.levels > 0, self.exact(origin)

        def costs(point: Tensor) -> Tensor:
            return torch.where(eps > 0, (self.exact(point) - home).abs() / eps, 0) ** power

        def total(values: Tensor) -> Tensor:
            return values.flatten(1).sum(1)

        spare = 1 + 1e-13 - total(costs(inner) * stepped)
        spent = (costs(wanted) - costs(inner)).flatten(1).gather(1, order).cumsum(1)
        fits = torch.empty_like(order, dtype=torch.bool).scatter_(1, order, spent <= spare[:, None])
        point = torch.where(fits.view_as(inner), wanted, inner)
        left, needed = 1 + 1e-13 - total(costs(point) * stepped), total(costs(point) * ~stepped)
        share = per_row((left / needed).clamp_min(0) ** (1 / power), point)
        shrunk = origin + (point - origin) * (share * (1 - 1e-4)).to(point)
        return torch.where(stepped | ~(share < 1), point, shrunk)

    def _whole(self, reach: Tensor) -> Tensor:
        return (reach.double() * self.levels.clamp_min(1) * (1 + 1e-13)).floor()

    def _steps(self, values: Tensor) -> Tensor:
        return (values.double() - self.start) * self.levels.clamp_min(1)

    def _values(self, steps: Tensor, elsewhere: Tensor) -> Tensor:
        values = (steps / self.levels.clamp_min(1) + self.start).to(elsewhere.dtype)
        return torch.where(self.levels > 0, values, elsewhere)
