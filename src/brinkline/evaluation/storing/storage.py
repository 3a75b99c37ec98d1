"""A result's folder: result.json for figures, examples.npz for everything per row, and its page."""

import json
import os
import struct
import tempfile
import zipfile
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.files import write_whole
from brinkline.evaluation.storing import image_files
from brinkline.evaluation.storing.identity import difference
from brinkline.evaluation.storing.row_file import file_behind
from brinkline.evaluation.storing.writing import writing_to

FORMAT_VERSION = 2
_READABLE = (1, FORMAT_VERSION)  # 2 only adds entries
_SUMMARY, _ARRAYS, PAGE = "result.json", "examples.npz", "report.html"
STAGING = ".brinkline-saving-"  # starts the name of a folder that a result is written in first
_MAPPED_BYTES = 1 << 28  # a larger array is read as it is used


def prepare(folder: str | PathLike[str]) -> Path:
    """Make the folder, and refuse to overwrite anything but an earlier result."""
    path = Path(folder).expanduser()
    with writing_to(path):
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    taken = [name for name in (_SUMMARY, _ARRAYS, PAGE) if (path / name).exists()]
    if taken:
        try:
            read_versioned(path / _SUMMARY, _READABLE)
        except InputError:
            raise InputError(
                f"{path / taken[0]} is not from this version of brinkline and would be "
                "overwritten; choose another folder"
            ) from None
    return path


def check_same_run(folder: Path, details: dict[str, Any], overwrite: bool) -> None:
    if overwrite or not holds_result(folder):
        return
    if cause := difference(read_versioned(folder / _SUMMARY, _READABLE), details):
        raise InputError(
            f"{folder} holds the result of a run that differs in {cause}. Choose another folder, "
            "or replace that result with overwrite=True (--overwrite)"
        )


def write(
    folder: str | PathLike[str],
    summary: dict[str, Any],
    arrays: dict[str, Tensor],
    images: Mapping[str, bytes],
    page: str,
    overwrite: bool,
) -> None:
    path = prepare(folder)
    check_same_run(path, summary, overwrite)
    earlier = read_versioned(path / _SUMMARY, _READABLE) if holds_result(path) else {}
    image_files.check_free(path, images, earlier.get("images", ()))
    text = json.dumps(summary, indent=2, allow_nan=False)
    # An earlier result stays whole until all the new files are complete.
    with writing_to(path), tempfile.TemporaryDirectory(dir=path, prefix=STAGING) as scratch:
        with zipfile.ZipFile(Path(scratch, _ARRAYS), "w") as archive:
            for name, tensor in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_array(member, tensor)
        Path(scratch, _SUMMARY).write_text(text + "\n", encoding="utf-8")
        image_files.stage(Path(scratch), images)
        Path(scratch, PAGE).write_bytes(_encoded(page))
        for name in (_ARRAYS, PAGE):  # so that no kill leaves them beside another run's figures
            (path / name).unlink(missing_ok=True)
        for name in (_SUMMARY, _ARRAYS, PAGE):
            os.replace(Path(scratch, name), path / name)
        image_files.move_in(Path(scratch), path, images, earlier.get("images", ()))


def write_page(folder: Path, page: str) -> None:
    write_whole(folder / PAGE, _encoded(page))


def _encoded(page: str) -> bytes:
    """A file name that is not valid Unicode must not cost the result."""
    return page.encode(errors="replace")


def holds_result(folder: str | PathLike[str]) -> bool:
    return os.path.exists(Path(folder, _SUMMARY).expanduser())


def holds_finished_result(folder: Path) -> bool:
    """A kill while one was saved may have left its figures without its examples."""
    is_whole = holds_result(folder) and (folder / _ARRAYS).exists()
    return is_whole and bool(read_versioned(folder / _SUMMARY, _READABLE).get("finished", True))


def read(folder: str | PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path = Path(folder).expanduser()
    if not holds_result(path):
        raise InputError(f"{path} is not the folder of a result: it has no {_SUMMARY}")
    summary = read_versioned(path / _SUMMARY, _READABLE)
    try:
        with zipfile.ZipFile(path / _ARRAYS) as archive:
            return summary, {
                member.filename.removesuffix(".npy"): torch.from_numpy(_read_array(archive, member))
                for member in archive.infolist()
            }
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path / _ARRAYS}: {error}") from error


def read_versioned(file: Path, versions: Collection[int]) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    found = content.get("format_version") if isinstance(content, dict) else None
    if found not in versions:
        raise InputError(
            f"{file} has format version {found}, and this brinkline reads up to {max(versions)}"
        )
    return dict(content)


def _write_array(member: IO[bytes], tensor: Tensor) -> None:
    file, array = file_behind(tensor), tensor.contiguous().numpy()
    np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(array))
    if file is None:
        member.write(array.reshape(-1).data)
    else:
        file.copy_to(member)


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    with archive.open(member) as stream:
        if member.file_size < _MAPPED_BYTES or member.compress_type != zipfile.ZIP_STORED:
            return np.lib.format.read_array(stream)
        np.lib.format.read_magic(stream)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        header_bytes = stream.tell()
    with open(str(archive.filename), "rb") as file:
        # A zip member's own header is 30 bytes, and ends with the lengths of two more fields.
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<2H", file.read(4))) + header_bytes
        return np.memmap(file, dtype, "c", start, shape, "F" if fortran else "C")
