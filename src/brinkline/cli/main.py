"""The command's entry point."""

import sys
from typing import Annotated

import typer

from brinkline.cli.attack import attack
from brinkline.cli.compare import compare
from brinkline.cli.demo import demo
from brinkline.cli.distance import distance
from brinkline.cli.evaluate import evaluate
from brinkline.cli.risk import risk
from brinkline.cli.train import train
from brinkline.core.errors import InputError
from brinkline.evaluation.record import VERSION

BAD_INPUT = 2

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(evaluate)
app.command()(distance)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(attack)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(train)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(risk)
app.command()(compare)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"brinkline {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Find out how robust a classifier really is."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="brinkline")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
