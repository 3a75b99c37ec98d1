"""What the defences ask of their arguments."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.inputs.data import read_data
from brinkline.inputs.tensors import as_tensor

_ROUNDING = 1e-5


def read_positive(value: Any, name: str, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 < float(value) <= most or math.isinf(value):
        limit = "" if math.isinf(most) else f" and at most {most:g}"
        raise InputError(f"{name} must be a number above zero{limit}, not {value!r}")
    return float(value)


def check_batch(x: Tensor, channels: int | None = None) -> None:
    if x.ndim != 4 or not x.is_floating_point():
        raise InputError(
            "images must be floats shaped (rows, channels, height, width), "
            f"not {x.dtype} of shape {tuple(x.shape)}"
        )
    if channels not in (None, x.shape[1]):
        raise InputError(f"the defence is for {channels} channels; the images have {x.shape[1]}")


def read_rows(values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """Rows to fit a defence on, read as the data of `evaluate` is."""
    x = as_tensor(values, "x")
    return read_data((x, torch.zeros(x.shape[:1])), None, dtype, [])[0]


def read_images(values: Any, channels: int | None = None) -> Tensor:
    x = read_rows(values)
    check_batch(x, channels)
    least, most = map(float, x.aminmax())
    if least < -_ROUNDING or most > 1 + _ROUNDING:
        raise InputError(f"images must be uint8 or lie in 0..1; these span {least:g}..{most:g}")
    return x
