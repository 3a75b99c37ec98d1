"""Risk rates in words, and their curves as a table."""

from brinkline.evaluation.results import Risk
from brinkline.report.table import table


def risk_lines(result: Risk) -> list[tuple[str, str]]:
    settings, tried = result.details["settings"], int(result.tried.sum())
    rule = "by the model's own rule"
    if settings["threshold"] is not None:
        rule = f"below a top probability of {settings['threshold']:g}"
    method = settings.get("method")
    rejected = 1 - float(result.clean_accepted.double().mean())
    lines = [
        (
            "Protocol",
            f"{settings['protocol']} box{f', {method}' if method else ''}; rejects {rule}",
        ),
        ("E_D", f"{result.clean_risk:.2%} of {len(result):,} clean rows; {rejected:.2%} rejected"),
        ("E_A", f"{result.adversarial_risk:.2%} of {tried:,} examples"),
    ]
    if settings["protocol"] != "white":
        lines[-1] = ("E_A", f"{lines[-1][1]}; {result.rejection_rate:.2%} rejected")
    thresholds, *rates = result.curve()
    rows = [[f"{t:g}" for t in thresholds], *([f"{v:.1%}" for v in rate] for rate in rates)]
    return [*lines, *zip(("Threshold", "  E_D", "  E_A"), table(rows).split("\n"), strict=True)]
