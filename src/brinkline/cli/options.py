"""The options that commands share, each declared once.

So that help is quick, no module of this package imports torch until a command runs.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from brinkline.cli.gate import read_gate
from brinkline.cli.reading import literal, numbers
from brinkline.core.importing import collector_paused

_MODEL_HELP = (
    "net.onnx, net.pt2, a TorchScript or scikit-learn file, file.py:factory, timm:NAME, hf:NAME, "
    "an http(s) address, or a folder from train."
)
_DATA_HELP = (
    "An .npz with x and y, an .npy, a folder of images, one image, a CSV table, mnist or cifar10."
)
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
DataArgument = Annotated[str, typer.Argument(metavar="DATA", help=_DATA_HELP)]
NORM_HELP = "linf, l2, l1, l0 or l0-pixels."
EPS_HELP = "The radius in the data's units, such as 0.3, 8/255, 5% or age=2,income=500."
EFFORT_HELP = "quick, standard or thorough."


@dataclass(frozen=True)
class Option:
    """`--some-name` becomes the library's `some_name=`, and is left out if it is not given."""

    kind: Any  # bool makes a switch
    help: str
    metavar: str | None = None
    read: Callable[[Any, str], Any] | None = None  # takes the value and the flag
    keyword: str | None = None  # where the library's name is another


Options = dict[str, Option]

DATA: Options = {
    "bounds": Option(
        str,
        "The data's lowest and highest value; 0,1 if not given. For a table also data, none, or "
        "age=18:90,income=0:inf.",
        "A,B",
    ),
    "mean": Option(str, "Subtracted before the model, per channel.", "A,B,C", numbers),
    "std": Option(str, "Divided by before the model, per channel.", "A,B,C", numbers),
    "limit": Option(int, "Use only the first rows.", "ROWS"),
}
LOADING: Options = {
    "weights": Option(str, "Weights for file.py:factory: safetensors, or a state dict.", "FILE"),
    "trust_code": Option(bool, "Let a pickled model file run its code."),
    "labels": Option(str, "An .npy or CSV of labels, for data that holds none.", "FILE"),
    "label": Option(str, "The column of a table that holds the labels.", "COLUMN"),
    "resize": Option(int, "For photos: the shorter side, if the model declares none.", "PIXELS"),
    "crop": Option(int, "For photos: the side of the central crop after that.", "PIXELS"),
}
GOAL: Options = {
    "target": Option(
        str, "Only this class, by name or number, counts.", "CLASS", literal, "targets"
    ),
    "pixels": Option(str, "continuous, or 8bit for real 8-bit images only.", "KIND"),
    "frozen": Option(str, "Columns that no attack may change.", "A,B"),
    "integer": Option(str, "Columns that hold whole numbers.", "A,B"),
    "reject": Option(int, "The model's class for 'no answer'.", "CLASS"),
}
MACHINE: Options = {
    "seed": Option(int, "Runs with one seed give one result. 0 if not given."),
    "batch_size": Option(int, "Chosen from the model's size if not given.", "ROWS"),
    "device": Option(str, "cpu, cuda, cuda:1 ... A GPU if there is one.", "DEVICE"),
}
SEARCH: Options = {
    "surrogate": Option(str, "A model for the searches to run on. MODEL stays the judge.", "MODEL"),
    "queries": Option(int, "Only ask MODEL, and at most this often for each row.", "COUNT"),
}
OUTPUT: Options = {
    "out": Option(
        Path, "The folder for result.json, the examples and report.html. Resumes.", "DIR"
    ),
    "overwrite": Option(bool, "Replace the result of a different run in that folder."),
    "json": Option(bool, "Print result.json, and nothing else, on standard output."),
}
GATE: Options = {
    "fail_under": Option(
        str, "Exit with 1 below this accuracy, and 3 if it cannot be trusted.", "SHARE", read_gate
    ),
}
SCALE: Options = {
    "time_limit": Option(float, "Stop then, with the bound reached so far.", "SECONDS"),
    "devices": Option(str, "A worker on each, such as 0,1 or cpu,cpu.", "LIST"),
}
RUN = OUTPUT | GOAL | DATA | LOADING | SEARCH | MACHINE | SCALE


def takes(options: Options) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds `options` to a command, whose `**shared` then holds those that were given."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = own + [_parameter(name, option) for name, option in options.items()]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            with collector_paused():
                import_module("brinkline.api")
            for name, option in options.items():
                value = given.pop(name)
                if value is not None and value is not False:
                    read = option.read(value, _flag(name)) if option.read else value
                    given[option.keyword or name] = read
            command(**given)

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parameter(name: str, option: Option) -> inspect.Parameter:
    kind, default = (bool, False) if option.kind is bool else (option.kind | None, None)
    declared = typer.Option(_flag(name), help=option.help, metavar=option.metavar)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declared]
    )
