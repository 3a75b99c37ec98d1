"""brinkline train"""

import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

import brinkline.training.train as library
from brinkline.cli import options as shared
from brinkline.cli.running import run_and_report
from brinkline.core.errors import InputError
from brinkline.evaluation.evaluate import evaluate
from brinkline.inputs.arguments import read_count
from brinkline.inputs.data import read_data
from brinkline.training import job
from brinkline.training.architectures import ARCHITECTURES
from brinkline.training.folder import read_record
from brinkline.training.recipes import RECIPES

_ARCHITECTURE_HELP = f"{', '.join(ARCHITECTURES)}, file.py:factory or a model folder."
_LINES = 10  # of progress for each stage, where there is no terminal


def train(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=f"{', '.join(RECIPES)}.")],
    data: shared.DataArgument,
    out: Annotated[Path, typer.Option(help="The folder for the model. A killed run resumes.")],
    architecture: Annotated[str | None, typer.Option(help=_ARCHITECTURE_HELP)] = None,
    eps: Annotated[str | None, typer.Option(help=shared.EPS_HELP)] = None,
    norm: Annotated[str, typer.Option(help="linf or l2.")] = "linf",
    test: Annotated[Path | None, typer.Option(help="Other rows, to evaluate at --eps.")] = None,
    test_limit: Annotated[int, typer.Option(help="Evaluate only the first rows.")] = 1000,
    epochs: Annotated[int | None, typer.Option(help="Chosen from the data if not given.")] = None,
    rate: Annotated[float | None, typer.Option(help="Adam's highest learning rate.")] = None,
    batch_size: Annotated[int, typer.Option(help="Rows in each step.")] = 128,
    bounds: shared.Bounds = "0,1",
    mean: shared.Mean = None,
    std: shared.Std = None,
    limit: shared.Limit = None,
    seed: shared.Seed = 0,
    device: shared.Device = None,
) -> None:
    """Train a model by a recipe. Its own options come last, such as --method trades."""
    common = shared.common_keywords(_NOT_FOR_TRAINING | context.params)
    threat = {key: common[key] for key in ("bounds", "seed", "device")}
    threat |= {"eps": eps, "norm": norm}
    keywords = {key: common[key] for key in ("mean", "std", "limit", "batch_size")}
    keywords |= {"architecture": architecture, "out": out, "epochs": epochs, "rate": rate}
    own = shared.method_keywords(context.args)
    if reserved := own.keys() & {"recipe", "data", "progress", "batch_size"}:
        raise InputError(f"there is no option --{min(reserved)}")
    held_out = None if test is None else _read_test(test, test_limit, data, eps)
    with _reporting() as progress:
        library.train(recipe, data, progress=progress, **threat, **keywords, **own)
    print(f"{'Model':<16}{out}")
    model = f"{architecture}@{out}" if read_record(out.expanduser())["needs_factory"] else str(out)
    if held_out is not None:
        run_and_report(evaluate, out / "evaluation", model, held_out, **threat)
        return
    command = ["brinkline", "evaluate", model, "TEST.npz", "--norm", norm, "--eps", eps or "EPS"]
    command += [] if bounds == "0,1" else [f"--bounds={bounds}"]
    print(f"{'Robustness':<16}Not measured. On rows that were not trained on, run:")
    print(f"{'':<16}{shlex.join(command)}")


_NOT_FOR_TRAINING = dict.fromkeys(("reject", "target", "surrogate"))


def _read_test(test: Path, limit: int, data: Path, eps: str | None) -> tuple[Any, Any]:
    """Before the training, so that a slip costs no time."""
    if eps is None:
        raise InputError("--test needs a radius to evaluate at: give --eps")
    x, y = read_data(test, read_count(limit, "--test-limit"), torch.float32, [])
    trained_on, _ = read_data(data, len(x), torch.float32, [])
    if x.shape[1:] != trained_on.shape[1:]:
        shapes = tuple(x.shape[1:]), tuple(trained_on.shape[1:])
        raise InputError("the test rows have shape {}, and the training rows {}".format(*shapes))
    if torch.equal(x, trained_on):
        raise InputError("--test holds the training rows, which would overstate robustness")
    return x, y


@contextmanager
def _reporting() -> Iterator[job.Progress]:
    """Shows the loss and never an accuracy, which could be mistaken for robustness."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar, warnings.catch_warnings(action="always", category=library.TrainingWarning):
        warnings.showwarning = lambda message, *_, **__: console.print(f"Warning: {message}")
        task, latest = bar.add_task("Training", total=None), ""

        def progress(stage: str, done: int, total: int, loss: float) -> None:
            nonlocal latest
            if stage != latest and done > 1:
                console.print(f"{stage}: resumed after step {done - 1:,}")
            if stage != latest:
                bar.reset(task)
            latest = stage
            bar.update(task, description=f"{stage}, loss {loss:.3f}", completed=done, total=total)
            if not console.is_terminal and (total - done) % -(-total // _LINES) == 0:
                console.print(f"{stage}: step {done:,} of {total:,}, loss {loss:.3f}")

        yield progress
