"""A PixelCNN (van den Oord et al. 2016): each value's distribution, given those before it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.defences.checks import check_batch, read_images, read_positive
from brinkline.defences.fitting import Step, adam, fit
from brinkline.inputs.arguments import read_count


class MaskedConv(nn.Module):
    """A convolution over the places before the centre in raster order, and the centre if asked."""

    def __init__(self, before: int, after: int, size: int, centre: bool) -> None:
        super().__init__()
        self.size, self.reach, self.taps = size, size // 2, size * size // 2 + centre
        self.linear = nn.Linear(self.taps * before, after)  # its inputs are (tap, channel)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.reach + 1  # those below the centre are never seen
        taps = self.linear.weight.unflatten(1, (self.taps, -1))
        kernel = F.pad(taps, (0, 0, 0, rows * self.size - self.taps)).unflatten(1, (rows, -1))
        out = F.conv2d(x, kernel.permute(0, 3, 1, 2), self.linear.bias, padding=self.reach)
        return out[:, :, : x.shape[2]]

    def offsets(self, width: int) -> Tensor:
        """Of the taps from the centre, in a flattened image with rows of `width`."""
        tap = torch.arange(self.taps, device=self.linear.weight.device)
        return (tap // self.size - self.reach) * width + tap % self.size - self.reach


class PixelCNN(nn.Module):
    """Values in 0..1 are rounded to `levels` levels. A pixel's channels follow one another."""

    def __init__(self, channels: int, levels: int = 256, width: int = 32, layers: int = 5) -> None:
        super().__init__()
        self.channels, width = read_count(channels, "channels"), read_count(width, "width")
        self.levels = read_count(levels, "levels", least=2)
        self.first = MaskedConv(channels, width, 5, centre=False)
        self.blocks = nn.ModuleList(
            MaskedConv(width, width, 3, centre=True)
            for _ in range(read_count(layers, "layers") - 1)
        )
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(width + earlier, width), nn.ReLU(), nn.Linear(width, levels))
            for earlier in range(channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Logits shaped (rows, channels, height, width, levels)."""
        check_batch(x, self.channels)
        values = self.centred(self.level_of(x))
        hidden = self.first(values).relu()
        for block in self.blocks:
            hidden = hidden + block(hidden).relu()
        known = torch.cat([hidden.movedim(1, 3), values.movedim(1, 3)], 3)
        logits = [head(known[..., : hidden.shape[1] + n]) for n, head in enumerate(self.heads)]
        return torch.stack(logits, 1)

    def log_likelihood(self, x: Tensor) -> Tensor:
        """Of each image, in nats."""
        chances = self(x).log_softmax(4).gather(4, self.level_of(x)[..., None])
        total: Tensor = chances.flatten(1).sum(1)
        return total

    def level_of(self, x: Tensor) -> Tensor:
        return (x * (self.levels - 1)).round().long().clamp(0, self.levels - 1)

    def centred(self, level: Tensor) -> Tensor:
        """The net's input, in -1..1."""
        return level.to(self.first.linear.weight.dtype) * (2 / (self.levels - 1)) - 1


def train_pixel_cnn(
    model: PixelCNN,
    images: Any,
    *,
    epochs: int = 2,
    batch_size: int = 64,
    rate: float = 5e-3,
    seed: int = 0,
) -> PixelCNN:
    """Train `model` in place by maximum likelihood, and return it in eval mode."""

    def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
        return -model.log_likelihood(batch[0]).mean() / batch[0][0].numel()

    fit(
        model,
        [read_images(images, model.channels)],
        loss,
        epochs=read_count(epochs, "epochs"),
        batch_size=read_count(batch_size, "batch_size"),
        optimiser=adam(read_positive(rate, "rate")),
        seed=read_count(seed, "seed", least=0),
    )
    return model
