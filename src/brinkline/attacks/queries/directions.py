"""Random directions to probe along."""

import torch
from torch import Tensor

from brinkline.attacks.queries.oracle import Oracle
from brinkline.core import randomness

_LEAST_SIDE = 8


def white(oracle: Oracle, count: int) -> Tensor:
    """Unit directions, shaped (count, values). Rows share them, which spares most of the draws."""
    return unit(_noise(oracle, count).flatten(1))


def smooth(oracle: Oracle, count: int, cycles: float) -> Tensor:
    """As `white`, but an image gets little of the frequencies above `cycles` per 32 pixels.

    That is where a classifier's gradient has least to find (Guo et al. 2019).
    """
    axes = image_axes(oracle.shape)
    if axes is None:
        return white(oracle, count)
    noise, sides = _noise(oracle, count), [oracle.shape[axis] for axis in axes]
    down = torch.fft.fftfreq(sides[0], device=noise.device)[:, None]
    across = torch.fft.rfftfreq(sides[1], device=noise.device)
    gain = 1 / (1 + (down**2 + across**2) * (32 / cycles) ** 2)
    gain = gain if axes[1] == -1 else gain[..., None]
    spectrum = torch.fft.rfft2(noise, dim=axes) * gain
    return unit(torch.fft.irfft2(spectrum, sides, dim=axes).flatten(1))


def image_axes(shape: torch.Size) -> tuple[int, int] | None:
    """Where the height and the width are, counted from the end, if such a row is an image."""
    axes = (-3, -2) if len(shape) == 3 and shape[-1] <= 4 else (-2, -1)
    return axes if len(shape) > 1 and min(shape[a] for a in axes) >= _LEAST_SIDE else None


def unit(vectors: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / length.clamp_min_(torch.finfo(vectors.dtype).tiny)


def _noise(oracle: Oracle, count: int) -> Tensor:
    keys = randomness.derive(oracle.key(), torch.arange(count, device=oracle.origin.device))
    return randomness.uniform(keys, oracle.shape).to(oracle.origin).sub_(0.5) * oracle.moves
