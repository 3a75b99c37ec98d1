"""A result in a few lines."""

import textwrap

from brinkline.evaluation.results import Distances, Found, Radii, Result, Risk, Stored
from brinkline.report import words
from brinkline.report.columns import changed_columns
from brinkline.report.risk import risk_lines
from brinkline.report.smoothing import smoothing_lines
from brinkline.report.verdict import statement
from brinkline.report.words import percent

_COLUMNS, _INDENT = 5, 16

Lines = list[tuple[str, str]]


def summary(result: Stored, width: int | None = None) -> str:
    """Lines longer than `width` are wrapped."""
    lines = [("Threat", words.threat_in_words(result))]
    if words.is_by_queries(result):
        lines.append(("Access", str(words.access_in_words(result))))
    if isinstance(result, Result):
        lines += _bracket(result)
    if isinstance(result, Found):
        lines += _fooled(result)
    if isinstance(result, Distances):
        lines += _distances(result)
    if isinstance(result, Risk):
        lines += risk_lines(result)
    if isinstance(result, Radii):
        lines += smoothing_lines(result)
    lines += [*_columns(result), ("Cost", words.cost_in_words(result))]
    lines += [("Warning" if f.casts_doubt else "Note", f.message) for f in result.findings]
    if not result.finished:
        lines.append(("Verdict", "Unfinished: this is only the bound reached so far."))
    elif not result.trustworthy:
        lines.append(("Verdict", "This figure cannot be trusted: see the warnings."))
    return "\n".join(summary_line(name, text, width) for name, text in lines)


def summary_line(name: str, text: object, width: int | None = None) -> str:
    line = f"{name:<{_INDENT}}{words.one_line(str(text))}"
    if width is None or len(line) <= width:
        return line
    indent = " " * _INDENT
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _bracket(result: Result) -> Lines:
    (low, high), proved = result.robust_interval, result.certified_accuracy
    lines = [
        ("Clean accuracy", _count(result.clean_accuracy, result)),
        ("Under attack", _count(result.robust_accuracy, result)),
        ("95% interval", f"{percent(low, 2)} to {percent(high, 2)}"),
    ]
    if proved is None:
        return lines
    unknown = int((~result.broken & ~result.certified).sum())
    bracket = f"exactly {percent(proved, 2)}: every row is broken or proved"
    if unknown:
        ends = f"{percent(proved, 2)} and {percent(result.robust_accuracy, 2)}"
        bracket = f"between {ends}: {words.counted(unknown)} neither broken nor proved"
    how = words.proofs_in_words(result)
    lines.append(("Proved", _count(proved, result) + (f": {how}" if how else "")))
    return [*lines, ("Robust accuracy", bracket)]


def _fooled(result: Found) -> Lines:
    if len(result) == 1:
        return [("Outcome", statement(result))]
    unchanged = int((result.distance == 0).sum())
    fooled = _count(result.success_rate, result)
    lines = [("Fooled", f"{fooled}, {unchanged:,} of them with no change")]
    changes = result.distance[result.success & (result.distance > 0)]
    if len(changes):
        lines.append(("Change", f"mean {changes.mean():.4g}, largest {changes.max():.4g}"))
    return lines


def _distances(result: Distances) -> Lines:
    radii, accuracies = result.curve
    places = sorted({quarter * (len(radii) - 1) // 4 for quarter in range(5)})
    points = zip(accuracies[places].tolist(), radii[places].tolist(), strict=True)
    curve = ", ".join(f"{percent(share)} at {radius:.3g}" for share, radius in points)
    lines = [("Median change", f"{result.median:.4g}"), ("Accuracy", curve)]
    if result.exact is not None and result.exact.any():
        lines.append(("Exact", f"for {int(result.exact.sum()):,} of {words.counted(len(result))}"))
    return lines


def _columns(result: Stored) -> Lines:
    columns = changed_columns(result)
    texts = [
        f"{one.name}: in {percent(one.share, 0)} of the examples, typically by {one.typical}"
        for one in columns[:_COLUMNS]
    ]
    texts += [f"and {len(columns) - _COLUMNS} more"] * (len(columns) > _COLUMNS)
    return [("" if place else "Columns changed", text) for place, text in enumerate(texts)]


def _count(share: float, result: Stored) -> str:
    return f"{percent(share, 2)} ({share * len(result):,.0f} of {len(result):,})"
