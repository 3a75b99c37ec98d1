"""What every entry point does around its work: the folder, the clock and the other processes."""

import functools
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any, ParamSpec, TypeVar, cast

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation.preparing.keywords import Run
from brinkline.evaluation.results import Stored, load, rebuilt
from brinkline.evaluation.running.journal import claimed_folder, discard_journal
from brinkline.evaluation.running.launching import launched_team
from brinkline.evaluation.running.messages import pack, unpack
from brinkline.evaluation.running.team import Dismissed
from brinkline.evaluation.storing import storage
from brinkline.evaluation.storing.row_file import file_behind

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
        with launched_team(running, arguments, options, devices) as team, team.taking_part():
            run.team = team
            if not team.leads:
                with suppress(Dismissed):
                    call(*arguments, **options)
                return cast(R, rebuilt(*unpack(team.await_result())))
            with claimed_folder(out) as run.folder:
                result = _kept(_named(call(*arguments, **options), arguments), run)
            if team.readers:
                team.share(pack(result.as_json(), result.arrays(), result.images))
            return result

    return running


def _named(result: R, arguments: tuple[Any, ...]) -> R:
    for key, given in zip(("model_name", "data_name"), arguments, strict=False):
        if isinstance(given, str | os.PathLike):
            result.details[key] = os.fspath(given)
    return result


def _kept(result: R, run: Run) -> R:
    if run.command is not None:
        result.details["command"] = run.command
    if run.folder is None:
        return result
    if not (result.finished or run.overwrite) and storage.holds_finished_result(run.folder):
        message = f"This figure was not saved: {run.folder} keeps this run's finished result."
        result.findings.append(Finding("unfinished", message))
        return result
    result.save(run.folder, overwrite=run.overwrite)
    if file_behind(result.adversarial) is not None or result.images:
        result = cast(R, load(run.folder))  # its examples must outlive the journal
    if result.finished:
        discard_journal(run.folder)
    return result


def _read_seconds(limit: Any) -> float:
    if limit is None:
        return math.inf
    if not isinstance(limit, Real) or not float(limit) > 0:
        raise InputError(f"time_limit is a number of seconds above zero, not {limit!r}")
    return float(limit)
