"""Users' norm, radius and bounds to a threat model that fits their data."""

from fractions import Fraction
from typing import Any

from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.norms import LINF, NORMS, Norm
from brinkline.core.rows import indices
from brinkline.core.threat import Threat
from brinkline.inputs.data import as_tensor
from brinkline.inputs.layout import Layout

# Resizing and normalising leave values outside the bounds by about this share of the range.
_ROUNDING_SHARE = 1e-6


def read_number(text: str, name: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        return float(Fraction(text.replace(" ", "")) if "/" in text else text)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{name} must be a number such as 0.3 or 8/255, not {text!r}") from None


def read_norm(name: Any) -> Norm:
    key = str(name).lower()
    norm = NORMS.get(key) or NORMS.get(f"l{key}")
    if norm is None:
        raise InputError(f"unknown norm {name!r}; choose from {', '.join(NORMS)}")
    return norm


def read_threat(layout: Layout, x: Tensor, norm: Any, eps: Any, bounds: Any) -> Threat:
    try:
        low, high = bounds
    except (TypeError, ValueError):
        raise InputError(f"bounds must be a pair (lowest, highest), not {bounds!r}") from None
    lower, upper = (per_feature(limit, layout, x, "bounds").to(x.dtype) for limit in (low, high))
    if (lower > upper).any():
        raise InputError("bounds must be (lowest, highest), and here the first is the larger")
    _check_inside(layout.apply(x), lower, upper)
    radius = None if eps is None else per_feature(eps, layout, x, "eps")
    threat = Threat(read_norm(norm), radius, lower, upper)
    _check_radius(threat)
    return threat


def per_feature(value: Any, layout: Layout, x: Tensor, name: str) -> Tensor:
    """One number, or an array that fits a row of `x`, as float64 in the model's layout."""
    values = as_tensor(read_number(value, name) if isinstance(value, str) else value, name).double()
    if values.isnan().any():
        raise InputError(f"{name} holds NaN")
    if values.numel() == 1:
        return values.reshape(())
    row = x.shape[1:]
    if layout is Layout.AS_GIVEN and len(row) == 3 and values.shape == row[:1]:
        values = values.view(-1, 1, 1)  # one value per channel
    try:
        return layout.apply(values.expand(1, *row))[0]
    except RuntimeError:
        raise InputError(
            f"{name} has shape {tuple(values.shape)}, which does not fit rows of shape {tuple(row)}"
        ) from None


def _check_inside(x: Tensor, lower: Tensor, upper: Tensor) -> None:
    slack = _ROUNDING_SHARE * (upper - lower).nan_to_num(0, 0)
    lower, upper = lower - slack, upper + slack
    least, most = (x.amin(0), x.amax(0)) if slack.ndim else x.aminmax()
    if (least < lower).any() or (most > upper).any():
        row = int(indices(((x < lower) | (x > upper)).flatten(1).any(1))[0])
        raise InputError(
            f"row {row} of x lies outside the bounds: the data spans {least.min():g} to "
            f"{most.max():g}, the bounds {(lower + slack).min():g} to {(upper - slack).max():g}. "
            "Give the data's range as bounds= (--bounds), or give data that is not yet "
            "normalised, with mean= and std= (--mean, --std)"
        )


def _check_radius(threat: Threat) -> None:
    eps, width = threat.eps, threat.upper - threat.lower
    if eps is None:
        return
    if (eps < 0).any() or eps.float().isinf().any():
        raise InputError("eps must be finite and not negative")
    if threat.norm.counts and (eps.numel() > 1 or eps != eps.round()):
        raise InputError(
            f"in {threat.norm.name}, eps is one whole number: how many changes are allowed. "
            "To freeze a feature, give it equal bounds"
        )
    if threat.norm is LINF and eps.numel() == 1 and eps > width.max():
        raise InputError(
            f"eps {eps:g} is wider than the bounds, which span {width.max():g}. eps is in the "
            f"data's units: for {eps:g} of 255 levels, write {eps:g}/255"
        )
