"""A result's folder: result.json for figures, examples.npz for everything per row."""

import json
import os
import tempfile
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brinkline.core.errors import InputError

FORMAT_VERSION = 1
_SUMMARY, _ARRAYS = "result.json", "examples.npz"


def prepare(folder: str | PathLike[str]) -> Path:
    """Make the folder, and refuse to overwrite anything but an earlier result."""
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {path}: {error.strerror}") from error
    taken = [name for name in (_SUMMARY, _ARRAYS) if (path / name).exists()]
    if taken:
        try:
            _read_summary(path)
        except InputError:
            raise InputError(
                f"{path / taken[0]} is not from this version of brinkline and would be "
                "overwritten; choose another folder"
            ) from None
    return path


def write(folder: str | PathLike[str], summary: dict[str, Any], arrays: dict[str, Tensor]) -> None:
    path = prepare(folder)
    text = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2, allow_nan=False)
    plain: dict[str, Any] = {name: tensor.numpy() for name, tensor in arrays.items()}
    try:
        # An earlier result stays whole until both new files are complete.
        with tempfile.TemporaryDirectory(dir=path) as scratch:
            np.savez(Path(scratch, _ARRAYS), **plain)
            Path(scratch, _SUMMARY).write_text(text + "\n", encoding="utf-8")
            for name in (_ARRAYS, _SUMMARY):
                os.replace(Path(scratch, name), path / name)
    except OSError as error:
        raise InputError(f"cannot write to the folder {path}: {error.strerror}") from error


def holds_result(folder: str | PathLike[str]) -> bool:
    return os.path.exists(Path(folder, _SUMMARY).expanduser())


def read(folder: str | PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path = Path(folder).expanduser()
    summary = _read_summary(path)
    try:
        with np.load(path / _ARRAYS) as arrays:
            return summary, {name: torch.from_numpy(arrays[name]) for name in arrays.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path / _ARRAYS}: {error}") from error


def _read_summary(folder: Path) -> dict[str, Any]:
    try:
        summary = json.loads((folder / _SUMMARY).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {folder / _SUMMARY}: {error}") from error
    found = summary.get("format_version") if isinstance(summary, dict) else None
    if found != FORMAT_VERSION:
        raise InputError(
            f"{folder / _SUMMARY} has format version {found}, and this brinkline reads "
            f"version {FORMAT_VERSION}"
        )
    return dict(summary)
