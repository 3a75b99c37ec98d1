"""The threat model in which only real 8-bit images exist."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.norms import LINF
from brinkline.core.rows import indices
from brinkline.core.threat import Threat

_KINDS = ("continuous", "8bit")
_TOP = 255


def in_8_bits(threat: Threat, low: float = 0, high: float = 1) -> Threat:
    levels = torch.tensor(_TOP / (high - low), dtype=torch.float64, device=threat.lower.device)
    return replace(threat, levels=levels, grid_start=low)


def read_pixels(pixels: Any) -> str:
    kind = str(pixels).lower().replace("-", "")
    if kind not in _KINDS:
        raise InputError(f"pixels must be {' or '.join(_KINDS)}, not {pixels!r}")
    return kind


def only_real_images(threat: Threat, x: Tensor, findings: list[Finding]) -> tuple[Threat, Tensor]:
    low, high = float(threat.lower.min()), float(threat.upper.max())
    if not 0 < high - low <= _TOP or threat.levels is not None:
        raise InputError("8-bit pixels need bounds, at most 255 apart, and no integer columns")
    threat, level = in_8_bits(threat, low, high), (high - low) / _TOP
    rounded, message = threat.on_grid(x), "Only real 8-bit images were allowed."
    odd = indices(LINF.size(rounded - x) > 1e-3 * level)
    if len(odd) and threat.eps is not None:  # rounding it would move the ball
        raise InputError(
            f"row {int(odd[0])} of x is not an 8-bit image; round it, or leave out pixels="
        )
    if len(odd):
        message += f" {len(odd):,} rows were not, and were rounded first: changes count from there."
    if threat.norm is LINF and threat.eps is not None and threat.eps.numel() == 1:
        message += f" The radius holds {int(threat.eps / level + 1e-9)} whole levels."
    findings.append(Finding("pixels", message))
    return threat, rounded
