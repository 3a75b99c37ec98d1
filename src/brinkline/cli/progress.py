"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_LINES = 10  # for each stage of training, where there is no terminal


@contextmanager
def _bar(title: str) -> Iterator["tuple[Progress, TaskID] | None"]:
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        yield None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        yield bar, bar.add_task(title, total=None)


def _say(line: str) -> None:
    """While a bar is shown, `sys.stderr` writes above it."""
    print(line, file=sys.stderr, flush=True)


@contextmanager
def showing_rows() -> Iterator[Callable[[int, int], None]]:
    with _bar("Working") as shown:

        def progress(done: int, total: int) -> None:
            if shown is not None:
                bar, task = shown
                bar.update(task, completed=done, total=total)
            elif 0 < done < total:
                _say(f"Rows done: {done:,} of {total:,}")

        yield progress


@contextmanager
def showing_training(warning: type[Warning]) -> Iterator[Callable[[str, int, int, float], None]]:
    """Shows the loss and never an accuracy, which could be mistaken for robustness."""
    with _bar("Training") as shown, warnings.catch_warnings(action="always", category=warning):
        warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
        latest = ""

        def progress(stage: str, done: int, total: int, loss: float) -> None:
            nonlocal latest
            is_new, latest = stage != latest, stage
            if is_new and done > 1:
                _say(f"{stage}: resumed after step {done - 1:,}")
            if shown is not None:
                bar, task = shown
                if is_new:
                    bar.reset(task)
                title = f"{stage}, loss {loss:.3f}"
                bar.update(task, description=title, completed=done, total=total)
            elif (total - done) % -(-total // _LINES) == 0:
                _say(f"{stage}: step {done:,} of {total:,}, loss {loss:.3f}")

        yield progress
