"""brinkline risk"""

from typing import Annotated

import typer

import brinkline.evaluation.risk as library
from brinkline.cli import options as shared
from brinkline.cli.running import run_and_report

_THRESHOLD_HELP = "Reject below this top probability, 0.5 if not given. Not with a reject output."
_SOURCE_HELP = "The model that the examples are made on, or a stored result that holds them."


def risk(
    context: typer.Context,
    model: shared.ModelArgument,
    data: shared.DataArgument,
    eps: Annotated[str | None, typer.Option(help=shared.EPS_HELP)] = None,
    norm: Annotated[str | None, typer.Option(help="linf, or the method's, if not given.")] = None,
    threshold: Annotated[float | None, typer.Option(help=_THRESHOLD_HELP)] = None,
    source: Annotated[str | None, typer.Option(help=_SOURCE_HELP)] = None,
    protocol: Annotated[
        str | None, typer.Option(help="white; with a source, gray or black.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="One attack in place of the strongest.")
    ] = None,
    effort: Annotated[str, typer.Option(help="quick, standard or thorough.")] = "standard",
    out: shared.Out = None,
    target: shared.Target = None,
    reject: shared.Reject = None,
    surrogate: shared.Surrogate = None,
    bounds: shared.Bounds = "0,1",
    mean: shared.Mean = None,
    std: shared.Std = None,
    limit: shared.Limit = None,
    seed: shared.Seed = 0,
    batch_size: shared.BatchSize = None,
    device: shared.Device = None,
) -> None:
    """Measure what rejecting costs and what it lets through. A method's own options come last."""
    names = ("eps", "norm", "threshold", "source", "protocol", "method", "effort")
    keywords = shared.common_keywords(context.params) | shared.method_keywords(context.args)
    run_and_report(
        library.risk, out, model, data, **keywords | {n: context.params[n] for n in names}
    )
