"""brinkline risk"""

from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli.options import (
    EFFORT_HELP,
    EPS_HELP,
    RUN,
    DataArgument,
    ModelArgument,
    takes,
)
from brinkline.cli.reading import method_keywords
from brinkline.cli.running import run_and_report

_THRESHOLD_HELP = "Reject below this top probability, 0.5 if not given. Not with a reject output."
_SOURCE_HELP = "The model that the examples are made on, or a stored result that holds them."
_PROTOCOL_HELP = "white; with a source, gray or black."
_METHOD_HELP = "One attack in place of the strongest."


@takes(RUN)
def risk(
    context: typer.Context,
    model: ModelArgument,
    data: DataArgument,
    eps: Annotated[str | None, typer.Option(help=EPS_HELP)] = None,
    norm: Annotated[str | None, typer.Option(help="linf, or the method's, if not given.")] = None,
    threshold: Annotated[float | None, typer.Option(help=_THRESHOLD_HELP)] = None,
    source: Annotated[str | None, typer.Option(help=_SOURCE_HELP)] = None,
    protocol: Annotated[str | None, typer.Option(help=_PROTOCOL_HELP)] = None,
    method: Annotated[str | None, typer.Option(help=_METHOD_HELP)] = None,
    effort: Annotated[str, typer.Option(help=EFFORT_HELP)] = "standard",
    **shared: Any,
) -> None:
    """Measure what rejecting costs and what it lets through.

    A method's own options come last.
    """
    names = ("eps", "norm", "threshold", "source", "protocol", "method", "effort")
    own = {name: context.params[name] for name in names}
    run_and_report(bl.risk, model, data, **shared | method_keywords(context.args) | own)
