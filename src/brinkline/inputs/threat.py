"""Users' norm, radius and bounds to a threat model that fits their data."""

import math
import re
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.norms import LINF, NORMS, Norm
from brinkline.core.rows import indices
from brinkline.core.threat import Threat
from brinkline.inputs.layout import Layout
from brinkline.inputs.tables.columns import Columns, by_column, category_codes
from brinkline.inputs.tensors import as_tensor

# Resizing and normalising leave values outside the bounds by about this share of the range.
_ROUNDING_SHARE = 1e-6
_UNNAMED = Columns()


def read_number(text: str, name: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        top, slash, bottom = text.partition("/")
        return float(top) / float(bottom) if slash else float(text)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{name} must be a number such as 0.3 or 8/255, not {text!r}") from None


def read_norm(name: Any) -> Norm:
    key = str(name).lower()
    norm = NORMS.get(key) or NORMS.get(f"l{key}")
    if norm is None:
        raise InputError(f"unknown norm {name!r}; choose from {', '.join(NORMS)}")
    return norm


def read_threat(
    layout: Layout,
    x: Tensor,
    norm: Any,
    eps: Any,
    bounds: Any,
    columns: Columns = _UNNAMED,
    findings: list[Finding] | None = None,
) -> Threat:
    notes = [] if findings is None else findings
    pair = _read_bounds(bounds, x, columns, notes)
    lower, upper = (per_feature(limit, layout, x, "bounds").to(x.dtype) for limit in pair)
    if (lower > upper).any():
        raise InputError("bounds must be (lowest, highest), and here the first is the larger")
    if columns.categories:
        coded = _mask(list(columns.categories), layout, x)
        lower, upper = lower.where(~coded, x.amin(0)), upper.where(~coded, x.amax(0))
    _check_inside(layout.apply(x), lower, upper, columns)
    radius = None
    if eps is not None:
        radius = per_feature(_read_radius(eps, x, upper - lower, columns, notes), layout, x, "eps")
    threat = Threat(read_norm(norm), radius, lower, upper)
    _check_radius(threat)
    return _with_columns(threat, layout, x, columns, notes)


def _read_bounds(bounds: Any, x: Tensor, columns: Columns, findings: list[Finding]) -> Any:
    """The lowest values and the highest, each in a form that `per_feature` takes."""
    if columns.has_no_bounds:
        message = "The table's values leave 0..1 and no bounds were given, so there were none."
        findings.append(Finding("input", message))
        bounds = None
    named = by_column(bounds)
    if named is not None:
        pairs = [read_range(pair) for pair in columns.spread(named, _count(x, "bounds"), None)]
        sides = zip(*pairs, strict=True)
        return [[_number(one, "a bound") for one in side] for side in sides]
    if isinstance(bounds, str) and bounds.lower() == "data":
        message = "Each feature was bounded by its lowest and highest value in the data."
        findings.append(Finding("input", message))
        return _span(x, columns)
    return read_range(bounds)


def read_range(bounds: Any) -> tuple[Any, Any]:
    if bounds is None or (isinstance(bounds, str) and bounds.lower() == "none"):
        return -math.inf, math.inf
    try:
        text = isinstance(bounds, str)
        low, high = re.split(r"[,:\s]+", bounds.strip("()[] ")) if text else bounds
    except (TypeError, ValueError):
        raise InputError(f"bounds must be a pair (lowest, highest), not {bounds!r}") from None
    return -math.inf if low is None else low, math.inf if high is None else high


def _read_radius(
    eps: Any, x: Tensor, width: Tensor, columns: Columns, findings: list[Finding]
) -> Any:
    """A percentage is of a feature's range: that of its bounds, or without any, of the data."""
    named = by_column(eps)
    if named is None and not _is_percentage(eps):
        return eps
    if named is None and width.numel() == 1 and width.isfinite():
        return _number(eps[:-1], "eps") / 100 * float(width)
    count = _count(x, "eps")
    given = [eps] * count if named is None else columns.spread(named, count, None)
    if left_out := [index for index, one in enumerate(given) if one is None]:
        message = f"eps gives no radius for {columns.listed(left_out)}, which stayed as they were."
        findings.append(Finding("input", message))
    ranges = width.where(width.isfinite(), _span(x, columns).diff(dim=0)[0]).tolist()
    return [
        _number(one[:-1], "eps") / 100 * full if _is_percentage(one) else _number(one or 0, "eps")
        for one, full in zip(given, ranges, strict=True)
    ]


def _with_columns(
    threat: Threat, layout: Layout, x: Tensor, columns: Columns, findings: list[Finding]
) -> Threat:
    count = math.prod(x.shape[1:])
    for column, known in columns.categories.items():
        values = x.flatten(1)[:, column]
        for row in indices(~torch.isin(values, torch.from_numpy(category_codes(known))))[:1]:
            raise InputError(
                f"column {columns.name(column)} holds {values[row]:g} in row {int(row)}, which is "
                "none of the categories that the model knows"
            )
    if columns.categories:
        message = f"Columns of categories were not changed: {columns.listed(columns.categories)}."
        findings.append(Finding("input", message))
    if frozen := columns.chosen(columns.frozen, count) + list(columns.categories):
        mask, eps = _mask(frozen, layout, x), threat.eps
        # The searches then spend none of the radius there.
        eps = eps if eps is None or threat.norm.counts else eps * ~mask
        threat = replace(threat, eps=eps, frozen=mask)
    if integer := columns.chosen(columns.integer, count):
        values = x.flatten(1)[:, integer]
        for row, place in (values != values.round()).nonzero()[:1].tolist():
            raise InputError(
                f"column {columns.name(integer[place])} is to hold whole numbers, but in row "
                f"{row} it holds {values[row, place]:.10g}"
            )
        threat = replace(threat, levels=_mask(integer, layout, x).double())
    return threat


def _mask(chosen: list[int], layout: Layout, x: Tensor) -> Tensor:
    mask = torch.zeros(1, *x.shape[1:], dtype=torch.bool)
    mask.view(-1)[chosen] = True
    return layout.apply(mask)[0]


def _count(x: Tensor, name: str) -> int:
    if x.ndim != 2:
        raise InputError(f"{name} by column is for tables; these rows have shape {(*x.shape[1:],)}")
    return x.shape[1]


def _span(x: Tensor, columns: Columns) -> Tensor:
    if columns.span is not None:
        return torch.from_numpy(columns.span).to(x.dtype)
    _count(x, "a range")
    return torch.stack(x.aminmax(dim=0))


def _is_percentage(value: Any) -> bool:
    return isinstance(value, str) and value.endswith("%")


def _number(value: Any, name: str) -> float:
    return float(value) if isinstance(value, Real) else read_number(str(value), name)


def per_feature(value: Any, layout: Layout, x: Tensor, name: str) -> Tensor:
    """One number, or an array that fits a row of `x`, as float64 in the model's layout."""
    values = as_tensor(read_number(value, name) if isinstance(value, str) else value, name).double()
    if values.isnan().any():
        raise InputError(f"{name} holds NaN")
    if values.numel() == 1:
        return values.reshape(())
    row = x.shape[1:]
    is_per_channel = values.shape == row[:1] and (len(row) == 3 or row[0] != row[-1])
    if layout is Layout.AS_GIVEN and is_per_channel:
        values = values.view(-1, *[1] * (len(row) - 1))
    try:
        return layout.apply(values.expand(1, *row))[0]
    except RuntimeError:
        raise InputError(
            f"{name} has shape {tuple(values.shape)}, which does not fit rows of shape {tuple(row)}"
        ) from None


def _check_inside(x: Tensor, lower: Tensor, upper: Tensor, columns: Columns) -> None:
    slack = _ROUNDING_SHARE * (upper - lower).nan_to_num(0, 0)
    lower, upper = lower - slack, upper + slack
    least, most = (x.amin(0), x.amax(0)) if slack.ndim else x.aminmax()
    if (least < lower).any() or (most > upper).any():
        outside = ((x < lower) | (x > upper)).flatten(1)
        row = int(indices(outside.any(1))[0])
        column = int(indices(outside[row])[0])
        for_tables = (
            f". Here column {columns.name(column)} holds {x[row, column]:g}. For a table, bounds "
            "may be 'data' (each column's own range), 'none', or given by column"
            if x.ndim == 2
            else ""
        )
        raise InputError(
            f"row {row} of x lies outside the bounds: the data spans {least.min():g} to "
            f"{most.max():g}, the bounds {(lower + slack).min():g} to {(upper - slack).max():g}. "
            "Give the data's range as bounds= (--bounds), or give data that is not yet "
            "normalised, with mean= and std= (--mean, --std)" + for_tables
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
            "To keep a feature as it is, name it in frozen= (--frozen)"
        )
    if threat.norm is LINF and eps.numel() == 1 and eps > width.max():
        raise InputError(
            f"eps {eps:g} is wider than the bounds, which span {width.max():g}. eps is in the "
            f"data's units: for {eps:g} of 255 levels, write {eps:g}/255"
        )
