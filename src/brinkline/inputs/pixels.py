"""The threat model in which only real 8-bit images exist."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.norms import LINF
from brinkline.core.rows import indices
from brinkline.core.threat import Threat

_KINDS = ("continuous", "8bit")
_TOP = 255


def in_8_bits(threat: Threat, top: float = 1) -> Threat:
    """For images in 0..`top`."""
    return replace(threat, levels=threat.lower.new_full((), _TOP / top).double())


def read_pixels(
    pixels: Any, threat: Threat, x: Tensor, findings: list[Finding]
) -> tuple[Threat, Tensor]:
    kind = "continuous" if pixels is None else str(pixels).lower().replace("-", "")
    if kind not in _KINDS:
        raise InputError(f"pixels must be {' or '.join(_KINDS)}, not {pixels!r}")
    if kind == "continuous":
        return threat, x
    top = float(threat.upper.max())
    if top not in (1, _TOP) or threat.lower.min() != 0 or threat.levels is not None:
        raise InputError(
            "8-bit pixels need images in 0..1 or 0..255; for a model that wants another range, "
            "give mean= and std= (--mean, --std)"
        )
    levels = x.flatten(1) * (_TOP / top)
    odd = indices(levels.sub_(levels.round()).abs_().amax(1) > 1e-3)
    threat, message = in_8_bits(threat, top), "Only real 8-bit images were allowed."
    if len(odd) and threat.eps is not None:
        # Rounding it would move the ball.
        raise InputError(
            f"row {int(odd[0])} of x is not an 8-bit image; round it, or leave out pixels="
        )
    if len(odd):
        x = threat.on_grid(x)
        message += f" {len(odd):,} rows were not, and were rounded first: changes count from there."
    if threat.norm is LINF and threat.eps is not None and threat.eps.numel() == 1:
        message += f" The radius holds {int(threat.eps * _TOP / top + 1e-9)} whole levels."
    findings.append(Finding("pixels", message))
    return threat, x
