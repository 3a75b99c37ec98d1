"""Randomized smoothing in words. Every figure names the smoothed classifier."""

from brinkline.evaluation.results import Radii
from brinkline.report.words import amount, counted, percent

_IN_SIGMAS = (0.5, 1, 2, 3)


def smoothing_lines(result: Radii) -> list[tuple[str, str]]:
    radii = [result.sigma * times for times in _IN_SIGMAS]
    certified = ", ".join(f"{percent(result.accuracy_at(r))} at {amount(r)}" for r in radii)
    right, abstains = percent(result.accuracy_at(0), 2), percent(result.abstention_rate, 2)
    return [
        ("Smoothed", f"right on {right} of {counted(len(result))}, abstains on {abstains}"),
        ("Certified L2", certified),
        ("Mean radius", f"{amount(result.mean_radius)}, with 0 for a wrong or missing answer"),
        ("Guarantee", smoothing_scope(result)),
    ]


def smoothing_statement(result: Radii) -> str:
    return (
        f"the smoothed classifier is certified right within an L2 radius of {amount(result.sigma)} "
        f"on {percent(result.accuracy_at(result.sigma))} of {counted(len(result))}, and is right "
        f"on {percent(result.accuracy_at(0))} when clean"
    )


def smoothing_scope(result: Radii) -> str:
    settings = result.details["settings"]
    return (
        f"Each radius comes from {settings['draws']:,} draws of noise with sigma "
        f"{amount(result.sigma)}, and is wrong with a chance of at most {settings['alpha']:g}."
    )
