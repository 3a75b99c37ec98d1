"""The command's entry point."""

import sys
from typing import Annotated

import typer

import brinkline as bl
from brinkline.cli.attack import attack
from brinkline.cli.compare import compare
from brinkline.cli.demo import demo
from brinkline.cli.distance import distance
from brinkline.cli.evaluate import evaluate
from brinkline.cli.gate import Status
from brinkline.cli.risk import risk
from brinkline.cli.train import train
from brinkline.core.errors import InputError

# Rich would double the time that help takes.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
_WITH_OWN_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command()(demo)
app.command()(evaluate)
app.command()(distance)
app.command(context_settings=_WITH_OWN_OPTIONS)(attack)
app.command(context_settings=_WITH_OWN_OPTIONS)(train)
app.command(context_settings=_WITH_OWN_OPTIONS)(risk)
app.command()(compare)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"brinkline {bl.__version__}")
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
        sys.exit(Status.BAD_INPUT)
