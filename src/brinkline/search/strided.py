"""A faster backward pass for strided convolutions on a CPU.

The stock kernel is slow when the input has few channels, as an image has: that one layer can take
half of a small net's gradient. An ordinary convolution with one output channel for each phase of
the stride, followed by a pixel shuffle, gives the same numbers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_CHANNELS = 4


def speed_up_backward(layer: nn.Conv2d) -> None:
    """Change a frozen layer in place, if it is of the kind that gains."""
    stride = layer.stride[0]
    if (
        layer.weight.is_cpu
        and layer.in_channels <= _MOST_CHANNELS
        and layer.stride == (stride, stride) != (1, 1)
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and isinstance(layer.weight, nn.Parameter)  # not recomputed by a hook
    ):
        phases = _phase_kernels(layer.weight, stride)
        layer.forward = lambda input: _Convolution.apply(input, layer, phases)  # type: ignore[method-assign]


def _phase_kernels(weight: Tensor, stride: int) -> Tensor:
    height, width = weight.shape[2:]
    padded = F.pad(weight, (0, -width % stride, 0, -height % stride))
    phases = F.pixel_unshuffle(padded, stride).flip(2, 3).transpose(0, 1)
    return phases.contiguous(memory_format=torch.channels_last)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: nn.Conv2d, phases: Tensor) -> Tensor:
        ctx.layer, ctx.phases, ctx.size = layer, phases, x.shape[-2:]
        return F.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        layer, phases, (height, width) = ctx.layer, ctx.phases, ctx.size
        by_phase = F.conv2d(gradient, phases, padding=(phases.shape[2] - 1, phases.shape[3] - 1))
        padded = F.pixel_shuffle(by_phase.contiguous(), layer.stride[0])
        top, left = (0, 0) if layer.padding == "valid" else layer.padding
        right, bottom = left + width - padded.shape[-1], top + height - padded.shape[-2]
        return F.pad(padded, (-left, right, -top, bottom)), None, None
