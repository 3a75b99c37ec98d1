"""PixelDefend (Song et al. 2018)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.defences.checks import check_batch, read_positive
from brinkline.defences.pixel_cnn import MaskedConv, PixelCNN

_CHUNK_PIXELS = 1 << 16


class PixelDefend(nn.Module):
    """In raster order, moves each value to a PixelCNN's likeliest level within `radius` of its own.

    Each activation is computed once and kept, so the whole raster costs one pass of the PixelCNN.
    """

    def __init__(self, pixel_cnn: PixelCNN, radius: float = 16 / 255) -> None:
        super().__init__()
        if not isinstance(pixel_cnn, PixelCNN):
            raise InputError(f"PixelDefend needs a PixelCNN, not a {type(pixel_cnn).__name__}")
        self.pixel_cnn, top = pixel_cnn, pixel_cnn.levels - 1
        self.window = int(read_positive(radius, "radius", 1) * top + 1e-6)
        if self.window == 0:
            raise InputError(f"radius must be at least one level, which is 1/{top}, not {radius:g}")

    def forward(self, x: Tensor) -> Tensor:
        net = self.pixel_cnn
        check_batch(x, net.channels)
        with torch.no_grad():
            chunks = net.level_of(x).split(max(16, _CHUNK_PIXELS // x.shape[2:].numel()))
            return torch.cat([self._purify(chunk) for chunk in chunks]).to(x) / (net.levels - 1)

    def _purify(self, given: Tensor) -> Tensor:
        net, (rows, channels, height, width) = self.pixel_cnn, given.shape
        border, weight = net.first.reach, net.first.linear.weight
        stride = width + 2 * border
        layers = [layer for layer in net.modules() if isinstance(layer, MaskedConv)]
        offsets = [layer.offsets(stride) for layer in layers]
        # Each layer's input as (rows, padded places, channels), zero outside the image.
        inputs = [
            weight.new_zeros(rows, (height + border) * stride, depth)
            for depth in (channels, *[len(weight)] * len(net.blocks))
        ]
        levels = given.flatten(2).clone()
        shifts = torch.arange(-self.window, self.window + 1, device=given.device)

        for down, across in _waves(height, width, border, given.device):
            place, pixel = (down + border) * stride + across + border, down * width + across
            hidden = _apply(net.first, inputs[0], place, offsets[0])
            for layer, kept, taps in zip(layers[1:], inputs[1:], offsets[1:], strict=True):
                kept.index_copy_(1, place, hidden)
                hidden = hidden + _apply(layer, kept, place, taps)
            for channel, head in enumerate(net.heads):
                allowed = (levels[:, channel, pixel, None] + shifts).clamp_(0, net.levels - 1)
                best = allowed.gather(2, head(hidden).gather(2, allowed).argmax(2, keepdim=True))
                levels[:, channel, pixel] = best.squeeze(2)
                hidden = torch.cat([hidden, net.centred(best)], 2)
            inputs[0].index_copy_(1, place, hidden[..., -channels:])
        return levels.view(given.shape)

    def extra_repr(self) -> str:
        return f"window={self.window}"


def _waves(
    height: int, width: int, reach: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pixels that can be decided together: each line runs just over `reach` behind the last."""
    lag = reach + 1
    for time in range(width + lag * (height - 1)):
        first, last = max(0, -((width - 1 - time) // lag)), min(height - 1, time // lag)
        if first <= last:
            down = torch.arange(first, last + 1, device=device)
            yield down, time - lag * down


def _apply(layer: MaskedConv, kept: Tensor, place: Tensor, offsets: Tensor) -> Tensor:
    seen = kept.index_select(1, (place[:, None] + offsets).flatten())
    return torch.relu(layer.linear(seen.view(len(kept), len(place), layer.linear.in_features)))
