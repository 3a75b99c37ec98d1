"""A result in a few lines."""

from brinkline.evaluation.results import Distances, Found, Result, Risk, Stored
from brinkline.report.risk import risk_lines

_NORM_NAMES = {"linf": "Linf", "l2": "L2", "l1": "L1", "l0": "L0"}


def summary(result: Stored) -> str:
    lines = [("Threat", threat_in_words(result))]
    if isinstance(result, Result):
        low, high = result.robust_interval
        lines += [
            ("Clean accuracy", _count(result.clean_accuracy * len(result), len(result))),
            ("Under attack", _count(result.robust_accuracy * len(result), len(result))),
            ("95% interval", f"{low:.2%} to {high:.2%}"),
        ]
    if isinstance(result, Found):
        unchanged = int((result.distance == 0).sum())
        fooled = _count(int(result.success.sum()), len(result))
        lines.append(("Fooled", f"{fooled}, {unchanged:,} of them with no change"))
        changes = result.distance[result.success & (result.distance > 0)]
        if len(changes):
            lines.append(("Change", f"mean {changes.mean():.4g}, largest {changes.max():.4g}"))
    if isinstance(result, Distances):
        lines += [("Median change", f"{result.median:.4g}"), ("Accuracy", _curve(result))]
    if isinstance(result, Risk):
        lines += risk_lines(result)
    cost = result.cost
    passes = f"{cost.passes:,} model passes ({cost.passes / len(result):,.0f} a row)"
    lines.append(("Cost", f"{cost.seconds:.1f} s, {passes}"))
    lines += [("Warning" if f.casts_doubt else "Note", f.message) for f in result.findings]
    if not result.trustworthy:
        lines.append(("Verdict", "This figure cannot be trusted: see the warnings."))
    return "\n".join(f"{name:<16}{text}" for name, text in lines)


def _count(part: float, whole: int) -> str:
    return f"{part / whole:.2%} ({part:,.0f} of {whole:,})"


def _curve(result: Distances) -> str:
    radii, accuracies = result.curve
    places = sorted({quarter * (len(radii) - 1) // 4 for quarter in range(5)})
    return ", ".join(f"{accuracies[place]:.1%} at {radii[place]:.3g}" for place in places)


def threat_in_words(result: Stored) -> str:
    threat = result.details["threat"]
    text, eps = _NORM_NAMES.get(threat["norm"], threat["norm"]), threat["eps"]
    if isinstance(eps, list):
        text += ", radius per feature"
    elif eps is not None:
        levels = eps * 255
        in_levels = 0 < levels <= 32 and abs(levels - round(levels)) < 1e-6
        text += f", radius {levels:.0f}/255" if in_levels else f", radius {eps:g}"
    return f"{text}, {'targeted' if threat['targeted'] else 'untargeted'}"
