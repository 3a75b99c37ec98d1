"""The image files of a result: its examples, in the form in which the user's photos came."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from brinkline.core.errors import InputError

FOLDER = "images"


class SavedImages(Mapping[str, bytes]):
    """By file name. Each is read when it is asked for."""

    def __init__(self, result_folder: Path, names: Collection[str]) -> None:
        self._files = {name: _file(result_folder, name) for name in names}

    def __getitem__(self, name: str) -> bytes:
        return self._files[name].read_bytes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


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
