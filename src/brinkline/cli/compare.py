"""brinkline compare"""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli.options import (
    DATA,
    EFFORT_HELP,
    EPS_HELP,
    GOAL,
    LOADING,
    MACHINE,
    NORM_HELP,
    OUTPUT,
    takes,
)
from brinkline.cli.progress import showing_rows
from brinkline.cli.reading import best_device
from brinkline.cli.running import typed_command
from brinkline.cli.streams import output_on_stderr, print_json

_ENTRIES_HELP = "Models, or folders with result.json. The first is the baseline."


@takes({name: OUTPUT[name] for name in ("overwrite", "json")} | GOAL | DATA | LOADING | MACHINE)
def compare(
    entries: Annotated[list[str], typer.Argument(metavar="MODEL|RESULT...", help=_ENTRIES_HELP)],
    data: Annotated[str | None, typer.Option(help="The rows to evaluate models on.")] = None,
    eps: Annotated[str | None, typer.Option(help=EPS_HELP)] = None,
    norm: Annotated[str | None, typer.Option(help=f"{NORM_HELP} linf if not given.")] = None,
    effort: Annotated[str | None, typer.Option(help=EFFORT_HELP)] = None,
    prove: Annotated[bool | None, typer.Option(help="--no-prove only attacks.")] = None,
    out: Annotated[Path | None, typer.Option(help="Saves the results in OUT/1, OUT/2 ...")] = None,
    **shared: Any,
) -> None:
    """Set models or stored evaluations side by side.

    The differences are paired, and have intervals.
    """
    from brinkline.report.comparison import comparison_json, comparison_summary

    if data is None and _is_data(entries[-1]):
        *entries, data = entries  # as in every other command
    json = shared.pop("json", False)
    keywords: dict[str, Any] = {
        "eps": eps,
        "norm": norm,
        "effort": effort,
        "prove": prove,
        **shared,
    }
    if data is not None:
        keywords = best_device(keywords)
    keywords |= {"out": out, "command": typed_command.get(None)}
    with output_on_stderr() if json else nullcontext():
        with showing_rows() as progress:
            comparison = bl.compare(entries, data, progress=progress, **keywords)
        print(comparison_summary(comparison))
        for number, name in enumerate(comparison.results, 1):
            if out is not None:
                print(f"Saved {name} in {out / str(number)}")
    if json:
        print_json(comparison_json(comparison))


def _is_data(entry: str) -> bool:
    """A folder could be a model, a result or images, so images need --data."""
    is_named = entry in ("mnist", "cifar10") and not Path(entry).exists()
    return is_named or entry.lower().endswith((".npz", ".npy", ".csv"))
