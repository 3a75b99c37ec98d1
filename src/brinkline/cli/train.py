"""brinkline train"""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli.options import DATA, EPS_HELP, RUN, DataArgument, takes
from brinkline.cli.reading import best_device, method_keywords
from brinkline.cli.running import run_and_report
from brinkline.core.errors import InputError

_RECIPE_HELP = "standard, adversarial, distillation, specialists ... An unknown name lists all."
_ARCHITECTURE_HELP = "small, medium, large, mlp, file.py:factory or a model folder."
_BESIDE_DATA = ("labels", "label", "resize", "crop", "frozen", "integer", "seed", "device")
_OF_THE_ROWS = {"bounds", "label", "frozen", "integer"}


@takes(DATA | {name: RUN[name] for name in _BESIDE_DATA})
def train(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=_RECIPE_HELP)],
    data: DataArgument,
    out: Annotated[Path, typer.Option(help="The folder for the model. A killed run resumes.")],
    architecture: Annotated[str | None, typer.Option(help=_ARCHITECTURE_HELP)] = None,
    eps: Annotated[str | None, typer.Option(help=EPS_HELP)] = None,
    norm: Annotated[str, typer.Option(help="linf or l2.")] = "linf",
    test: Annotated[str | None, typer.Option(help="Other rows, to evaluate at --eps.")] = None,
    test_limit: Annotated[int, typer.Option(help="Evaluate only the first rows.")] = 1000,
    epochs: Annotated[int | None, typer.Option(help="Chosen from the data if not given.")] = None,
    rate: Annotated[float | None, typer.Option(help="Adam's highest learning rate.")] = None,
    batch_size: Annotated[int, typer.Option(help="Rows in each step.")] = 128,
    **shared: Any,
) -> None:
    """Train a model by a recipe.

    Its own options come last, such as --method trades.
    """
    from brinkline.cli.progress import showing_training
    from brinkline.training.folder import read_record
    from brinkline.training.job import TrainingWarning

    threat = {key: shared.pop(key) for key in shared.keys() & {*_OF_THE_ROWS, "seed", "device"}}
    threat = best_device(threat) | {"eps": eps, "norm": norm}
    keywords: dict[str, Any] = {"architecture": architecture, "out": out, **shared}
    keywords |= {"batch_size": batch_size, "epochs": epochs, "rate": rate}
    own = method_keywords(context.args)
    if test is not None:
        _check_test(test, test_limit, data, threat | shared)
    with showing_training(TrainingWarning) as progress:
        bl.train(recipe, data, progress=progress, **threat, **keywords, **own)
    print(f"{'Model':<16}{out}")
    record = read_record(out.expanduser())
    model = f"{architecture}@{out}" if record["needs_factory"] else str(out)
    if test is not None:
        run: dict[str, Any] = {"limit": test_limit, "out": out / "evaluation", "overwrite": True}
        run_and_report(bl.evaluate, model, test, **run, **threat)
        return
    rows = "TEST.npz" if data.lower().endswith(".npz") else "TEST"
    if recipe.lower() == "noise":
        command = ["smooth", model, rows, "--sigma", str(record["settings"]["sigma"])]
        passed_on = {"bounds", "label"}
    else:
        command = ["evaluate", model, rows, "--norm", norm, "--eps", eps or "EPS"]
        passed_on = _OF_THE_ROWS
    command += [f"--{key}={threat[key]}" for key in sorted(threat.keys() & passed_on)]
    print(f"{'Robustness':<16}Not measured. On rows that were not trained on, run:")
    print(f"{'':<16}brinkline {shlex.join(command)}")


def _check_test(test: str, limit: int, data: str, options: dict[str, Any]) -> None:
    """Before the training, so that a slip costs no time."""
    import torch

    from brinkline.inputs.arguments import read_count
    from brinkline.inputs.data import read_data

    if options["eps"] is None:
        raise InputError("--test needs a radius to evaluate at: give --eps")
    reading = {key: options.get(key) for key in ("label", "resize", "crop")}
    x, _ = read_data(test, read_count(limit, "--test-limit"), torch.float32, [], **reading)
    reading |= {"labels": options.get("labels"), "split": "train"}
    trained_on, _ = read_data(data, len(x), torch.float32, [], **reading)
    if x.shape[1:] != trained_on.shape[1:]:
        shapes = tuple(x.shape[1:]), tuple(trained_on.shape[1:])
        raise InputError("the test rows have shape {}, and the training rows {}".format(*shapes))
    if torch.equal(x, trained_on):
        raise InputError("--test holds the training rows, which would overstate robustness")
