"""A result as one offline page, and as a notebook's output."""

import functools
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from brinkline.evaluation.results import Stored
from brinkline.report import provenance, verdict, words
from brinkline.report.chart import chart
from brinkline.report.columns import changed_columns
from brinkline.report.examples import examples
from brinkline.report.outcomes import outcomes, tallies, weakest_first

_PAGE_EXAMPLES, _NOTEBOOK_EXAMPLES = 12, 4
_TITLES = {
    "evaluation": "Robustness evaluation",
    "certify": "Robustness proofs",
    "smoothing": "Randomized smoothing",
    "attack": "Attack",
    "distance": "Smallest changes",
    "risk": "Rejection risk",
}


def page(result: Stored) -> str:
    shared = _overview(result, _PAGE_EXAMPLES)
    template = _templates().get_template("page.html")
    return template.render(
        shared,
        classes=weakest_first(tallies(result, shared["outcomes"]), shared["outcomes"]),
        columns=changed_columns(result),
        stages=result.details.get("stages") or [],
        threat=provenance.threat_facts(result),
        limits=provenance.column_limits(result),
        run=provenance.run_facts(result),
        fingerprints=provenance.fingerprints(result),
        model=result.details.get("model_name"),
        data=result.details.get("data_name"),
        command=result.details.get("command"),
    )


def notebook_view(result: Stored) -> str:
    """A fragment, whose styles reach nothing outside it."""
    return _templates().get_template("notebook.html").render(_overview(result, _NOTEBOOK_EXAMPLES))


def _overview(result: Stored, most_examples: int) -> dict[str, Any]:
    return {
        "title": _TITLES.get(result.kind, result.kind.capitalize()),
        "subtitle": words.threat_in_words(result),
        "rows": len(result),
        "verdict": verdict.verdict(result),
        "scope": verdict.scope(result),
        "in_doubt": not (result.trustworthy and result.finished),
        "figures": verdict.figures(result),
        "outcomes": outcomes(result),
        "chart": chart(result),
        "findings": result.findings,
        "examples": examples(result, most_examples),
    }


@functools.cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"percent": words.percent, "thousands": "{:,}".format}
    return templates
