"""What every command does around its call: progress, the summary, saving and the gate."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from brinkline.cli import gate
from brinkline.cli.reading import best_device

if TYPE_CHECKING:
    from brinkline.evaluation.results import Stored

R = TypeVar("R", bound="Stored")


def run_and_report(
    call: Callable[..., R],
    *arguments: Any,
    out: Path | None = None,
    fail_under: float | None = None,
    **keywords: Any,
) -> R:
    from brinkline.cli.progress import showing_rows
    from brinkline.evaluation import storage
    from brinkline.report.summary import summary

    gate.check_gate(fail_under)
    if out is not None:
        storage.prepare(out)  # before the work, so that none is lost to a bad folder
    with showing_rows() as progress:
        result = call(*arguments, progress=progress, **best_device(keywords))
    print(summary(result))
    if out is not None:
        result.save(out)
        print(f"{'Saved in':<16}{out}")
    if fail_under is not None:
        status, message = gate.decide(result, fail_under)
        print(message, file=sys.stderr)
        raise typer.Exit(status)
    return result
