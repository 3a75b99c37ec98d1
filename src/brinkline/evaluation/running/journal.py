"""Finished parts on disk, so that a run which is stopped can go on.

The folder `unfinished` holds run.json, which says what is being run; examples.bin, the raw array of
examples; images/, for photos; and one file per part, which is written after that part's examples.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from brinkline.core.errors import InputError
from brinkline.core.files import write_whole
from brinkline.evaluation.running.parts import Part
from brinkline.evaluation.storing import storage
from brinkline.evaluation.storing.identity import difference
from brinkline.evaluation.storing.writing import writing_to

FORMAT_VERSION = 1
_FOLDER, _RUN, _LOCK = "unfinished", "run.json", ".brinkline.lock"


class Journal:
    def __init__(self, out: Path, details: dict[str, Any], parts: int, overwrite: bool) -> None:
        """Opens the journal of this run in `out`, or starts one. A resumed run keeps its parts."""
        self.folder = out / _FOLDER
        self.examples = self.folder / "examples.bin"
        earlier = self._earlier_run()
        cause = None if earlier is None else difference(earlier["details"], details)
        if cause is not None and not overwrite:
            raise InputError(
                f"{out} holds an unfinished run that differs in {cause}. Choose another folder, "
                "or discard that run with overwrite=True (--overwrite)"
            )
        if earlier is None or cause is not None or not self.examples.exists():
            discard_journal(out)
            earlier = {"format_version": FORMAT_VERSION, "parts": parts, "details": details}
            with writing_to(out):
                self.folder.mkdir(exist_ok=True)
                write_whole(self.folder / _RUN, json.dumps(earlier).encode())
                self.examples.touch()
        self.parts: int = earlier["parts"]

    def finished_parts(self) -> dict[int, Part]:
        parts = {}
        for index in range(self.parts):
            # A part that cannot be read is worked out again.
            with suppress(OSError, SafetensorError):
                parts[index] = Part.from_bytes(self._file(index).read_bytes())
        return parts

    def add(self, index: int, part: Part) -> None:
        write_whole(self._file(index), part.to_bytes())

    def _file(self, index: int) -> Path:
        return self.folder / f"part-{index}.safetensors"

    def _earlier_run(self) -> dict[str, Any] | None:
        if not (self.folder / _RUN).exists():
            if any(self.folder.glob("*")) and not (self.folder / f"{_RUN}.partial").exists():
                raise InputError(f"{self.folder} is not from brinkline; choose another folder")
            return None
        return storage.read_versioned(self.folder / _RUN, (FORMAT_VERSION,))


def discard_journal(out: Path) -> None:
    folder = out / _FOLDER
    if not (folder / _RUN).exists():
        return
    # Parts would be wrong without their examples, and what is left without run.json is not ours.
    with writing_to(folder):
        for entry in (*folder.glob("part-*"), *folder.iterdir()):
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry.name != _RUN:
                entry.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def claimed_folder(out: str | PathLike[str] | None) -> Iterator[Path | None]:
    """Checked before the work, so that none is lost to a bad folder, and held against others."""
    if out is None:
        yield None
        return
    from filelock import FileLock, Timeout  # slow to import

    folder = storage.prepare(out)
    lock = FileLock(folder / _LOCK, timeout=0)
    with writing_to(folder):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another run is writing to {folder}") from None
    try:
        for left_by_a_kill in folder.glob(f"{storage.STAGING}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        yield folder
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
