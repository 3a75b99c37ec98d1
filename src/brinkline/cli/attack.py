"""brinkline attack"""

from typing import Annotated

import typer

from brinkline.attacks.table import METHODS
from brinkline.cli import options as shared
from brinkline.cli.running import run_and_report
from brinkline.evaluation import named


def attack(
    context: typer.Context,
    model: shared.ModelArgument,
    data: shared.DataArgument,
    method: Annotated[str, typer.Option(help=f"{', '.join(METHODS)}.")],
    eps: Annotated[str | None, typer.Option(help=shared.EPS_HELP)] = None,
    norm: Annotated[str | None, typer.Option(help="The method's usual norm if not given.")] = None,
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
    """Run one named attack. Its own options come last, such as --steps 40 --step-size 0.01."""
    keywords = shared.common_keywords(context.params) | shared.method_keywords(context.args)
    run_and_report(named.attack, out, model, data, method, norm=norm, eps=eps, **keywords)
