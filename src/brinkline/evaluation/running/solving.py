"""Work through the rows a part at a time: alone or in a team, afresh or from a journal."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.adapt.wary import WaryJudge
from brinkline.core.errors import InputError
from brinkline.core.judge import Judge
from brinkline.core.model import OutOfTime
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.running.journal import Journal
from brinkline.evaluation.running.parts import Part
from brinkline.evaluation.running.solved import Solved
from brinkline.evaluation.running.team import Dismissed, Plan
from brinkline.evaluation.storing import storage
from brinkline.evaluation.storing.record import run_details, spent_on
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.probes import is_remote

# Handles one part, and keeps no state for the next. It may add to the setting's findings, and
# return columns, with an entry per row, and image files, as bytes under their names.
Work = Callable[[Judge], Mapping[str, Tensor | bytes] | None]

_GRACE = 3.0  # seconds past a time limit, for classifying the rows that were not reached


def solve(setting: Setting, work: Work, **choices: Any) -> Solved:
    """`choices` are the call's own settings, which tell this run from others."""
    run, details = setting.run, run_details(setting, choices)
    if run.team.store is not None:
        _check_shareable(setting)
    if not run.team.leads:
        _follow(setting, work, details)
        raise Dismissed
    parts, journal = setting.parts, None
    if run.folder is not None:
        storage.check_same_run(run.folder, details, run.overwrite)
        journal = Journal(run.folder, details, parts, run.overwrite)
        parts = journal.parts
    solved = Solved(setting, details, parts, journal)
    _Leader(setting, work, solved).lead(Plan(details, parts, solved.open_parts()))
    return solved


def _check_shareable(setting: Setting) -> None:
    """Each process makes its own probes, and a part may be worked twice."""
    network = setting.network
    if is_remote(network):
        raise InputError("a remote model's rate limit cannot be shared among processes")
    is_local = isinstance(network, nn.Module) or hasattr(network, "fingerprint")
    if setting.run.team.has_budget and not is_local:
        raise InputError(
            "a function may pay for its queries, and several processes could exceed their "
            "budget; use one device"
        )


def _follow(setting: Setting, work: Work, details: dict[str, Any]) -> None:
    def solve_part(index: int, parts: int) -> Part:
        return _solve_part(setting, work, setting.rows_of(index, parts))

    def cut_short() -> None:
        setting.whole.model.meter.deadline = -math.inf

    setting.run.team.work(details, solve_part, cut_short)


class _Leader:
    def __init__(self, setting: Setting, work: Work, solved: Solved) -> None:
        self.setting, self.work, self.solved = setting, work, solved
        self.meter = setting.whole.model.meter
        self.current: int | None = None
        self.lock = threading.Lock()

    def lead(self, plan: Plan) -> None:
        team, deadline = self.setting.run.team, self.setting.run.deadline
        try:
            with team.receiving(plan, self._take):
                for index in team.claims(plan):
                    self._attempt(index, deadline)
                # The oldest claim is the likeliest to have been lost.
                for index in self.solved.open_parts():
                    self._attempt(index, deadline)
            self.meter.deadline = time.monotonic() + _GRACE
            for index in self.solved.unclassified_parts():
                if time.monotonic() < self.meter.deadline:
                    self._take(index, self._solve(index, _classify))
        finally:
            self.meter.deadline = math.inf

    def _attempt(self, index: int, deadline: float) -> None:
        with self.lock:
            if index in self.solved.parts or time.monotonic() > deadline:
                return
            self.current, self.meter.deadline = index, deadline
        self._take(index, self._solve(index, self.work))

    def _solve(self, index: int, work: Work) -> Part:
        return _solve_part(self.setting, work, self.setting.rows_of(index, self.solved.count))

    def _take(self, index: int, part: Part) -> None:
        with self.lock:
            self.solved.add(index, part)
            if index == self.current and part.finished:
                self.current, self.meter.deadline = None, -math.inf  # ends a race for this part


def _classify(judge: Judge) -> None:
    model = judge.problem.model
    if model.meter.cap is None or model.draws == 1:  # a vote may cost more than a row's budget
        judge.submit_clean()
    raise OutOfTime


def _solve_part(setting: Setting, work: Work, rows: Tensor) -> Part:
    started, problem, known = time.perf_counter(), setting.part(rows), len(setting.findings)
    judge = WaryJudge(problem, setting.single_draw) if setting.is_random else Judge(problem)
    before, made = spent_on(problem.model.meter), None
    # A random model's draws must not depend on which parts this process had before.
    with own_process_state(setting.options.get("seed", 0) + int(rows[0])), suppress(OutOfTime):
        made = work(judge) or {}
    columns = {
        "distance": judge.distance,
        "clean_answer": judge.clean_answer,
        "answer": judge.answer,
        "attacked": torch.full_like(judge.success, made is not None),
        **{name: one for name, one in (made or {}).items() if isinstance(one, Tensor)},
    }
    findings = setting.findings[known:]
    del setting.findings[known:]
    forward, backward, nans = (
        b - a for a, b in zip(before, spent_on(problem.model.meter), strict=True)
    )
    return Part(
        setting.layout.restore(judge.adversarial.cpu()),
        {name: column.cpu() for name, column in columns.items()},
        findings,
        judge.stages,
        (forward, backward, nans),
        time.perf_counter() - started,
        {name: one for name, one in (made or {}).items() if isinstance(one, bytes)},
    )
