"""Risk rates in words, and their curves as a table."""

from brinkline.evaluation.results import Risk
from brinkline.report.table import table
from brinkline.report.words import percent


def risk_lines(result: Risk) -> list[tuple[str, str]]:
    settings, tried = result.details["settings"], int(result.tried.sum())
    rule = "by the model's own rule"
    if settings["threshold"] is not None:
        rule = f"below a top probability of {settings['threshold']:g}"
    method = settings.get("method")
    rejected = 1 - float(result.clean_accepted.double().mean())
    clean, attacked = percent(result.clean_risk, 2), percent(result.adversarial_risk, 2)
    refused = f"; {percent(result.rejection_rate, 2)} rejected" * (settings["protocol"] != "white")
    protocol = f"{settings['protocol']} box{f', {method}' if method else ''}"
    lines = [
        ("Protocol", f"{protocol}; rejects {rule}"),
        ("E_D", f"{clean} of {len(result):,} clean rows; {percent(rejected, 2)} rejected"),
        ("E_A", f"{attacked} of {tried:,} examples{refused}"),
    ]
    thresholds, *rates = result.curve()
    rows = [[f"{t:g}" for t in thresholds], *(list(map(percent, rate)) for rate in rates)]
    return [*lines, *zip(("Threshold", "  E_D", "  E_A"), table(rows).split("\n"), strict=True)]
