"""Where a run's examples are kept: in memory unless they are streamed, and in its journal."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.running.journal import Journal
from brinkline.evaluation.storing import image_files
from brinkline.evaluation.storing.row_file import RowFile
from brinkline.evaluation.storing.writing import writing_to


class Examples:
    def __init__(self, setting: Setting, journal: Journal | None) -> None:
        self._setting, self._journal, count = setting, journal, len(setting.whole)
        self.row = setting.layout.restore(torch.empty_like(setting.whole.x[:1]))[0]
        self._held = None if setting.is_streamed else self.row.new_empty(count, *self.row.shape)
        self._file, self.rows_reached = None, 0  # by an earlier start
        if journal is not None or setting.is_streamed:
            self._file = RowFile(journal.examples if journal else None, self.row, count)
            self.rows_reached = self._file.rows_reached()
            if self._held is not None and self.rows_reached:
                self._file.read_into(self._held)

    def add(self, first: int, rows: Tensor, images: Mapping[str, bytes]) -> None:
        if self._held is not None:
            self._held[first : first + len(rows)] = rows
        if self._file is not None:
            self._file.write(first, rows)
        if self._journal is not None:
            with writing_to(self._journal.folder):
                image_files.stage(self._journal.folder, images)
        elif images:
            self._spool.add(images)

    def whole(self, unreached: Iterable[Tensor]) -> Tensor:
        """The rows of `unreached` stay clean; streamed ones are not read just for that."""
        if self._held is None:
            assert self._file is not None
            return self._file.mapped()
        for rows in unreached:
            self._held[rows] = self.clean(rows)
        return self._held

    def clean(self, rows: Tensor) -> Tensor:
        return self._setting.layout.restore(self._setting.part(rows).x.cpu())

    def images(self, names: Collection[str]) -> Mapping[str, bytes]:
        """Of the files that the work returned."""
        if self._journal is None:
            return self._spool.images(names)
        return image_files.saved_images(self._journal.folder, names)

    @cached_property
    def _spool(self) -> image_files.Spool:
        return image_files.Spool()
