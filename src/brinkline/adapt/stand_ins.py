"""Learn a smooth stand-in for an opaque step, from what goes into it and what comes out.

Each family of stand-ins is linear in its weights, so that one least-squares solve fits it. They are
fitted to changes, not values, since only their slopes will be used.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_KNOTS = 24
_MOST_FEATURES = 4096
_MOST_WEIGHTS = 1 << 25
_MOST_SAMPLES = 1 << 14  # from one batch
_FEW_CHANNELS = 4
_RIDGE = 1e-3


class Family(ABC):
    width: int  # features behind each output

    @abstractmethod
    def features(self, source: Tensor) -> Tensor:
        """Shaped (samples, width)."""

    @abstractmethod
    def outputs(self, target: Tensor) -> Tensor:
        """Shaped (samples, outputs)."""

    @abstractmethod
    def apply(self, source: Tensor, weights: Tensor) -> Tensor:
        """As many values as the target has, in its order."""


class Dense(Family):
    """Any linear map: flips, transposes, transforms, projections."""

    def __init__(self, source: Tensor) -> None:
        self.width = source[0].numel()

    def features(self, source: Tensor) -> Tensor:
        return source.flatten(1)

    def outputs(self, target: Tensor) -> Tensor:
        return target.flatten(1)

    def apply(self, source: Tensor, weights: Tensor) -> Tensor:
        return source.flatten(1) @ weights


class Softmax(Dense):
    """A linear head whose logits stay hidden."""

    def outputs(self, target: Tensor) -> Tensor:
        logs = target.clamp_min(1e-30).log()
        return logs - logs.mean(1, keepdim=True)


class _Knots:
    def __init__(self, source: Tensor) -> None:
        values = _thinned(source.flatten())
        self.low, high = values.quantile(0.001), values.quantile(0.999)
        self.spacing = ((high - self.low) / (_KNOTS - 1)).clamp_min(1e-20)

    def position(self, values: Tensor) -> Tensor:
        return (values - self.low) / self.spacing

    def ramps(self, values: Tensor) -> Tensor:
        """How much of each piece lies below a value. The outer two pieces have no end."""
        starts = torch.arange(_KNOTS - 1).to(values)
        least, most = torch.zeros_like(starts), torch.ones_like(starts)
        least[0], most[-1] = -torch.inf, torch.inf
        return torch.clamp(self.position(values)[..., None] - starts, least, most)


class Curve(Family):
    """One piecewise-linear function of each value alone: an activation."""

    width = _KNOTS - 1

    def __init__(self, source: Tensor) -> None:
        self.knots = _Knots(source)

    def features(self, source: Tensor) -> Tensor:
        return self.knots.ramps(_thinned(source.flatten()))

    def outputs(self, target: Tensor) -> Tensor:
        return _thinned(target.flatten())[:, None]

    def apply(self, source: Tensor, weights: Tensor) -> Tensor:
        position = self.knots.position(source)
        piece = position.detach().nan_to_num().clamp(0, self.width - 1).long()
        return position * weights.flatten()[piece]


class _PerPixel(Family):
    def outputs(self, target: Tensor) -> Tensor:
        return _by_pixel(target.flatten(1, -3))


class Code(_PerPixel):
    """Each output channel is a sum of curves of the pixel's own channels: an encoding."""

    def __init__(self, source: Tensor) -> None:
        self.knots, self.width = _Knots(source), source.shape[1] * (_KNOTS - 1)

    def features(self, source: Tensor) -> Tensor:
        return _by_pixel(self._ramps(source))

    def apply(self, source: Tensor, weights: Tensor) -> Tensor:
        return F.conv2d(self._ramps(source), weights.T[:, :, None, None])

    def _ramps(self, source: Tensor) -> Tensor:
        return self.knots.ramps(source).movedim(-1, 2).flatten(1, 2)


