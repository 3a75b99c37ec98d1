"""The built-in architectures. Each is built for the training rows, and standardises them itself."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError


class Standardise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("std", torch.ones(self.shape))

    @classmethod
    def by(cls, mean: Tensor, std: Tensor) -> "Standardise":
        made = cls(torch.broadcast_shapes(mean.shape, std.shape))
        made.mean.copy_(mean)
        made.std.copy_(std)
        return made

    @classmethod
    def of(cls, x: Tensor) -> "Standardise":
        """By channel for images and by column for tables."""
        sample = x[:: max(1, len(x) // 4096)].double()
        std, mean = torch.std_mean(sample, [0, *range(2, x.ndim)], correction=0, keepdim=True)
        if x.ndim > 2:
            # A first layer that starts with its kinks in mid-range hardens much sooner.
            mean = torch.full_like(mean, float(sample.min() + sample.max()) / 2)
        # A column that is constant, or nearly so, must not be blown up.
        return cls.by(mean[0], torch.where(std > 1e-6 * mean.abs(), std, 1)[0])

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def small(x: Tensor, classes: int) -> nn.Module:
    return _convolutional(x, classes, [(16, 4, 2), (32, 4, 2)], dense=100)


def medium(x: Tensor, classes: int) -> nn.Module:
    return _convolutional(x, classes, [(16, 4, 2), (32, 4, 2), (64, 3, 2)], dense=100)


def large(x: Tensor, classes: int) -> nn.Module:
    return _convolutional(x, classes, [(32, 3, 1), (32, 4, 2), (64, 3, 1), (64, 4, 2)], dense=256)


def mlp(x: Tensor, classes: int) -> nn.Module:
    hidden = (nn.Linear(x[0].numel(), 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU())
    return nn.Sequential(Standardise.of(x), nn.Flatten(), *hidden, nn.Linear(128, classes))


ARCHITECTURES: dict[str, Callable[[Tensor, int], nn.Module]] = {
    "small": small,
    "medium": medium,
    "large": large,
    "mlp": mlp,
}


def _convolutional(
    x: Tensor, classes: int, plan: list[tuple[int, int, int]], dense: int
) -> nn.Module:
    if x.ndim != 4:
        raise InputError(f"rows of shape {tuple(x.shape[1:])} are not images; use the mlp")
    net, hidden = nn.Sequential(Standardise.of(x)), x[:1]
    for width, kernel, stride in plan:
        padding = 1 if min(hidden.shape[2:]) + 2 >= kernel else 2
        net.extend([nn.Conv2d(hidden.shape[1], width, kernel, stride, padding), nn.ReLU()])
        hidden = net[-2](hidden)
    net.extend([nn.Flatten(), nn.Linear(hidden.numel(), dense), nn.ReLU()])
    return net.append(nn.Linear(dense, classes))
