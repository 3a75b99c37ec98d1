"""A faster backward pass, on a CPU, for convolutions whose input has few channels.

The stock kernel works on blocks of input channels, so on an image most of each block is wasted:
that one layer can take half of a small net's gradient. Both ways round it give the same numbers.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_CHANNELS = 4
_BLOCK = 8  # channels that the kernels work on at once

# Takes the output's gradient and the input's shape, and gives the input's gradient.
_Backward = Callable[[Tensor, torch.Size], Tensor]


def speed_up_backward(layer: nn.Conv2d) -> None:
    """Change a frozen layer in place, if it is of a kind that gains."""
    weight, stride, stock = layer.weight, layer.stride[0], layer.forward
    if not (
        weight.is_cpu
        and layer.in_channels <= _MOST_CHANNELS
        and layer.stride == (stride, stride)
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and isinstance(weight, nn.Parameter)  # not recomputed by a hook
    ):
        return
    left, _, top, _ = layer._reversed_padding_repeated_twice
    if stride > 1:
        kernels = _phase_kernels(weight, stride)
        backward = partial(_by_phases, kernels, stride, top, left)
    elif weight[0].numel() <= 2 * layer.out_channels:
        backward = partial(_by_taps, weight, top, left)
    else:
        return

    def forward(input: Tensor) -> Tensor:
        gains = input.requires_grad and input.ndim == 4 and not weight.requires_grad
        return _WithBackward.apply(input, stock, backward) if gains else stock(input)

    layer.forward = forward  # type: ignore[method-assign]


def _by_taps(weight: Tensor, top: int, left: int, gradient: Tensor, shape: torch.Size) -> Tensor:
    """One matrix product gives each tap's share of the gradient, to be shifted and added."""
    rows, (height, width), (tall, wide) = len(gradient), gradient.shape[2:], weight.shape[2:]
    shares = torch.bmm(weight.flatten(1).T.expand(rows, -1, -1), gradient.flatten(2))
    shares = shares.view(rows, *weight.shape[1:], height, width)
    padded = gradient.new_zeros(rows, shape[1], height + tall - 1, width + wide - 1)
    for down, across in product(range(tall), range(wide)):
        padded[:, :, down : down + height, across : across + width].add_(shares[:, :, down, across])
    return padded[:, :, top : top + shape[2], left : left + shape[3]]


def _phase_kernels(weight: Tensor, stride: int) -> Tensor:
    """One kernel for each channel and phase of the stride, then zeros: at least one."""
    height, width = weight.shape[2:]
    padded = F.pad(weight, (0, -width % stride, 0, -height % stride))
    phases = F.pixel_unshuffle(padded, stride).flip(2, 3).transpose(0, 1)
    phases = F.pad(phases, (0, 0, 0, 0, 0, 0, 0, _BLOCK - len(phases) % _BLOCK))
    return phases.contiguous(memory_format=torch.channels_last)


def _by_phases(
    kernels: Tensor, stride: int, top: int, left: int, gradient: Tensor, shape: torch.Size
) -> Tensor:
    """An ordinary convolution gives each phase of the stride, to be interleaved."""
    phases = F.conv2d(gradient, kernels, padding=(kernels.shape[2] - 1, kernels.shape[3] - 1))
    phases = phases.permute(0, 2, 3, 1)
    order = _interleaving(phases.shape[1:], shape[1:], stride, top, left)
    return phases.flatten(1).index_select(1, order).view(shape)


@lru_cache(maxsize=16)
def _interleaving(
    phases: torch.Size, image: torch.Size, stride: int, top: int, left: int
) -> Tensor:
    """Where among the phases each input value's gradient is. Unread values get a spare zero."""
    places = torch.arange(phases.numel(), device="cpu").view(phases).permute(2, 0, 1)
    padded = F.pixel_shuffle(places[: image[0] * stride**2], stride)
    right, bottom = left + image[2] - padded.shape[2], top + image[1] - padded.shape[1]
    return F.pad(padded, (-left, right, -top, bottom), value=phases[2] - 1).flatten()


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, convolve: Callable[[Tensor], Tensor], backward: _Backward
    ) -> Tensor:
        ctx.backward_of, ctx.shape = backward, x.shape
        return convolve(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_of(gradient, ctx.shape), None, None
