"""brinkline distance"""

from typing import Annotated

import typer

import brinkline.evaluation.distance as library
from brinkline.cli import options as shared
from brinkline.cli.running import run_and_report


def distance(
    context: typer.Context,
    model: shared.ModelArgument,
    data: shared.DataArgument,
    norm: Annotated[str, typer.Option(help=shared.NORM_HELP)] = "l2",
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
    """Find the smallest change that fools the model, and its accuracy at every radius."""
    keywords = shared.common_keywords(context.params)
    run_and_report(library.distance, out, model, data, norm=norm, effort=effort, **keywords)
