"""A comparison as a table."""

from dataclasses import asdict
from typing import Any

from brinkline.evaluation.compare import Comparison
from brinkline.evaluation.paired import Difference
from brinkline.report.table import table
from brinkline.report.words import percent, threat_in_words


def comparison_summary(comparison: Comparison) -> str:
    results, baseline = comparison.results, comparison.baseline
    lines = [["", "Clean", "Difference", "Under attack", "Difference", "Rows better/worse"]]
    for name, result in results.items():
        clean, robust = (comparison.difference(name, of=of) for of in ("clean", "robust"))
        doubt = "" if result.trustworthy else "?"
        either = "" if result.trustworthy and results[baseline].trustworthy else "?"
        shown = [_points(clean), _points(robust) + either, f"{robust.gained:,}/{robust.lost:,}"]
        clean_change, *changes = ["", "", ""] if name == baseline else shown
        accuracies = percent(result.clean_accuracy, 2), percent(result.robust_accuracy, 2) + doubt
        lines.append([name, accuracies[0], clean_change, accuracies[1], *changes])
    notes = [f"Differences are points beside {baseline}, with paired 95% intervals; * excludes 0."]
    efforts = {name: result.details["settings"].get("effort") for name, result in results.items()}
    if len(set(efforts.values())) > 1:
        listed = ", ".join(f"{name} {effort}" for name, effort in efforts.items())
        notes.append(f"The efforts differ, and less effort flatters a model: {listed}.")
    notes += [
        f"? {name} cannot be trusted. {finding.message}"
        for name, result in results.items()
        for finding in result.findings
        if finding.casts_doubt
    ]
    title = f"{threat_in_words(results[baseline])}, {len(results[baseline]):,} rows"
    return "\n".join([title, table(lines), *notes])


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    others = [name for name in comparison.results if name != comparison.baseline]
    return {
        "baseline": comparison.baseline,
        "results": {name: result.as_json() for name, result in comparison.results.items()},
        "differences": {
            name: {
                "clean": asdict(comparison.difference(name, of="clean")),
                "robust": asdict(comparison.difference(name, of="robust")),
            }
            for name in others
        },
    }


def _points(difference: Difference) -> str:
    value, low, high = (100 * v for v in (difference.value, difference.low, difference.high))
    return f"{value:+.2f} ({low:+.2f} to {high:+.2f}){'*' if difference.is_clear else ''}"
