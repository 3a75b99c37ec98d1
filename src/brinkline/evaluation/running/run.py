"""What every entry point does around its work: the folder, the clock and the other processes."""

import functools
import math
import os
import time
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation.preparing.keywords import Run
from brinkline.evaluation.results import Stored, load
from brinkline.evaluation.running.journal import claimed_folder, discard_journal
from brinkline.evaluation.running.launching import launched_team
from brinkline.evaluation.storing import storage

P = ParamSpec("P")
R = TypeVar("R", bound=Stored)


def entry_point(call: Callable[P, R]) -> Callable[P, R]:
    """Gives `call` the keywords out, overwrite, time_limit, devices and command."""

    @functools.wraps(call)
    def running(*arguments: Any, **options: Any) -> R:
        out, devices = options.pop("out", None), options.pop("devices", None)
        run = options["run"] = Run(
            overwrite=bool(options.pop("overwrite", False)),
            deadline=time.monotonic() + _read_seconds(options.pop("time_limit", None)),
            command=options.pop("command", None),
        )
        with launched_team(running, arguments, options, devices) as run.team:
            if not run.team.leads:
                return call(*arguments, **options)
            with claimed_folder(out) as run.folder:
                result = call(*arguments, **options)
                for key, given in zip(("model_name", "data_name"), arguments, strict=False):
                    if isinstance(given, str | os.PathLike):
                        result.details[key] = os.fspath(given)
                return _kept(result, run)

    return running


def _kept(result: R, run: Run) -> R:
    if run.command is not None:
        result.details["command"] = run.command
    if run.folder is None:
        return result
    if not (result.finished or run.overwrite) and _holds_finished_result(run.folder):
        message = f"This figure was not saved: {run.folder} keeps this run's finished result."
        result.findings.append(Finding("unfinished", message))
        return result
    result.save(run.folder, overwrite=run.overwrite)
    if storage.backing_file(result.adversarial) is not None or result.images:
        result = cast(R, load(run.folder))  # its examples must outlive the journal
    if result.finished:
        discard_journal(run.folder)
    return result


def _holds_finished_result(folder: Path) -> bool:
    try:
        return load(folder).finished
    except InputError:
        return False


def _read_seconds(limit: Any) -> float:
    if limit is None:
        return math.inf
    if not isinstance(limit, Real) or not float(limit) > 0:
        raise InputError(f"time_limit is a number of seconds above zero, not {limit!r}")
    return float(limit)