class Filter(_PerPixel):
    """A convolution, on the image as it is or resized to the target's size."""

    def __init__(self, source: Tensor, target: Tensor, resizes: bool) -> None:
        self.size, self.resizes = target.shape[-2:], resizes
        self.side = 7 if source.shape[1] <= _FEW_CHANNELS else 3
        self.width = source.shape[1] * self.side**2
        sizes = list(zip(self.size if resizes else source.shape[-2:], self.size, strict=True))
        self.stride = [max(1, round(before / after)) for before, after in sizes]
        self.padding = []
        for (before, after), stride in zip(sizes[::-1], self.stride[::-1], strict=True):
            lacking = (after - 1) * stride + self.side - before
            self.padding += [lacking // 2, lacking - lacking // 2]

    def features(self, source: Tensor) -> Tensor:
        patches = F.unfold(self._prepared(source), self.side, stride=tuple(self.stride))
        return _by_pixel(patches)

    def apply(self, source: Tensor, weights: Tensor) -> Tensor:
        kernel = weights.T.reshape(-1, source.shape[1], self.side, self.side)
        return F.conv2d(self._prepared(source), kernel, stride=self.stride)

    def _prepared(self, source: Tensor) -> Tensor:
        if self.resizes:
            source = F.interpolate(source, self.size, mode="bilinear", antialias=True)
        return F.pad(source, self.padding)


def local_families(source: Tensor, target: Tensor) -> Iterator[Family]:
    """Those that the shapes allow and a few rows can fit."""
    if source.shape == target.shape:
        yield Curve(source)
    if source.ndim != 4 or target.ndim < 4 or len(source) != len(target):
        return
    same_size = source.shape[-2:] == target.shape[-2:]
    if same_size and source.shape != target.shape and source.shape[1] <= _FEW_CHANNELS:
        yield Code(source)
    for resizes in {False, not same_size}:
        family = Filter(source, target, resizes)
        if family.width <= _MOST_FEATURES // 4:
            yield family


def dense_family(source: Tensor, target: Tensor) -> Iterator[Family]:
    width, outputs = source[0].numel(), target[0].numel()
    if len(source) == len(target) and width <= _MOST_FEATURES and width * outputs <= _MOST_WEIGHTS:
        are_shares = (
            target.ndim == 2 and (target >= 0).all() and (target.sum(1) - 1).abs().max() < 1e-3
        )
        yield Softmax(source) if are_shares else Dense(source)


@dataclass(frozen=True, eq=False)
class StandIn:
    family: Family
    weights: Tensor

    def __call__(self, source: Tensor, target: Tensor) -> Tensor:
        twin = self.family.apply(source.to(self.weights), self.weights).reshape_as(target)
        if isinstance(self.family, Softmax):
            twin = target.detach() * (twin - (target.detach() * twin).sum(1, keepdim=True))
        return twin.to(target)


class Fit:
    """Gathers changes a batch at a time, so that memory does not grow with their number."""

    def __init__(self, family: Family) -> None:
        self.family, self.samples = family, 0
        self.gram = self.moment = torch.zeros(())

    def add(self, sources: tuple[Tensor, Tensor], targets: tuple[Tensor, Tensor]) -> None:
        features, outputs = self._changes(sources, targets)
        self.gram = self.gram + features.T @ features
        self.moment = self.moment + features.T @ outputs
        self.samples += len(features)

    def solve(
        self, sources: tuple[Tensor, Tensor], targets: tuple[Tensor, Tensor]
    ) -> tuple[StandIn, float]:
        """The stand-in, and the cosine between its changes and the true ones on unseen rows."""
        self.gram.diagonal().add_(_RIDGE * self.gram.diagonal().mean() + 1e-30)
        weights = torch.linalg.solve(self.gram, self.moment)
        features, outputs = self._changes(sources, targets)
        cosine = torch.cosine_similarity((features @ weights).flatten(), outputs.flatten(), 0)
        return StandIn(self.family, weights), float(cosine.nan_to_num())

    def _changes(
        self, sources: tuple[Tensor, Tensor], targets: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        first, second = map(self.family.features, sources)
        before, after = map(self.family.outputs, targets)
        return (second - first).nan_to_num_(0, 0, 0), (after - before).nan_to_num_(0, 0, 0)


def _by_pixel(images: Tensor) -> Tensor:
    return _thinned(images.flatten(2).mT.flatten(0, 1))


def _thinned(samples: Tensor) -> Tensor:
    stride = -(-len(samples) // _MOST_SAMPLES)
    # A stride that shares a factor with the length would keep to a few columns or channels.
    while math.gcd(stride, len(samples)) > 1:
        stride += 1
    return samples[::stride]
