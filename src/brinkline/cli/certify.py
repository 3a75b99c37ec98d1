"""brinkline certify"""

from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli import options
from brinkline.cli.running import run_and_report

_METHOD_HELP = "The strongest to try: intervals, crown, slopes, cuts or branching."


@options.takes(options.GATE | options.RUN)
def certify(
    model: options.ModelArgument,
    data: options.DataArgument,
    eps: Annotated[str, typer.Option(help=options.EPS_HELP)],
    norm: Annotated[
        str, typer.Option(help="linf or l2; any for linear models and trees.")
    ] = "linf",
    seconds: Annotated[float, typer.Option(help="The most that one row's proof may take.")] = 10,
    method: Annotated[str, typer.Option(help=_METHOD_HELP)] = "branching",
    **shared: Any,
) -> None:
    """Prove that no attack exists."""
    own: dict[str, Any] = {"norm": norm, "eps": eps, "seconds": seconds, "method": method}
    result = run_and_report(bl.certify, model, data, **own, **shared)
    for found in result.findings:
        if found.kind == "no-proof":
            raise bl.InputError(
                f"{found.message} Randomized smoothing certifies a noisy version of any model"
            )
