"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

_LINES = 10  # for each stage of training, where there is no terminal


def _bar() -> Progress:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal or os.environ.get("RANK", "0") != "0",
    )


@contextmanager
def showing_rows() -> Iterator[Callable[[int, int], None]]:
    with _bar() as bar:
        task = bar.add_task("Working", total=None)

        def progress(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if 0 < done < total and bar.disable:
                bar.console.print(f"Rows done: {done:,} of {total:,}")

        yield progress


@contextmanager
def showing_training(warning: type[Warning]) -> Iterator[Callable[[str, int, int, float], None]]:
    """Shows the loss and never an accuracy, which could be mistaken for robustness."""
    with _bar() as bar, warnings.catch_warnings(action="always", category=warning):
        warnings.showwarning = lambda message, *_, **__: bar.console.print(f"Warning: {message}")
        task, latest = bar.add_task("Training", total=None), ""

        def progress(stage: str, done: int, total: int, loss: float) -> None:
            nonlocal latest
            if stage != latest and done > 1:
                bar.console.print(f"{stage}: resumed after step {done - 1:,}")
            if stage != latest:
                bar.reset(task)
            latest = stage
            bar.update(task, description=f"{stage}, loss {loss:.3f}", completed=done, total=total)
            if bar.disable and (total - done) % -(-total // _LINES) == 0:
                bar.console.print(f"{stage}: step {done:,} of {total:,}, loss {loss:.3f}")

        yield progress
