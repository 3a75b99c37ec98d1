"""A run's parts, gathered into the fields of a result."""

import operator
import time
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from brinkline.core.findings import Finding
from brinkline.core.judge import NO_ANSWER
from brinkline.core.rows import indices, spread
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.running.journal import Journal
from brinkline.evaluation.running.parts import Part
from brinkline.evaluation.storing import image_files
from brinkline.evaluation.storing.record import Cost, nan_findings, spent_on
from brinkline.evaluation.storing.row_file import RowFile
from brinkline.evaluation.storing.writing import writing_to
from brinkline.inputs import mislabelling

_SHOWN_ROWS, _SHOWN_VALUES = 24, 1 << 22


class Solved:
    def __init__(
        self, setting: Setting, details: dict[str, Any], count: int, journal: Journal | None
    ) -> None:
        self.setting, self.details, self.count, self.journal = setting, details, count, journal
        self._set_up = spent_on(setting.whole.model.meter)
        self._row = setting.layout.restore(torch.empty_like(setting.whole.x[:1]))[0]
        rows, self.parts = len(setting.whole), dict[int, Part]()
        self._file = RowFile(None, self._row, rows) if setting.is_streamed and not journal else None
        if journal is not None:
            self._file = RowFile(journal.examples, self._row, rows)
            reached = self._file.rows_reached()  # a copy of the folder may have been cut short
            kept = journal.finished_parts().items()
            self.parts = {i: part for i, part in kept if setting.rows_of(i, count)[-1] < reached}
        self._resumed = list(self.parts.values())
        self._held = None if setting.is_streamed else self._row.new_empty(rows, *self._row.shape)
        if self._held is not None and self._file is not None and self._resumed:
            self._held.copy_(self._file.mapped())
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
        self._write(index, part.examples)
        self._keep_images(part.images)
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
                whole[self.setting.rows_of(index, self.count)] = part.columns[name].to(whole)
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
        distance = self.column("distance", self._row.new_full(label.shape, torch.inf))
        attacked = self._attacked()
        forward, backward, nans = map(
            sum, zip(self._set_up, *(p.spent for p in parts), strict=True)
        )
        seconds = time.perf_counter() - setting.started + sum(p.seconds for p in self._resumed)
        findings = [*setting.findings, *self.findings()]
        shown = self._rows_to_show(distance)
        clean_answer = self._answers("clean_answer")
        if not any(finding.kind == mislabelling.KIND for finding in findings):
            classes, reject = setting.logits.reader.classes, setting.options.get("reject")
            findings += mislabelling.near_chance(clean_answer, label, classes, reject)
        return {
            "adversarial": self.examples(),
            "distance": distance,
            "labels": label.clone(),
            "findings": [*findings, *nan_findings(nans), *self._progress(attacked)],
            "cost": Cost(forward, backward, seconds),
            "details": self.details | {"stages": _merged_stages(parts)},
            "attacked": attacked,
            "clean_answer": clean_answer,
            "answer": self._answers("answer"),
            "shown_rows": shown,
            "shown_clean": setting.layout.restore(setting.part(shown).x.cpu()),
        }

    def _write(self, index: int, examples: Tensor) -> None:
        first = int(self.setting.rows_of(index, self.count)[0])
        if self._held is not None:
            self._held[first : first + len(examples)] = examples
        if self._file is not None:
            self._file.write(first, examples)

    def examples(self) -> Tensor:
        setting = self.setting
        if self._held is None:
            assert self._file is not None
            return self._file.mapped()
        for index in set(range(self.count)) - self.parts.keys():
            rows = setting.rows_of(index, self.count)
            self._held[rows] = setting.layout.restore(setting.part(rows).x.cpu())
        return self._held

    def images(self, names: Collection[str]) -> Mapping[str, bytes]:
        """Those of the files that the work returned."""
        if self.journal is None:
            return self._spool.images(names)
        return image_files.saved_images(self.journal.folder, names)

    def _keep_images(self, images: Mapping[str, bytes]) -> None:
        if self.journal is not None:
            with writing_to(self.journal.folder):
                image_files.stage(self.journal.folder, images)
        elif images:
            self._spool.add(images)

    @cached_property
    def _spool(self) -> image_files.Spool:
        return image_files.Spool()

    def _rows_to_show(self, distance: Tensor) -> Tensor:
        """Rows with an example, from all over the data; failing those, any. A table keeps all."""
        rows = indices((distance > 0) & distance.isfinite())
        rows = rows if len(rows) else torch.arange(len(distance))
        most = min(
            len(rows) if self._row.ndim == 1 else _SHOWN_ROWS,
            max(1, _SHOWN_VALUES // self._row.numel()),
        )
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
