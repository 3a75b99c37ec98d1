"""The nets that stand in for a model which is only asked, and their training."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.attacks.queries.images import as_images, as_rows, image_axes
from brinkline.defences.fitting import Step, fit
from brinkline.training.architectures import ARCHITECTURES, Standardise, small

_STEPS_A_ROUND, _BATCH_ROWS = 80, 64
_SMALLEST_SIDE = 10  # that gets one more convolution
_WARP = (0.13, 0.13, 0.08)  # the spread of an affine map's two factors and its shift


class Substitutes(nn.Module):
    """The mean of its members. Images get one net that pools and one with strides.

    Examples transfer best between nets of one kind, and the model's kind is not known.
    """

    def __init__(self, x: Tensor, classes: int, architecture: str | None) -> None:
        super().__init__()
        builders = [ARCHITECTURES[architecture or "mlp"]]
        if architecture is None and _is_image(x):
            builders = [_pooling, small]
        self.members = nn.ModuleList(build(_channels_first(x), classes) for build in builders)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(_channels_first(x)) for member in self.members]).mean(0)

    def learn(self, x: Tensor, answers: Tensor, seed: int, times: int = 1) -> None:
        def loss(batch: Sequence[Tensor], _: Step) -> Tensor:
            rows = _channels_first(batch[0])
            if _is_image(x):  # moved by a pixel, it most likely keeps its answer
                rows = rows.roll(torch.randint(-1, 2, [2]).tolist(), (2, 3))
            return torch.stack([F.cross_entropy(net(rows), batch[1]) for net in self.members]).sum()

        epochs = max(round(times * _STEPS_A_ROUND * _BATCH_ROWS / max(len(x), _BATCH_ROWS)), 1)
        self.requires_grad_()
        fit(self, [x, answers], loss, epochs=epochs, batch_size=_BATCH_ROWS, seed=seed)
        self.requires_grad_(False)


def warped(x: Tensor) -> Tensor:
    """Images, each turned, stretched and moved a little at random. Other rows stay as they are."""
    if not _is_image(x):
        return x
    images = _channels_first(x)
    maps = (torch.eye(2, 3) + torch.randn(len(x), 2, 3) * torch.tensor(_WARP)).to(x)
    grid = F.affine_grid(maps, list(images.shape), align_corners=False)
    return as_rows(F.grid_sample(images, grid, padding_mode="border", align_corners=False), x)


def _pooling(x: Tensor, classes: int) -> nn.Module:
    layers, hidden = nn.Sequential(Standardise.of(x)), x[:1]
    while len(layers) == 1 or min(hidden.shape[2:]) >= _SMALLEST_SIDE:
        width = min(12 << len(layers) // 3, 48)
        kernel, padding = (5, 1) if len(layers) == 1 else (3, 0)
        convolution = nn.Conv2d(hidden.shape[1], width, kernel, padding=padding)
        layers.extend([convolution, nn.MaxPool2d(2), nn.ReLU()])
        hidden = layers[-3:](hidden)
    dense = nn.Linear(hidden.numel(), 100), nn.ReLU(), nn.Linear(100, classes)
    return layers.extend([nn.Flatten(), *dense])


def _is_image(x: Tensor) -> bool:
    return x.ndim <= 4 and image_axes(x.shape[1:]) is not None


def _channels_first(x: Tensor) -> Tensor:
    return as_images(x) if _is_image(x) else x
