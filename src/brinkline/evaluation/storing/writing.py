"""What all writing to disk shares."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from brinkline.core.errors import InputError


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from error


def nameless_file(owner: object) -> IO[bytes]:
    """Lasts as long as `owner`. The system frees it even if the process is killed."""
    with writing_to(Path(tempfile.gettempdir())):
        file = tempfile.TemporaryFile(prefix="brinkline-")  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file
