"""What every command does around its call: progress, the summary and saving."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from brinkline.evaluation import storage
from brinkline.evaluation.results import Stored
from brinkline.report.summary import summary

R = TypeVar("R", bound=Stored)


def run_and_report(call: Callable[..., R], out: Path | None, *arguments: Any, **options: Any) -> R:
    if out is not None:
        storage.prepare(out)  # before the work, so that none is lost to a bad folder
    with showing_progress() as progress:
        result = call(*arguments, progress=progress, **options)
    print(summary(result))
    if out is not None:
        result.save(out)
        print(f"{'Saved in':<16}{out}")
    return result


@contextmanager
def showing_progress() -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Attacking", total=None)

        def progress(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if done and not console.is_terminal:
                console.print(f"{done:,} of {total:,} rows", highlight=False)

        yield progress
