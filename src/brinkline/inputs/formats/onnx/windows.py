"""The ONNX operators that slide a window: convolutions and pools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.inputs.formats.onnx.shapes import pad
from brinkline.inputs.formats.program import Operation, convolution


@dataclass
class _Window:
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
        self.spans = [
            (k - 1) * d + 1 for k, d in zip(self.kernel_shape, self.dilations, strict=True)
        ]
        self.starts, self.ends = self.pads[: self.rank], self.pads[self.rank :]
        self.is_same = self.auto_pad.startswith("SAME")
        self.is_even = self.starts == self.ends and not self.is_same
        # What torch's own convolutions are to add; the rest is for `padded`.
        self.padding = self.starts if self.is_even else (0,) * self.rank

    @property
    def suits_a_pool(self) -> bool:
        """torch's pools pad both sides alike, and by at most half of the window."""
        sides = zip(self.starts, self.kernel_shape, strict=True)
        return self.is_even and all(2 * width <= size for width, size in sides)

    def halves(self, totals: list[int]) -> list[int]:
        less, more = [total // 2 for total in totals], [-(-total // 2) for total in totals]
        return less + more if self.auto_pad == "SAME_UPPER" else more + less

    def widths(self, x: Tensor) -> list[int]:
        if not self.is_same:
            return list(self.pads)
        shape = zip(x.shape[2:], self.spans, self.strides, strict=True)
        return self.halves([max(span - 1 - (n - 1) % stride, 0) for n, span, stride in shape])

    def overhang(self, x: Tensor, ceil_mode: int) -> list[int]:
        """What `ceil_mode` adds past the padding. No window starts in the padding at the end."""
        widths, added = self.widths(x), [0] * self.rank
        for axis, (n, span, step) in enumerate(
            zip(x.shape[2:], self.spans, self.strides, strict=True)
        ):
            start, end = widths[axis :: self.rank]
            more = (span - n - start - end) % step
            added.append(more if ceil_mode and end + more < span else 0)
        return added

    def padded(self, x: Tensor) -> Tensor:
        return x if self.is_even else _pad(x, self.widths(x))

    def function(self, name: str) -> Callable[..., Tensor]:
        return getattr(F, f"{name}{self.rank}d")  # type: ignore[no-any-return]


def _pad(x: Tensor, widths: list[int], value: float = 0) -> Tensor:
    return pad(x, widths, value, range(2, x.ndim))


def convolution_layer(
    weight: Tensor, bias: Tensor | None = None, group: int = 1, **shape: Any
) -> nn.Module:
    window = _Window(shape.pop("kernel_shape", weight.shape[2:]), **shape)
    sizes = {"stride": window.strides, "padding": window.padding, "dilation": window.dilations}
    layer = convolution(weight, bias, group, **sizes)
    return layer if window.is_even else nn.Sequential(Operation(window.padded), layer)


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **shape: Any
) -> Tensor:
    window = _Window(shape.pop("kernel_shape", weight.shape[2:]), **shape)
    sizes = window.strides, window.padding, window.dilations
    return window.function("conv")(window.padded(x), weight, bias, *sizes, group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **shape: Any,
) -> Tensor:
    window = _Window(shape.pop("kernel_shape", weight.shape[2:]), **shape)
    sizes = window.strides, 0, 0, group, window.dilations
    whole = window.function("conv_transpose")(x, weight, None, *sizes)
    none, cuts = [0] * window.rank, window.pads
    whole = _pad(whole, [*none, *(output_padding or none)])
    if window.is_same and not output_shape:
        output_shape = [n * stride for n, stride in zip(x.shape[2:], window.strides, strict=True)]
    if output_shape:
        spare = [n - m for n, m in zip(whole.shape[2:], output_shape[-window.rank :], strict=True)]
        cuts = window.halves([max(n, 0) for n in spare])
        whole = _pad(whole, none + [max(-n, 0) for n in spare])
    whole = _pad(whole, [-cut for cut in cuts])
    return whole if bias is None else whole + bias.view(-1, *[1] * window.rank)


def _max_pool(x: Tensor, ceil_mode: int = 0, **shape: Any) -> Tensor:
    window = _Window(**shape)
    pool, sizes = window.function("max_pool"), (window.kernel_shape, window.strides)
    if window.suits_a_pool:
        return pool(x, *sizes, window.padding, window.dilations, bool(ceil_mode))
    lowest = torch.finfo(x.dtype).min
    padded = _pad(_pad(x, window.widths(x), lowest), window.overhang(x, ceil_mode), lowest)
    return pool(padded, *sizes, 0, window.dilations)


def _average_pool(
    x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **shape: Any
) -> Tensor:
    window = _Window(**shape)
    if window.suits_a_pool and max(window.dilations) == 1:
        sizes = window.kernel_shape, window.strides, window.padding
        return window.function("avg_pool")(x, *sizes, bool(ceil_mode), bool(count_include_pad))

    def ones(*shape: int) -> Tensor:
        return torch.ones(shape, dtype=x.dtype, device=x.device)

    def sums(values: Tensor, outside: float) -> Tensor:
        padded = _pad(_pad(values, window.widths(x), outside), window.overhang(x, ceil_mode))
        kernel = ones(values.shape[1], 1, *window.kernel_shape)
        sizes = window.strides, 0, window.dilations, len(kernel)
        return window.function("conv")(padded, kernel, None, *sizes)

    return sums(x, 0) / sums(ones(1, 1, *x.shape[2:]), count_include_pad)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
}
