"""The page's one chart, as coordinates from 0 to 100 for an SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from brinkline.evaluation.results import Distances, Radii, Result, Risk, Stored
from brinkline.report import words

_POINTS = 400  # finer than a screen shows
_TICKS = 5
_LINE, _STEP = "L{} {}", "H{}V{}"
_ACCURACY, _STANDING = "Accuracy against radius", "Left standing (upper bound)"


@dataclass(frozen=True)
class Line:
    tone: str
    name: str
    path: str
    dots: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    axis: str
    ticks: list[tuple[float, str]]
    lines: list[Line]


def chart(result: Stored) -> Chart | None:
    """None where there would be nothing to see."""
    if len(result) == 1:
        return None
    if isinstance(result, Risk):
        return _risks(result)
    if isinstance(result, Radii):
        return _certified(result)
    return _accuracies(result) if isinstance(result, Result) else _falls(result)


def _accuracies(result: Result) -> Chart | None:
    radii, shares = (one.numpy() for one in result.curve)
    reach = float(radii[-1])
    if reach == 0:
        return None
    points = _points(radii / reach, shares)
    note, segment = "The model was attacked at the full radius only.", _STEP
    if len(points) > 2:
        note, segment = (
            "The inner points come from a shorter search on a sample of the rows.",
            _LINE,
        )
    lines = [Line("open", _STANDING, _path(points, segment), points)]
    if result.certified_accuracy:
        floor = _points([0, 1], [result.certified_accuracy] * 2)
        lines.append(Line("proved", "Proved (lower bound)", _path(floor, _LINE)))
    axis = f"Radius, in {words.norm_name(result)}"
    if isinstance(result.details["threat"]["eps"], list):
        axis = "Share of each feature's radius"
    note += " The distance command measures the whole curve."
    return Chart(_ACCURACY, note, axis, _ticks(reach), lines)


def _falls(result: Stored) -> Chart | None:
    title, sizes = "Rows not fooled, against radius", result.distance.double()
    if isinstance(result, Distances):
        title, sizes = _ACCURACY, sizes.where(result.correct, 0)
    eps, ordered = result.details["threat"]["eps"], np.sort(sizes.numpy())
    reach = max(ordered[np.isfinite(ordered)].max(initial=0), eps if isinstance(eps, float) else 0)
    if reach == 0:
        return None
    radii = np.linspace(0, reach, _POINTS + 1)
    shares = 1 - np.searchsorted(ordered, radii, side="right") / len(ordered)
    note = "Each step down is a checked example, so the true curve lies on or below this one."
    if eps is not None:
        note += " The attack aimed at the full radius, so it says little about smaller ones."
    line = Line("open", _STANDING, _path(_points(radii / reach, shares), _STEP))
    return Chart(title, note, f"Radius, in {words.norm_name(result)}", _ticks(reach), [line])


def _certified(result: Radii) -> Chart | None:
    if (reach := float((result.radius * result.correct).max())) == 0:
        return None
    radii = np.linspace(0, reach, _POINTS + 1)
    points = _points(radii / reach, [result.accuracy_at(radius) for radius in radii])
    line = Line("proved", "Smoothed classifier (lower bound)", _path(points, _LINE))
    note = "The number of draws limits how large a radius can be certified."
    return Chart("Certified accuracy against radius", note, "Radius, in L2", _ticks(reach), [line])


def _risks(result: Risk) -> Chart:
    thresholds, clean, attacked = result.curve(np.linspace(0, 1, 101).tolist())
    return Chart(
        "Risk against threshold",
        "The same examples at every threshold. An attack made for another one may do better there.",
        "Least confidence that is accepted",
        _ticks(1),
        [
            Line("open", "Clean risk (E_D)", _path(_points(thresholds, clean), _LINE)),
            Line("broken", "Adversarial risk (E_A)", _path(_points(thresholds, attacked), _LINE)),
        ],
    )


def _points(across: ArrayLike, up: ArrayLike) -> list[list[float]]:
    shares = np.stack([np.asarray(across), 1 - np.asarray(up)], 1)
    return list(np.round(100 * shares, 2).tolist())


def _path(points: list[list[float]], segment: str) -> str:
    return "M{} {}".format(*points[0]) + "".join(segment.format(*point) for point in points[1:])


def _ticks(reach: float) -> list[tuple[float, str]]:
    """At round values; for a radius in grey levels, at round numbers of those."""
    unit = 1 / 255 if words.size_in_words(reach).endswith("/255") else 1
    power = 10 ** math.floor(math.log10(reach / unit / _TICKS))
    step = unit * next(m * power for m in (1, 2, 5, 10) if m * power * _TICKS >= reach / unit)
    values = np.arange(0, reach * (1 + 1e-6), step).tolist()
    name = words.amount if unit == 1 else lambda value: f"{value * 255:.3g}/255" if value else "0"
    return [(round(100 * value / reach, 2), name(value)) for value in values]
