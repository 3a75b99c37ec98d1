"""Directions to probe along."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from brinkline.attacks.queries.images import image_axes
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core import randomness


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
    spectrum = torch.fft.rfft2(noise, dim=axes).mul_(gain)
    return unit(torch.fft.irfft2(spectrum, sides, dim=axes).flatten(1))


def cosines(oracle: Oracle, first: int, end: int) -> Tensor:
    """Those from `first` to `end` of an orthogonal basis, in which the slowest waves come first."""
    waves = oracle.origin.new_ones(end - first, 1)
    turns = _by_frequency(oracle.shape)[first:end].to(waves)
    for side, half_turns in zip(oracle.shape, turns.unbind(1), strict=True):
        places = torch.arange(side, device=waves.device, dtype=waves.dtype) + 0.5
        along = torch.outer(half_turns, places * (math.pi / side)).cos_()
        waves = (waves[:, :, None] * along[:, None]).flatten(1)
    return waves


@lru_cache(maxsize=2)
def _by_frequency(shape: torch.Size) -> Tensor:
    """Each wave's half turns along each axis. Those across an image's channels come free."""
    turns = torch.ones(shape, device="cpu").nonzero()
    axes = list(image_axes(shape) or range(len(shape)))
    frequency = (turns / turns.new_tensor(shape))[:, axes].square().sum(1)
    return turns[frequency.argsort(stable=True)]


def unit(vectors: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / length.clamp_min_(torch.finfo(vectors.dtype).tiny)


def _noise(oracle: Oracle, count: int) -> Tensor:
    keys = randomness.derive(oracle.key(), torch.arange(count, device=oracle.origin.device))
    return randomness.uniform(keys, oracle.shape).to(oracle.origin).sub_(0.5) * oracle.moves
