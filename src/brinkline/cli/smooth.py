"""brinkline smooth"""

from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli import options
from brinkline.cli.reading import number
from brinkline.cli.running import run_and_report

_OF_ANY_RUN = options.OUTPUT | options.DATA | options.LOADING | options.MACHINE | options.SCALE


@options.takes(_OF_ANY_RUN | {"reject": options.GOAL["reject"]})
def smooth(
    model: options.ModelArgument,
    data: options.DataArgument,
    sigma: Annotated[str, typer.Option(help="The size of the noise, in the data's units.")],
    draws: Annotated[int, typer.Option(help="For each row. More give larger radii.")] = 10_000,
    alpha: Annotated[float, typer.Option(help="Each radius's chance of being wrong.")] = 0.001,
    **shared: Any,
) -> None:
    """Certify L2 radii of a smoothed version of the model."""
    own: dict[str, Any] = {"sigma": number(sigma, "--sigma"), "draws": draws, "alpha": alpha}
    run_and_report(bl.certify_smoothed, model, data, **own, **shared)
