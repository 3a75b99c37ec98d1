"""What every command does around its call: progress, the summary, JSON and the gate."""

import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from brinkline.cli import gate
from brinkline.cli.progress import showing_rows
from brinkline.cli.reading import best_device, in_team
from brinkline.cli.streams import output_on_stderr, print_json

if TYPE_CHECKING:
    from brinkline.evaluation.results import Stored

R = TypeVar("R", bound="Stored")

typed_command: ContextVar[str] = ContextVar("typed_command")


def run_and_report(call: Callable[..., R], /, *arguments: Any, **keywords: Any) -> R:
    """`keywords` go to `call`, but for the command line's own `json` and `fail_under`."""
    json, fail_under = keywords.pop("json", False), keywords.pop("fail_under", None)
    with output_on_stderr() if json else nullcontext():
        with showing_rows() as progress:
            keywords = in_team(best_device(keywords)) | {"command": typed_command.get(None)}
            result = call(*arguments, progress=progress, **keywords)
        print_summary(result, keywords.get("out"))
    conclude(result, json, fail_under)
    return result


def print_summary(result: "Stored", folder: Path | None) -> None:
    from brinkline.report.summary import summary, summary_line

    print(summary(result, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))
    if folder is not None:
        print(summary_line("Saved in", folder))
        print(summary_line("Report", folder / "report.html"))


def conclude(result: "Stored", json: bool, fail_under: float | None) -> None:
    decision = None if fail_under is None else gate.decide(result, fail_under)
    if json:
        print_json(result.as_json() | ({"gate": asdict(decision)} if decision else {}))
    if decision is not None:
        sys.stdout.flush()  # so that in a log the decision comes last
        print(decision.message, file=sys.stderr)
        raise typer.Exit(decision.status)
