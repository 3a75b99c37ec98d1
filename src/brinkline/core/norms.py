"""The geometry of each norm, on batches of changes."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.rows import per_row


class Norm(ABC):
    name: str

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most along the gradient; zero where that is zero."""

    @abstractmethod
    def project(self, change: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The nearest change within `radius` (one per row) and between `low` and `high`."""

    @abstractmethod
    def inside(self, key: Tensor, like: Tensor) -> Tensor:
        """A uniformly random change of size at most 1."""


class Linf(Norm):
    name = "linf"

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, change: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        radius = per_row(radius, change)
        return clip(clip(change, -radius, radius), low, high)

    def inside(self, key: Tensor, like: Tensor) -> Tensor:
        return randomness.uniform(key, like.shape[1:]).to(like).mul_(2).sub_(1)


class L2(Norm):
    name = "l2"
    _MOST_NEWTON_STEPS = 30

    def size(self, change: Tensor) -> Tensor:
        size: Tensor = torch.linalg.vector_norm(change.flatten(1), dim=1)
        return size

    def steepest(self, gradient: Tensor) -> Tensor:
        # Squares of very small or large gradients leave float32, so bring them near 1 first.
        tiny = torch.finfo(gradient.dtype).tiny
        gradient = gradient / per_row(LINF.size(gradient).clamp_min(tiny), gradient)
        return gradient.div_(per_row(self.size(gradient).clamp_min(tiny), gradient))

    def project(self, change: Tensor, radius: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The answer is clip(t * change) for the largest t <= 1 that fits the ball.

        Its squared size is concave in t squared, so Newton's steps from below never overshoot.
        """
        tiny = torch.finfo(change.dtype).tiny
        shrink = (radius / self.size(change).clamp_min(tiny)).clamp_max(1)
        for _ in range(self._MOST_NEWTON_STEPS):
            scaled = change * per_row(shrink, change)
            clipped = clip(scaled, low, high)
            spare = radius.square() - self.size(clipped).square()
            unsettled = (spare > 2e-4 * radius.square()) & (shrink < 1)
            if not unsettled.any():
                break
            free = self.size(scaled.masked_fill_(scaled != clipped, 0)).square()
            growth = (1 + spare / free.clamp_min(tiny)).sqrt()
            shrink = torch.where(unsettled, (shrink * growth).clamp_max(1), shrink)
        return clipped

    def inside(self, key: Tensor, like: Tensor) -> Tensor:
        direction = self.steepest(randomness.normal(key, like.shape[1:]).to(like))
        length = randomness.uniform(randomness.derive(key, 1), [1]) ** (1 / like[0].numel())
        return direction * per_row(length, like)


def clip(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`torch.clamp` with tensor limits, by two calls that are faster on a CPU."""
    raised = torch.maximum(values, low)
    return torch.minimum(raised, high, out=raised)


LINF = Linf()
EUCLIDEAN = L2()
NORMS: dict[str, Norm] = {"linf": LINF, "l2": EUCLIDEAN}
