"""brinkline attack"""

from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli.options import EPS_HELP, RUN, DataArgument, ModelArgument, takes
from brinkline.cli.reading import method_keywords
from brinkline.cli.running import run_and_report

_METHOD_HELP = "pgd, cw-l2, deepfool, square, hopskipjump ... A wrong name lists them all."


@takes(RUN)
def attack(
    context: typer.Context,
    model: ModelArgument,
    data: DataArgument,
    method: Annotated[str | None, typer.Option(help=_METHOD_HELP)] = None,
    eps: Annotated[str | None, typer.Option(help=EPS_HELP)] = None,
    norm: Annotated[str | None, typer.Option(help="The method's usual norm if not given.")] = None,
    **shared: Any,
) -> None:
    """Run one named attack.

    Its own options come last, such as --steps 40 --step-size 0.01.
    """
    keywords = shared | method_keywords(context.args)
    run_and_report(bl.attack, model, data, method, norm=norm, eps=eps, **keywords)
