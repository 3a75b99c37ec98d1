"""A faster backward pass, on a CPU, for convolutions whose input has few channels.

The stock kernel works on blocks of input channels, so on an image most of each block is wasted:
that one layer can take half of a small net's gradient. With a stride it is slow on a few dozen
channels too. All the ways round it give the same numbers.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_IMAGE_CHANNELS, _STRIDED_CHANNELS = 4, 32  # at most
_BLOCK = 8  # channels that the kernels work on at once

# Takes the output's gradient and the input's shape, and gives the input's gradient.
_Backward = Callable[[Tensor, torch.Size], Tensor]


def speed_up_backward(layer: nn.Conv2d) -> None:
    """Change a frozen layer in place, if it is of a kind that gains."""
    weight, stride, stock = layer.weight, layer.stride[0], layer.forward
    if not (
        weight.is_cpu
        and layer.in_channels <= (_STRIDED_CHANNELS if stride > 1 else _IMAGE_CHANNELS)
        and layer.stride == (stride, stride)
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and isinstance(weight, nn.Parameter)  # not recomputed by a hook
    ):
        return
    left, _, top, _ = layer._reversed_padding_repeated_twice
    if layer.in_channels > _IMAGE_CHANNELS:
        if min(layer.kernel_size) < stride:
            return
        backward = partial(_by_blocks, _block_kernels(weight, stride), stride, top, left)
    elif stride > 1:
        kernels = _phase_kernels(weight, stride)
        backward = partial(_by_phases, kernels, stride, top, left)
    elif weight[0].numel() <= 2 * layer.out_channels:
        backward = partial(_by_taps, weight, top, left)
    else:
        return

    def forward(input: Tensor) -> Tensor:
        # Under no_grad a remedy may restore the history, which a Function would drop again.
        has_history = input.requires_grad and torch.is_grad_enabled()
        gains = has_history and input.ndim == 4 and not weight.requires_grad
        return _WithBackward.apply(input, stock, backward) if gains else stock(input)

    layer.forward = forward  # type: ignore[method-assign]


def _by_taps(weight: Tensor, top: int, left: int, gradient: Tensor, shape: torch.Size) -> Tensor:
    """One matrix product gives each tap's share of the gradient, to be shifted and added."""
    rows, (height, width), (tall, wide) = len(gradient), gradient.shape[2:], weight.shape[2:]
    shares = torch.bmm(weight.to(gradient).flatten(1).T.expand(rows, -1, -1), gradient.flatten(2))
    shares = _widened(shares).view(rows, *weight.shape[1:], height, width)
    padded = shares.new_zeros(rows, shape[1], height + tall - 1, width + wide - 1)
    for down, across in product(range(tall), range(wide)):
        padded[:, :, down : down + height, across : across + width].add_(shares[:, :, down, across])
    return padded[:, :, top : top + shape[2], left : left + shape[3]]


def _by_phase(weight: Tensor, stride: int) -> Tensor:
    """One kernel for each channel and phase of the stride."""
    height, width = weight.shape[2:]
    padded = F.pad(weight, (0, -width % stride, 0, -height % stride))
    return F.pixel_unshuffle(padded, stride).flip(2, 3).transpose(0, 1)


def _phases(kernels: Tensor, gradient: Tensor) -> Tensor:
    """An ordinary convolution gives each phase of the stride, here with channels last."""
    padding = (kernels.shape[2] - 1, kernels.shape[3] - 1)
    return F.conv2d(gradient, kernels.to(gradient.dtype), padding=padding).permute(0, 2, 3, 1)


def _block_kernels(weight: Tensor, stride: int) -> Tensor:
    """Each phase has all its channels side by side."""
    phases = torch.unflatten(_by_phase(weight, stride), 0, (-1, stride**2)).transpose(0, 1)
    return phases.flatten(0, 1).contiguous(memory_format=torch.channels_last)


def _by_blocks(
    kernels: Tensor, stride: int, top: int, left: int, gradient: Tensor, shape: torch.Size
) -> Tensor:
    """The phases are interleaved a whole block of channels at a time."""
    lines = _phases(kernels, gradient).unflatten(3, (stride, -1)).transpose(2, 3).flatten(1, 2)
    padded = lines.reshape(shape[0], lines.shape[1], -1, shape[1]).permute(0, 3, 1, 2)
    return F.pad(padded, _margins(padded.shape, shape, top, left))


def _margins(padded: torch.Size, image: torch.Size, top: int, left: int) -> tuple[int, ...]:
    """For `F.pad`: they cut off the layer's padding, and add the values that it never read."""
    return -left, left + image[-1] - padded[-1], -top, top + image[-2] - padded[-2]


def _phase_kernels(weight: Tensor, stride: int) -> Tensor:
    """Kernels of zeros, at least one, fill the last block."""
    phases = _by_phase(weight, stride)
    phases = F.pad(phases, (0, 0, 0, 0, 0, 0, 0, _BLOCK - len(phases) % _BLOCK))
    return phases.contiguous(memory_format=torch.channels_last)


def _by_phases(
    kernels: Tensor, stride: int, top: int, left: int, gradient: Tensor, shape: torch.Size
) -> Tensor:
    """The phases are interleaved value by value, into an image with channels first."""
    phases = _phases(kernels, gradient)
    order = _interleaving(phases.shape[1:], shape[1:], stride, top, left)
    return _widened(phases.flatten(1)).index_select(1, order).view(shape)


def _widened(values: Tensor) -> Tensor:
    """Picking out values, and adding short runs of them, are slow in less than float32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


@lru_cache(maxsize=16)
def _interleaving(
    phases: torch.Size, image: torch.Size, stride: int, top: int, left: int
) -> Tensor:
    """Where among the phases each input value's gradient is. Unread values get a spare zero."""
    places = torch.arange(phases.numel(), device="cpu").view(phases).permute(2, 0, 1)
    padded = F.pixel_shuffle(places[: image[0] * stride**2], stride)
    return F.pad(padded, _margins(padded.shape, image, top, left), value=phases[2] - 1).flatten()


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
