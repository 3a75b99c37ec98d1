"""What a reviewer needs to tell what was run, and to run it again."""

from typing import Any

import numpy as np

from brinkline.evaluation.results import Stored
from brinkline.report import words
from brinkline.report.columns import column_name

_LISTED = 6  # values of a list, before it is given as a range
_FINGERPRINTS = {"model": "Model weights", "structure": "Model layers", "outputs": "Model outputs"}

Facts = list[tuple[str, str]]


def threat_facts(result: Stored) -> Facts:
    threat, details = result.details["threat"], result.details
    eps = threat["eps"]
    facts = {
        "Norm": words.norm_name(result),
        "Radius": words.size_in_words(eps) if isinstance(eps, float) else _value(eps) or "no limit",
        "Lowest value": _value(threat["bounds"][0]),
        "Highest value": _value(threat["bounds"][1]),
        "Goal": "a chosen class" if threat["targeted"] else "any wrong class",
        "Reject class": _value(threat.get("reject")),
        "Access": words.access_in_words(result),
        "Mean subtracted": _value(details.get("mean")),
        "Divided by": _value(details.get("std")),
    }
    return [(name, text) for name, text in facts.items() if text]


def column_limits(result: Stored) -> list[list[str]]:
    """For a table, each column's name, radius, lowest and highest value, and kind."""
    threat, count = result.details["threat"], len(result.details.get("feature_names") or ())
    limits = [
        one if isinstance(one, list) else [one] * count
        for one in (threat["eps"], *threat["bounds"])
    ]
    kinds = {index: kind for kind in ("integer", "frozen") for index in threat.get(kind) or ()}
    return [
        [column_name(result, i), *(_value(limit[i]) for limit in limits), kinds.get(i, "")]
        for i in range(count)
    ]


def run_facts(result: Stored) -> Facts:
    details = result.details
    settings = {**details["settings"], "seed": details["seed"], "device": details["device"]}
    facts = {"Rows": f"{len(result):,}", "Cost": words.cost_in_words(result)}
    facts |= {name.replace("_", " ").capitalize(): _value(one) for name, one in settings.items()}
    facts["Versions"] = ", ".join(f"{name} {one}" for name, one in details["versions"].items())
    return [(name, text) for name, text in facts.items() if text]


def fingerprints(result: Stored) -> Facts:
    return [
        (_FINGERPRINTS.get(name, name.capitalize()), digest)
        for name, digest in result.details["fingerprints"].items()
        if isinstance(digest, str)
    ]


def _value(value: Any) -> str:
    if isinstance(value, list):
        flat = np.asarray(value, dtype=object).ravel().tolist()
        if len(flat) <= _LISTED:
            return ", ".join(map(_value, flat))
        try:
            least, most = (words.amount(pick(map(float, flat))) for pick in (min, max))
        except (TypeError, ValueError):
            return words.counted(len(flat), "value")
        return least if least == most else f"{least} to {most}, by feature"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else words.amount(value) if isinstance(value, float) else str(value)
