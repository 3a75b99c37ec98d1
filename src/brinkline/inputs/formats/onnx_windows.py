"""The ONNX operators that slide a window: convolutions and pools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.inputs.formats.onnx_shapes import pad
from brinkline.inputs.formats.program import Operation, convolution


@dataclass
class Window:
    kernel_shape: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"

    def __post_init__(self) -> None:
        self.rank = len(self.kernel_shape)
        self.strides = tuple(self.strides) or (1,) * self.rank
        self.dilations = tuple(self.dilations) or (1,) * self.rank
        self.pads = tuple(self.pads) or (0,) * 2 * self.rank
        starts, ends = self.pads[: self.rank], self.pads[self.rank :]
        self.is_even = starts == ends and not self.auto_pad.startswith("SAME")
        # What torch's own functions are to add; the rest is for `padded`.
        self.padding = starts if self.is_even else (0,) * self.rank

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        if self.is_even:
            return x
        pads = list(self.pads)
        if self.auto_pad.startswith("SAME"):
            shape = zip(x.shape[2:], self.kernel_shape, self.strides, self.dilations, strict=True)
            totals = [max((k - 1) * d - (n - 1) % s, 0) for n, k, s, d in shape]
            less, more = [total // 2 for total in totals], [-(-total // 2) for total in totals]
            pads = less + more if self.auto_pad == "SAME_UPPER" else more + less
        return pad(x, pads, value, range(2, x.ndim))

    def function(self, name: str) -> Callable[..., Tensor]:
        return getattr(F, f"{name}{self.rank}d")  # type: ignore[no-any-return]


def convolution_layer(
    weight: Tensor, bias: Tensor | None = None, group: int = 1, **shape: Any
) -> nn.Module:
    window = Window(shape.pop("kernel_shape", weight.shape[2:]), **shape)
    sizes = {"stride": window.strides, "padding": window.padding, "dilation": window.dilations}
    layer = convolution(weight, bias, group, **sizes)
    return layer if window.is_even else nn.Sequential(Operation(window.padded), layer)


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **shape: Any
) -> Tensor:
    window = Window(shape.pop("kernel_shape", weight.shape[2:]), **shape)
    sizes = window.strides, window.padding, window.dilations
    return window.function("conv")(window.padded(x), weight, bias, *sizes, group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    output_padding: Any = 0,
    **shape: Any,
) -> Tensor:
    window = Window(shape.pop("kernel_shape", weight.shape[2:]), **shape)
    sizes = window.strides, window.padding, output_padding, group, window.dilations
    return window.function("conv_transpose")(x, weight, bias, *sizes)


def _max_pool(x: Tensor, ceil_mode: int = 0, storage_order: int = 0, **shape: Any) -> Tensor:
    window = Window(**shape)
    return window.function("max_pool")(
        window.padded(x, torch.finfo(x.dtype).min),
        window.kernel_shape,
        window.strides,
        window.padding,
        dilation=window.dilations,
        ceil_mode=bool(ceil_mode),
    )


def _average_pool(
    x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **shape: Any
) -> Tensor:
    window = Window(**shape)

    def pool(values: Tensor) -> Tensor:
        sizes = window.kernel_shape, window.strides, window.padding
        flags = bool(ceil_mode), bool(count_include_pad)
        return window.function("avg_pool")(window.padded(values), *sizes, *flags)

    if window.is_even or count_include_pad:
        return pool(x)
    return pool(x) / pool(torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
}
