"""A raw file of rows, for examples that must outlive a kill or are too many for memory."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from brinkline.evaluation.storing.writing import nameless_file, writing_to

_MAPPED: weakref.WeakKeyDictionary[torch.UntypedStorage, "RowFile"] = weakref.WeakKeyDictionary()


class RowFile:
    def __init__(self, path: Path | None, row: Tensor, count: int) -> None:
        """For `count` rows like `row`. With no `path`, it is a temporary file."""
        self.path, self._row, self._count = path, row, count
        self._nameless = nameless_file(self) if path is None else None

    def write(self, first: int, rows: Tensor) -> None:
        with self._opened() as file:
            file.seek(first * self._row.nbytes)
            file.write(rows.contiguous().numpy().data)
            file.flush()
            if self.path is not None:
                os.fsync(file.fileno())

    def rows_reached(self) -> int:
        with self._opened() as file:
            return file.seek(0, os.SEEK_END) // self._row.nbytes

    def read_into(self, rows: Tensor) -> None:
        """As far as the file goes."""
        with self._opened() as file:
            file.seek(0)
            file.readinto(rows.numpy().data)  # type: ignore[attr-defined]

    def mapped(self) -> Tensor:
        """Takes memory only where it is used. Rows that were never written hold zeros."""
        with self._opened() as file:
            file.truncate(self._count * self._row.nbytes)
            shape = (self._count, *self._row.shape)
            rows = torch.from_numpy(np.memmap(file, self._row.numpy().dtype, "r+", shape=shape))
        _MAPPED[rows.untyped_storage()] = self
        return rows

    def copy_to(self, target: IO[bytes]) -> None:
        """Reading through the map would bring every row into memory."""
        with self._opened() as file:
            file.seek(0)
            shutil.copyfileobj(file, target, 1 << 24)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        path = self.path
        with (
            writing_to(path.parent if path else Path(tempfile.gettempdir())),
            path.open("r+b") if path else nullcontext(self._nameless) as file,
        ):
            assert file is not None
            yield file


def file_behind(tensor: Tensor) -> RowFile | None:
    """If `tensor` is the whole of a mapped file."""
    memory = tensor.untyped_storage()
    return _MAPPED.get(memory) if tensor.is_contiguous() and tensor.nbytes == len(memory) else None
