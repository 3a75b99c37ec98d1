"""brinkline evaluate"""

import sys
from typing import Annotated

import typer

import brinkline.evaluation.evaluate as library
from brinkline.cli import options as shared
from brinkline.cli.running import run_and_report
from brinkline.core.errors import InputError

BELOW_GATE, UNTRUSTED = 1, 3


def evaluate(
    context: typer.Context,
    model: shared.ModelArgument,
    data: shared.DataArgument,
    eps: Annotated[str, typer.Option(help=shared.EPS_HELP)],
    norm: Annotated[str, typer.Option(help=shared.NORM_HELP)] = "linf",
    effort: Annotated[str, typer.Option(help="quick, standard or thorough.")] = "standard",
    fail_under: Annotated[
        float | None, typer.Option(help="Exit with 1 if accuracy under attack is below this share.")
    ] = None,
    prove: Annotated[bool, typer.Option(hidden=True)] = True,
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
    """Measure accuracy under the strongest attack that the effort buys."""
    if fail_under is not None and not 0 <= fail_under <= 1:
        raise InputError(f"--fail-under is a share from 0 to 1, such as 0.45, not {fail_under:g}")
    keywords = shared.common_keywords(context.params)
    keywords |= {"norm": norm, "eps": eps, "effort": effort, "prove": prove}
    result = run_and_report(library.evaluate, out, model, data, **keywords)
    if fail_under is None:
        return
    # Doubt means that the truth may be lower still, so it cannot rescue a failed gate.
    if result.robust_accuracy < fail_under:
        print(f"Gate failed: accuracy under attack is below {fail_under:.2%}.", file=sys.stderr)
        raise typer.Exit(BELOW_GATE)
    if not result.trustworthy:
        print("Gate undecided: the figure cannot be trusted.", file=sys.stderr)
        raise typer.Exit(UNTRUSTED)
