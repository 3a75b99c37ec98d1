"""The image files of a result: its examples, in the form in which the user's photos came."""

import os
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from brinkline.core.errors import InputError
from brinkline.evaluation.storing.writing import nameless_file, writing_to

FOLDER = "images"


class Images(Mapping[str, bytes]):
    """By file name. Each is read when it is asked for."""

    def __init__(self, readers: dict[str, Callable[[], bytes]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> bytes:
        return self._readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # an open file can be neither pickled nor copied


def saved_images(folder: Path, names: Collection[str]) -> Images:
    return Images({name: _file(folder, name).read_bytes for name in names})


class Spool:
    """Keeps the images of a run that has no folder, end to end in a temporary file."""

    def __init__(self) -> None:
        self._file, self._places = nameless_file(self), dict[str, tuple[int, int]]()
        self._lock = threading.Lock()

    def add(self, images: Mapping[str, bytes]) -> None:
        with writing_to(Path(tempfile.gettempdir())):
            for name, content in images.items():
                self._places[name] = self._file.seek(0, os.SEEK_END), self._file.write(content)
            self._file.flush()

    def images(self, names: Collection[str]) -> Images:
        return Images({name: partial(self._read, *self._places[name]) for name in names})

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def stage(scratch: Path, images: Mapping[str, bytes]) -> None:
    for name, content in images.items():
        file = _file(scratch, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)


def check_free(folder: Path, names: Collection[str], earlier: Collection[str]) -> None:
    """Only the files that an earlier result lists are ours to replace."""
    for name in set(names).difference(earlier):
        if (file := _file(folder, name)).exists():
            raise InputError(f"{file} would be overwritten; choose another folder")


def move_in(scratch: Path, folder: Path, names: Collection[str], earlier: Collection[str]) -> None:
    for name in set(earlier).difference(names):
        _file(folder, name).unlink(missing_ok=True)
    for name in names:
        _file(folder, name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(_file(scratch, name), _file(folder, name))


def _file(folder: Path, name: str) -> Path:
    if Path(name).anchor or ".." in Path(name).parts:
        raise InputError(f"the image name {name!r} leads out of the result's folder")
    return folder / FOLDER / name
