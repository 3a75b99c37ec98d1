"""The arguments that commands share."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from brinkline.core.errors import InputError
from brinkline.inputs.threat import read_number

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="file.py:factory, a function that returns the model, or a folder from train.",
    ),
]
DataArgument = Annotated[Path, typer.Argument(metavar="DATA", help="An .npz file with x and y.")]
NORM_HELP = "linf, l2, l1 or l0."
EPS_HELP = "The radius in the data's units, such as 0.3 or 8/255."
Target = Annotated[str | None, typer.Option(help="Only reaching this class counts as a break.")]
Reject = Annotated[int | None, typer.Option(help="The model's class for 'no answer'.")]
Surrogate = Annotated[
    str | None, typer.Option(help="A model for the searches to run on. MODEL stays the judge.")
]
Bounds = Annotated[str, typer.Option(help="The lowest and highest value of the data.")]
Mean = Annotated[str | None, typer.Option(help="Subtracted before the model, per channel: a,b,c.")]
Std = Annotated[str | None, typer.Option(help="Divided by before the model, per channel: a,b,c.")]
Limit = Annotated[int | None, typer.Option(help="Use only the first rows.")]
Seed = Annotated[int, typer.Option(help="Runs with one seed give one result.")]
BatchSize = Annotated[int | None, typer.Option(help="Chosen from the model's size if not given.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 ... A GPU if there is one.")]
Out = Annotated[Path | None, typer.Option(help="The folder for result.json and the examples.")]


def common_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """A command's shared arguments, from its context, as keywords of the library."""
    keywords = {name: given[name] for name in ("reject", "limit", "seed", "batch_size")}
    keywords |= {name: _numbers(given[name], f"--{name}") for name in ("bounds", "mean", "std")}
    keywords["surrogate"] = given.get("surrogate")
    keywords["device"] = given["device"] or ("cuda" if torch.cuda.is_available() else None)
    keywords["targets"] = None if given["target"] is None else literal(given["target"])
    return keywords


def method_keywords(arguments: list[str]) -> dict[str, Any]:
    """`--step-size 1/255 --steps=5` to the method's own keywords."""
    words = [part for word in arguments for part in word.split("=", 1)]
    names, values = words[::2], words[1::2]
    if len(names) != len(values) or not all(name.startswith("--") for name in names):
        raise InputError(f"write the method's options as --name value, not {' '.join(arguments)!r}")
    return {n[2:].replace("-", "_"): literal(v) for n, v in zip(names, values, strict=True)}


def literal(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = read_number(text, "")
    except InputError:
        return text
    return int(number) if number.is_integer() else number


def _numbers(text: str | None, name: str) -> list[float] | None:
    if text is None:
        return None
    return [read_number(part, name) for part in text.strip("()[]").replace(",", " ").split()]
