"""Random numbers that depend on a key alone, never on the batch or the global generators."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

_TABLE_SIZE = 1 << 18
# The two multipliers of SplitMix64, as signed 64-bit integers.
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - (1 << 64)
_SECOND_MULTIPLIER = 0x94D049BB133111EB - (1 << 64)


def derive(key: Tensor, salt: Tensor | int) -> Tensor:
    """A new key for each (key, salt) pair."""
    mixed = (key + 1) * _FIRST_MULTIPLIER + salt
    mixed = (mixed ^ (mixed >> 30)) * _SECOND_MULTIPLIER
    mixed = (mixed ^ (mixed >> 27)) * _FIRST_MULTIPLIER
    return mixed ^ (mixed >> 31)


def row_keys(seed: int, rows: int) -> Tensor:
    return derive(derive(torch.tensor(seed % (1 << 63)), 0), torch.arange(rows))


def uniform(key: Tensor, shape: Sequence[int]) -> Tensor:
    """For each key, an array of draws from [0, 1).

    Two windows of a fixed table are added modulo 1: two copies, in place of a hash per number.
    """
    windows = _windows(math.prod(shape), key.device)
    total = windows[(key >> 8) % _TABLE_SIZE] + windows[(key >> 32) % _TABLE_SIZE]
    return total.frac_().view(len(key), *shape)


def normal(key: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.special.ndtri(uniform(key, shape).clamp_(1e-7, 1 - 1e-7))  # type: ignore[no-any-return]


def signs(key: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.where(uniform(key, shape) < 0.5, -1.0, 1.0)


@lru_cache(maxsize=8)
def _windows(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    table = torch.rand(_TABLE_SIZE + width, generator=generator, dtype=torch.float32, device="cpu")
    return table.to(device).unfold(0, width, 1)
