"""A run's parts, gathered into the fields of a result."""

import operator
import time
from typing import Any

import torch
from torch import Tensor

from brinkline.core.findings import Finding
from brinkline.core.judge import NO_ANSWER
from brinkline.core.rows import indices, spread
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.running.examples import Examples
from brinkline.evaluation.running.journal import Journal
from brinkline.evaluation.running.parts import Part
from brinkline.evaluation.storing.record import Cost, nan_findings, spent_on
from brinkline.inputs import mislabelling

_SHOWN_ROWS, _SHOWN_VALUES = 24, 1 << 22


class Solved:
    def __init__(
        self, setting: Setting, details: dict[str, Any], count: int, journal: Journal | None
    ) -> None:
        self.setting, self.details, self.count, self.journal = setting, details, count, journal
        self._set_up = spent_on(setting.whole.model.meter)
        self.examples = Examples(setting, journal)
        self.parts = {
            index: part
            for index, part in (journal.finished_parts() if journal else {}).items()
            # A copy of the folder may have been cut short.
            if self._rows(index)[-1] < self.examples.rows_reached
        }
        self._resumed = list(self.parts.values())
        self._report()

    def open_parts(self) -> list[int]:
        return [i for i in range(self.count) if i not in self.parts or not self.parts[i].finished]

    def unclassified_parts(self) -> list[int]:
        held = self.parts
        return [i for i in self.open_parts() if i not in held or not held[i].classified]

    def add(self, index: int, part: Part) -> None:
        if (held := self.parts.get(index)) is not None:
            if held.finished or _reach(part) < _reach(held):
                return
            forward, backward, nans = map(operator.add, held.spent, part.spent)
            part.spent = forward, backward, nans
        assert part.examples is not None
        self.examples.add(int(self._rows(index)[0]), part.examples, part.images)
        part.examples, part.images = None, {}
        if self.journal is not None and part.finished:
            self.journal.add(index, part)
        self.parts[index] = part
        self._report()

    def column(self, name: str, default: Tensor) -> Tensor:
        """What the work returned under `name`, for all rows; `default` where it did not finish."""
        whole = default.clone()
        for index, part in self.parts.items():
            if name in part.columns:
                whole[self._rows(index)] = part.columns[name].to(whole)
        return whole

    def presumed_right(self) -> Tensor:
        """Per row, when clean. Where the time ran out, a row stands until it is seen to fall."""
        label = self.setting.whole.goal.label
        return (self._answers("clean_answer") == label) | self._unseen()

    def _answers(self, name: str) -> Tensor:
        return self.column(name, torch.full_like(self.setting.whole.goal.label, NO_ANSWER))

    def _attacked(self) -> Tensor:
        return self.column("attacked", torch.zeros(len(self.setting.whole), dtype=torch.bool))

    def _unseen(self) -> Tensor:
        return (self._answers("clean_answer") == NO_ANSWER) & ~self._attacked()

    def findings(self) -> list[Finding]:
        """Each part tells the same story in its own figures, and the first to tell it is heard."""
        merged: list[Finding] = []
        for _, part in sorted(self.parts.items()):
            told = {(found.kind, found.casts_doubt) for found in merged}
            merged += [new for new in part.findings if (new.kind, new.casts_doubt) not in told]
        return merged

    def fields(self) -> dict[str, Any]:
        """The fields that every kind of result has."""
        setting, label = self.setting, self.setting.whole.goal.label
        parts = [self.parts[index] for index in sorted(self.parts)]
        distance = self.column("distance", self.examples.row.new_full(label.shape, torch.inf))
        attacked = self._attacked()
        forward, backward, nans = map(
            sum, zip(self._set_up, *(p.spent for p in parts), strict=True)
        )
        seconds = time.perf_counter() - setting.started + sum(p.seconds for p in self._resumed)
        findings = [*setting.findings, *self.findings()]
        unreached = set(range(self.count)) - self.parts.keys()
        shown = self._rows_to_show(distance)
        clean_answer = self._answers("clean_answer")
        if not any(finding.kind == mislabelling.KIND for finding in findings):
            classes, reject = setting.logits.reader.classes, setting.options.get("reject")
            findings += mislabelling.near_chance(clean_answer, label, classes, reject)
        return {
            "adversarial": self.examples.whole(map(self._rows, unreached)),
            "distance": distance,
            "labels": label.clone(),
            "findings": [*findings, *nan_findings(nans), *self._progress(attacked)],
            "cost": Cost(forward, backward, seconds),
            "details": self.details | {"stages": _merged_stages(parts)},
            "attacked": attacked,
            "clean_answer": clean_answer,
            "answer": self._answers("answer"),
            "shown_rows": shown,
            "shown_clean": self.examples.clean(shown),
        }

    def _rows(self, index: int) -> Tensor:
        return self.setting.rows_of(index, self.count)

    def _rows_to_show(self, distance: Tensor) -> Tensor:
        """Rows with an example, from all over the data; failing those, any. A table keeps all."""
        rows = indices((distance > 0) & distance.isfinite())
        rows = rows if len(rows) else torch.arange(len(distance))
        row = self.examples.row
        most = min(len(rows) if row.ndim == 1 else _SHOWN_ROWS, _SHOWN_VALUES // row.numel() or 1)
        return spread(rows, most)

    def _progress(self, attacked: Tensor) -> list[Finding]:
        findings = []
        if self._resumed:
            rows = sum(len(part.columns["attacked"]) for part in self._resumed)
            findings.append(Finding("resumed", f"{rows:,} rows were kept from an earlier start."))
        if not attacked.all():
            unseen = int(self._unseen().sum())
            message = (
                f"The run is unfinished: the time limit ended it with {int((~attacked).sum()):,} "
                f"of {len(attacked):,} rows not fully attacked, which count as standing. "
                + f"{unseen:,} were not even classified, and count as right. " * bool(unseen)
                + self._how_to_go_on() * (self.journal is not None)
            )
            findings.append(Finding("unfinished", message.strip(), casts_doubt=True))
        return findings

    def _how_to_go_on(self) -> str:
        if sum(part.finished for part in self.parts.values()) > len(self._resumed):
            return "The same call goes on from here."
        return "No part of the rows was finished in that time, so going on takes a longer limit."

    def _report(self) -> None:
        if report := self.setting.options.get("progress"):
            done = sum(int(part.columns["attacked"].sum()) for part in self.parts.values())
            report(done, len(self.setting.whole))


def _reach(part: Part) -> tuple[bool, int, bool]:
    """Of two attempts at one part, the one that got further is kept."""
    return part.finished, part.breaks, part.classified


def _merged_stages(parts: list[Part]) -> list[dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for name, *amounts in (stage for part in parts for stage in part.stages):
        total = merged.setdefault(name, {"name": name, "broken": 0, "passes": 0, "seconds": 0.0})
        for key, amount in zip(("broken", "passes", "seconds"), amounts, strict=True):
            total[key] += amount
    return list(merged.values())
