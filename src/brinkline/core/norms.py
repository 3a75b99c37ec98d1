"""The geometry of each norm, on batches of changes."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.rows import per_row


class Norm(ABC):
    name: str
    # True for L0, which counts changes and so does not grow with them.
    counts = False
    # True if the smallest changes touch few values.
    sparse = False

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most along the gradient; zero where that is zero."""

    def slope(self, gradient: Tensor) -> Tensor:
        """The dual norm: what a change of size 1 can gain along the gradient, box aside."""
        return dot(gradient, self.steepest(gradient))

    @abstractmethod
    def project(self, change: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The nearest change within `radius` (one per row) and between `low` and `high`."""

    def best_within(self, pull: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The change within `radius` and finite limits that gains most along `pull`."""
        # It is the projection of a point far out that way.
        tiny = torch.finfo(pull.dtype).tiny
        pull = pull / per_row(LINF.size(pull).clamp_min(tiny), pull)
        return self.project(pull * per_row(1e6 * radius, pull), radius, low, high)

    @abstractmethod
    def inside(self, key: Tensor, like: Tensor) -> Tensor:
        """A uniformly random change of size at most 1."""


class Linf(Norm):
    name = "linf"

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def slope(self, gradient: Tensor) -> Tensor:
        return MANHATTAN.size(gradient)

    def project(self, change: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        radius = per_row(radius, change)
        return clip(clip(change, -radius, radius), low, high)

    def inside(self, key: Tensor, like: Tensor) -> Tensor:
        return randomness.uniform(key, like.shape[1:]).to(like).mul_(2).sub_(1)


class L2(Norm):
    name = "l2"
    _MOST_STEPS = 40

    def size(self, change: Tensor) -> Tensor:
        size: Tensor = torch.linalg.vector_norm(change.flatten(1), dim=1)
        return size

    def slope(self, gradient: Tensor) -> Tensor:
        largest = LINF.size(gradient).clamp_min_(torch.finfo(gradient.dtype).tiny)
        return self.size(gradient / per_row(largest, gradient)).mul_(largest)

    def steepest(self, gradient: Tensor) -> Tensor:
        size = self.size(gradient)
        if ((size > 1e-12) & (size < 1e12)).all():
            return gradient / per_row(size, gradient)
        # Squares of very small or large gradients leave float32, so bring them near 1 first.
        tiny = torch.finfo(gradient.dtype).tiny
        gradient = gradient / per_row(LINF.size(gradient).clamp_min(tiny), gradient)
        return gradient.div_(per_row(self.size(gradient).clamp_min(tiny), gradient))

    def project(self, change: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The answer is clip(t * change) for the largest t <= 1 that fits the ball.

        Its squared size is concave in t squared, so secant steps from below never overshoot.
        """
        tiny, wanted = torch.finfo(change.dtype).tiny, radius.square()
        shrink = (radius / self.size(change).clamp_min(tiny)).clamp_max(1)
        last_filled = last_share = torch.zeros_like(radius)
        for _ in range(self._MOST_STEPS):
            clipped = change * per_row(shrink, change)
            torch.minimum(torch.maximum(clipped, low, out=clipped), high, out=clipped)
            filled = self.size(clipped).square()
            unsettled = (filled < (1 - 2e-4) * wanted) & (shrink < 1)
            if not unsettled.any():
                break
            # A rise that is lost in rounding would send the step too far.
            rise = (filled - last_filled).clamp_min(0) + 4 * torch.finfo(change.dtype).eps * filled
            to_go = (wanted - filled) / rise.clamp_min(tiny)
            growth = torch.where(unsettled, 1 + (1 - last_share) * to_go, 1)
            shrink = (shrink * growth.sqrt()).clamp_max(1)
            last_filled, last_share = filled, 1 / growth
        if (filled > (1 + 8 * torch.finfo(change.dtype).eps) * wanted).any():  # by rounding
            clipped *= per_row((wanted / filled).nan_to_num(1).clamp_max(1).sqrt(), clipped)
        return clipped

    def inside(self, key: Tensor, like: Tensor) -> Tensor:
        direction = self.steepest(randomness.normal(key, like.shape[1:]).to(like))
        length = randomness.uniform(randomness.derive(key, 1), [1]) ** (1 / like[0].numel())
        return direction * per_row(length, like)


class L1(Norm):
    name = "l1"
    sparse = True
    _MOST_STEPS = 60

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().sum(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(1)
        largest = flat.abs().argmax(1, keepdim=True)
        change = torch.zeros_like(flat).scatter_(1, largest, flat.gather(1, largest).sign())
        return change.view_as(gradient)

    def project(self, change: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The answer takes the same cut off every value's size, and then clips.

        The size left is piecewise linear in the cut, so a bracketed Newton search lands on it in
        a few steps, where sorting would cost more than a pass through a small model.
        """
        wanted, room = change.flatten(1).abs(), clip(change, low, high).flatten(1).abs_()
        tolerance = 64 * torch.finfo(change.dtype).eps * radius
        cut, too_small, enough = torch.zeros_like(radius), torch.zeros_like(radius), wanted.amax(1)
        for _ in range(self._MOST_STEPS):
            left = (wanted - cut[:, None]).clamp_min_(0)
            kept = torch.minimum(left, room)
            excess = kept.sum(1) - radius
            too_small = torch.where(excess > 0, cut, too_small)
            enough = torch.where(excess > 0, enough, cut)
            middle = (too_small + enough) / 2
            unsettled = (excess.abs() > tolerance) & (too_small < middle) & (middle < enough)
            if not unsettled.any():
                break
            shrinking = (kept.sign() - left.sub_(kept).sign_()).clamp_min_(0).sum(1)
            newton = cut + excess / shrinking
            guess = torch.where((too_small < newton) & (newton < enough), newton, middle)
            cut = torch.where(unsettled, guess, cut)
        kept *= torch.where(excess > 0, radius / (radius + excess), 1)[:, None]
        return kept.view_as(change).copysign_(change)

    def slope(self, gradient: Tensor) -> Tensor:
        return LINF.size(gradient)

    def best_within(self, pull: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The steepest values go to their limits, one after another, until the radius is spent."""
        move = to_limits(pull, low, high).flatten(1)
        order = pull.flatten(1).abs().argsort(descending=True, stable=True)
        room = move.abs().gather(1, order)
        spent = F.pad(room.cumsum(1), (1, -1))
        taken = torch.minimum(room, (radius[:, None] - spent).clamp_min_(0))
        return torch.empty_like(move).scatter_(1, order, taken).copysign_(move).view_as(pull)

    def inside(self, key: Tensor, like: Tensor) -> Tensor:
        # Exponential draws over their sum, with one spare, are uniform in the simplex.
        draws = randomness.uniform(key, [like[0].numel() + 1]).to(like).neg_().log1p_()
        sizes = (draws[:, 1:] / draws.sum(1, keepdim=True)).reshape_as(like)
        return sizes * randomness.signs(randomness.derive(key, 1), like.shape[1:])


class L0(Norm):
    """Counts the values that differ. Radii are counts too."""

    name = "l0"
    counts = sparse = True

    def groups(self, values: Tensor) -> Tensor:
        """Shaped (rows, members, groups): the members of a group count as one change."""
        return values.reshape(len(values), 1, math.prod(values.shape[1:]))

    def totals(self, values: Tensor) -> Tensor:
        """The sum over each group, shaped (rows, groups)."""
        grouped = self.groups(values)
        return grouped[:, 0] if grouped.shape[1] == 1 else grouped.sum(1)

    def size(self, change: Tensor) -> Tensor:
        return self.totals(change.abs()).sign_().sum(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """A count has no length, so the one group that changes moves by 1."""
        return self.keep_best(gradient.sign(), gradient.abs(), gradient.new_ones(len(gradient)))

    def project(self, change: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        clipped = clip(change, low, high)
        # Keeping a value lowers the squared distance to `change` by this much.
        return self.keep_best(clipped, clipped * (2 * change - clipped), radius)

    def best_within(self, pull: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        move = to_limits(pull, low, high)
        return self.keep_best(move, pull * move, radius)

    def inside(self, key: Tensor, like: Tensor) -> Tensor:
        return self.steepest(LINF.inside(key, like))

    def keep_best(self, change: Tensor, worth: Tensor, count: Tensor) -> Tensor:
        """`change` in the `count` groups of each row that are worth most, and zero elsewhere."""
        totals = self.totals(worth)
        most = int(count.max().clamp(0, totals.shape[1])) if len(count) else 0
        places = torch.arange(1, most + 1, device=count.device)
        chosen = (places <= count[:, None]).to(change.dtype)
        kept = torch.zeros_like(totals).scatter_(1, totals.topk(most).indices, chosen)
        return (self.groups(change) * kept[:, None]).view_as(change)


class L0Pixels(L0):
    """Counts the pixels that differ in any channel. Rows with no channels count as in `L0`."""

    name = "l0-pixels"

    def groups(self, values: Tensor) -> Tensor:
        if values.ndim < 4:
            return super().groups(values)
        return values.flatten(2)


def to_limits(pull: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`high` where `pull` is positive, `low` where it is negative, and else zero."""
    sign = pull.sign()
    return (high * sign.clamp_min(0)).addcmul_(low, sign.clamp_max_(0), value=-1)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The inner product of each row of `first` with the same row of `second`."""
    return (first * second).flatten(1).sum(1)


def clip(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`torch.clamp` with tensor limits, by two calls that are faster on a CPU."""
    raised = torch.maximum(values, low)
    return torch.minimum(raised, high, out=raised)


LINF = Linf()
EUCLIDEAN = L2()
MANHATTAN = L1()
VALUE_COUNT = L0()
PIXEL_COUNT = L0Pixels()
NORMS: dict[str, Norm] = {
    norm.name: norm for norm in (LINF, EUCLIDEAN, MANHATTAN, VALUE_COUNT, PIXEL_COUNT)
}
