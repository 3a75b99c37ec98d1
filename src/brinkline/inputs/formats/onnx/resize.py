"""ONNX's Resize. torch's own interpolation has only a few of its conventions."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brinkline.inputs.formats.onnx.shapes import ints
from brinkline.inputs.formats.program import Unsupported


@dataclass(frozen=True)
class _Sampling:
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    antialias: int = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    **sampling: Any,
) -> Tensor:
    axes, how = axes or range(x.ndim), _Sampling(**sampling)
    lengths = [x.shape[axis] for axis in axes]
    if sizes is None or not len(sizes):
        scales = torch.as_tensor(scales).tolist()
        sizes = [int(np.float32(n) * np.float32(s)) for n, s in zip(lengths, scales, strict=True)]
    else:
        sizes = ints(sizes)
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scale = (min if keep_aspect_ratio_policy == "not_larger" else max)(scales)
            scales, sizes = [scale] * len(scales), [int(scale * n + 0.5) for n in lengths]
    for axis, length, size, scale in zip(axes, lengths, sizes, scales, strict=True):
        if scale == 1:
            continue
        if how.mode == "nearest":
            x = x.index_select(
                axis, torch.as_tensor(_nearest(how, length, size, scale)).to(x.device)
            )
        else:
            weights = torch.as_tensor(_weights(how, length, size, scale)).to(x)
            x = (x.transpose(axis, -1) @ weights).transpose(axis, -1)
    return x


def upsample(x: Tensor, scales: Any, mode: str = "nearest") -> Tensor:
    """Also what Resize was before opset 11."""
    if mode == "nearest" and torch.as_tensor(scales).min() < 1:
        raise Unsupported("a Resize that shrinks has no translation before opset 11")
    how: Any = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return resize(x, scales=scales, mode=mode, **how)


def _sources(how: _Sampling, length: int, size: int, scale: float) -> np.ndarray:
    """Where in the input each output lies. In float32, so that ties fall as in onnxruntime."""
    places, ratio = np.arange(size, dtype=np.float32), np.float32(scale)
    centred = (places + 0.5) / ratio - 0.5
    sources = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (length - size / ratio) / 2,
        "pytorch_half_pixel": centred * (size > 1),
        "tf_half_pixel_for_nn": (places + 0.5) / ratio,
        "align_corners": places * (length - 1) / max(size - 1, 1),
        "asymmetric": places / ratio,
    }
    if how.coordinate_transformation_mode not in sources:
        raise Unsupported(f"Resize by {how.coordinate_transformation_mode} has no translation")
    return sources[how.coordinate_transformation_mode]


@lru_cache(maxsize=64)
def _nearest(how: _Sampling, length: int, size: int, scale: float) -> np.ndarray:
    sources = _sources(how, length, size, scale)
    rounded = {
        "round_prefer_floor": np.ceil(sources - 0.5),
        "round_prefer_ceil": np.floor(sources + 0.5),
        "floor": np.floor(sources),
        "ceil": np.ceil(sources),
    }
    return np.asarray(rounded[how.nearest_mode].clip(0, length - 1), np.int64)


@lru_cache(maxsize=64)
def _weights(how: _Sampling, length: int, size: int, scale: float) -> np.ndarray:
    """Shaped (length, size). Past its ends, the input repeats its first and last values."""
    stretch, a = min(scale, 1) if how.antialias else 1, how.cubic_coeff_a
    reach = 0 if how.exclude_outside else math.ceil(2 / stretch) + 1
    taps = np.arange(-reach, length + reach)
    far = np.abs(taps[:, None] - _sources(how, length, size, scale)) * stretch
    if how.mode == "cubic":
        inner, outer = ((a + 2) * far - a - 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2
        kernel = np.where(far <= 1, inner, outer * (far < 2))
    else:
        kernel = (1 - far).clip(0)
    weights = np.zeros((length, size), np.float32)
    np.add.at(weights, taps.clip(0, length - 1), kernel / kernel.sum(0))
    return weights
