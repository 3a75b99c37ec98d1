"""brinkline evaluate"""

from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli import options
from brinkline.cli.running import run_and_report


@options.takes(options.GATE | options.RUN)
def evaluate(
    model: options.ModelArgument,
    data: options.DataArgument,
    eps: Annotated[str, typer.Option(help=options.EPS_HELP)],
    norm: Annotated[str, typer.Option(help=options.NORM_HELP)] = "linf",
    effort: Annotated[str, typer.Option(help=options.EFFORT_HELP)] = "standard",
    prove: Annotated[bool, typer.Option(help="Also try to prove the rows left standing.")] = True,
    **shared: Any,
) -> None:
    """Measure accuracy under the strongest attack."""
    own: dict[str, Any] = {"norm": norm, "eps": eps, "effort": effort, "prove": prove}
    run_and_report(bl.evaluate, model, data, **own, **shared)
