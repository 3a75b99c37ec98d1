"""brinkline distance"""

from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli.options import EFFORT_HELP, NORM_HELP, RUN, DataArgument, ModelArgument, takes
from brinkline.cli.running import run_and_report


@takes(RUN)
def distance(
    model: ModelArgument,
    data: DataArgument,
    norm: Annotated[str, typer.Option(help=NORM_HELP)] = "l2",
    effort: Annotated[str, typer.Option(help=EFFORT_HELP)] = "standard",
    **shared: Any,
) -> None:
    """Find the smallest change that fools the model.

    That gives its accuracy at every radius.
    """
    run_and_report(bl.distance, model, data, norm=norm, effort=effort, **shared)
