"""The command's entry point."""

import atexit
import gc
import shlex
import sys
import traceback
from collections.abc import Callable
from typing import Annotated

import typer

from brinkline.cli.attack import attack
from brinkline.cli.certify import certify
from brinkline.cli.compare import compare
from brinkline.cli.demo import demo
from brinkline.cli.distance import distance
from brinkline.cli.evaluate import evaluate
from brinkline.cli.gate import Status
from brinkline.cli.report import report
from brinkline.cli.risk import risk
from brinkline.cli.running import typed_command
from brinkline.cli.smooth import smooth
from brinkline.cli.streams import escape_unprintable
from brinkline.cli.train import train
from brinkline.core.errors import InputError

_COMMANDS: list[Callable[..., None]] = [
    *(demo, evaluate, certify, smooth, distance, attack),
    *(train, risk, compare, report),
]
_WITH_OWN_OPTIONS = (attack, train, risk)


def _app(commands: list[Callable[..., None]]) -> typer.Typer:
    settings = {"help_option_names": ["--help", "-h"], "max_content_width": 100}
    # Rich would double the time that help takes.
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings=settings,
    )
    for command in commands:
        own = command in _WITH_OWN_OPTIONS
        extras = {"allow_extra_args": own, "ignore_unknown_options": own}
        app.command(context_settings=settings | extras)(command)
    return app


def _dispatch(arguments: list[str]) -> None:
    """A named command runs alone, since parsing the root's options takes as long as all else."""
    for command in _COMMANDS:
        if arguments[:1] == [command.__name__]:
            _app([command])(arguments[1:], prog_name=f"brinkline {command.__name__}")
            return
    app = _app(_COMMANDS)
    app.callback()(_root)
    app(arguments, prog_name="brinkline")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"brinkline {version('brinkline')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Find out how robust a classifier really is."""


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    escape_unprintable()
    atexit.register(gc.freeze)  # or Python would walk all of torch's objects on its way out
    # Someone who repeats the run must not replace a result unasked.
    typed_command.set(shlex.join(["brinkline", *(a for a in arguments if a != "--overwrite")]))
    try:
        _dispatch(arguments)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(Status.BAD_INPUT)
    except SystemExit as exit_:
        if exit_.code == Status.INTERRUPTED:
            print(_after_interrupt(arguments), file=sys.stderr)
        raise
    except Exception:
        traceback.print_exc()
        sys.exit(Status.FAULT)


def _after_interrupt(arguments: list[str]) -> str:
    if any(word.partition("=")[0] == "--out" for word in arguments):
        return "Interrupted. Finished work is kept, and the same command goes on from there."
    return "Interrupted. With --out DIR, a run keeps its finished work and can resume."
