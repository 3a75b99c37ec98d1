"""brinkline compare"""

from pathlib import Path
from typing import Annotated

import typer

import brinkline.evaluation.compare as library
from brinkline.cli import options as shared
from brinkline.cli.running import showing_progress
from brinkline.core.errors import InputError
from brinkline.evaluation import storage
from brinkline.report.comparison import comparison_summary

_ENTRIES_HELP = "Models, or folders with result.json. The first is the baseline."


def compare(
    context: typer.Context,
    entries: Annotated[list[str], typer.Argument(metavar="MODEL|RESULT...", help=_ENTRIES_HELP)],
    data: Annotated[Path | None, typer.Option(help="The rows to evaluate models on.")] = None,
    eps: Annotated[str | None, typer.Option(help=shared.EPS_HELP)] = None,
    norm: Annotated[str | None, typer.Option(help=f"{shared.NORM_HELP} linf if not given.")] = None,
    effort: Annotated[str | None, typer.Option(help="quick, standard or thorough.")] = None,
    out: Annotated[Path | None, typer.Option(help="Saves the results in OUT/1, OUT/2 ...")] = None,
    target: shared.Target = None,
    reject: shared.Reject = None,
    bounds: shared.Bounds = "0,1",
    mean: shared.Mean = None,
    std: shared.Std = None,
    limit: shared.Limit = None,
    seed: shared.Seed = 0,
    batch_size: shared.BatchSize = None,
    device: shared.Device = None,
) -> None:
    """Set models or stored evaluations side by side, with paired differences and intervals."""
    if data is None and entries[-1].lower().endswith(".npz"):
        *entries, last = entries  # as in every other command
        data = Path(last)
    keywords = shared.common_keywords(context.params) | {"eps": eps, "norm": norm, "effort": effort}
    if data is None:
        # Only what the user chose can be at odds with stored results.
        usual = {"bounds": [0, 1], "seed": 0, "device": keywords["device"]}
        keywords = {key: value for key, value in keywords.items() if value != usual.get(key)}
    places = [] if out is None else [out / str(n) for n in range(1, len(entries) + 1)]
    for place in places:
        if any(place.expanduser().resolve() == Path(e).expanduser().resolve() for e in entries):
            raise InputError(f"{place} is being compared and would be overwritten; change --out")
        storage.prepare(place)
    with showing_progress() as progress:
        comparison = library.compare(entries, data, progress=progress, **keywords)
    print(comparison_summary(comparison))
    for place, (name, result) in zip(places, comparison.results.items(), strict=False):
        result.save(place)
        print(f"Saved {name} in {place}")
