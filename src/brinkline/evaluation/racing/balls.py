"""Points within each row's radius or, without one, just short of its closest example."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.norms import LINF, VALUE_COUNT, clip
from brinkline.core.problem import Problem
from brinkline.core.region import Region
from brinkline.core.rows import Rows

_SMALLER = 0.98


@dataclass
class Balls(Rows):
    region: Region
    held: Tensor  # the distance of the closest example so far
    key: Tensor

    @property
    def radius(self) -> Tensor:
        """A count, or else per row and feature the longest change."""
        region, norm = self.region, self.region.threat.norm
        if region.threat.eps is not None:
            return region.eps.expand(self.held.shape if norm.counts else region.origin.shape)
        size = self.held.minimum(region.reach() + norm.counts)
        return size - 1 if norm.counts else (_SMALLER * size)[:, None].expand_as(region.origin)

    def repeated(self, count: int, salt: int) -> tuple[Tensor, "Balls"]:
        """Each ball `count` times, with keys of their own, and the places that they came from."""
        place = torch.arange(len(self.key) * count, device=self.key.device)
        balls = self.take(place // count)
        balls.key = randomness.derive(randomness.derive(balls.key, salt), place % count)
        return place // count, balls

    def anywhere(self) -> Tensor:
        """A random point, often on the ball's surface or on one of its edges or corners."""
        origin, norm, radius = self.region.origin, self.region.threat.norm, self.radius
        (fall, rise), features = self.region.room(), origin.shape[1]
        if not norm.counts:
            fall, rise = (clip(side, -radius, radius) for side in (fall, rise))
        change = fall.lerp(rise, (1.5 * self._uniform(0, features) - 0.25).clamp(0, 1))
        if norm is LINF:
            return origin + change
        worth = self._uniform(1, features) * (change != 0)
        if norm.counts:
            return origin + VALUE_COUNT.keep_best(change, worth, radius)
        count, share = self._uniform(2, 2).unbind(1)
        change = VALUE_COUNT.keep_best(change, worth, (features + 1) ** count)
        size = norm.size(change / radius.clamp_min(1e-30)).clamp_min(1e-30)
        return origin + change * ((0.4 + 2 * share).clamp_max(1) / size)[:, None]

    def near(self, point: Tensor, other: Tensor, downhill: Tensor, length: float) -> Tensor:
        """`point`, moved some way downhill and some way towards `other`."""
        down, across, coin = self._uniform(3, 3)[..., None].unbind(1)
        levels, moved = self.region.threat.levels, point + 2 * length * down * downhill
        if self.region.threat.norm.counts:
            return torch.where(coin < 0.5, moved, other)
        moved += length * across**2 * (other - point)
        if levels is None:
            return moved
        # So that a move shorter than half a step is not always rounded away.
        shake = (self._uniform(4, point.shape[1]) - 0.5) * (coin < 0.5)
        return moved + torch.where(levels > 0, shake / levels, 0).to(moved)

    def downhill(self, part: Problem, point: Tensor) -> Tensor:
        """A move of one radius against the margin's slope; in L0, of the changed features only."""
        model, region, norm = part.surrogate, self.region, part.threat.norm
        batches = part.all_rows().split(model.meter.batch_size)
        slopes = [model.gradient(point[rows], part.goal.take(rows).margin)[2] for rows in batches]
        slope = region.unblocked(torch.cat(slopes), point)
        if norm.counts:
            fall, rise = region.room()
            return slope.sign() * (fall - rise) / 2 * (point != region.origin)
        radius = self.radius
        return -radius * norm.steepest(radius * slope)

    def admit(self, point: Tensor) -> Tensor:
        region, origin, threat = self.region, self.region.origin, self.region.threat
        if threat.eps is not None or threat.norm.counts:
            return threat.admit(origin, point)
        point = origin + threat.norm.project(point - origin, self.radius[:, 0], *region.room())
        nearest = threat.admit(origin, point)
        if threat.levels is None:
            return nearest
        inner = threat.grid.either_side(origin, point, (region.lower, region.upper))[0]
        return nearest.where((region.distance(nearest) < self.held)[:, None], inner)

    def _uniform(self, salt: int, count: int) -> Tensor:
        return randomness.uniform(randomness.derive(self.key, salt), [count]).to(self.held)
