"""Users' rows and labels to tensors."""

import zipfile
import zlib
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.rows import indices


def read_data(
    data: Any, limit: int | None, dtype: torch.dtype, findings: list[Finding]
) -> tuple[Tensor, Tensor]:
    """The first `limit` rows as `dtype` on the CPU, and their labels. May share users' memory."""
    raw_x, raw_y = _as_pair(data, limit)
    x, y = as_tensor(raw_x, "x"), as_tensor(raw_y, "y")
    if x.ndim < 2:
        raise InputError(f"x has shape {tuple(x.shape)}; it needs one row per sample, as (n, ...)")
    y = torch.atleast_1d(y)
    if len(x) != len(y):
        raise InputError(f"x has {len(x)} rows but y has {len(y)}: the lengths differ")
    if x.numel() == 0:
        raise InputError(f"the data has no rows to attack: x has shape {tuple(x.shape)}")
    x, y = x[:limit], read_classes(y[:limit], "label")
    if x.dtype == torch.uint8:
        findings.append(Finding("input", "The uint8 values were read as 0..1, divided by 255."))
        return x.to(dtype).div_(255), y
    x = x.to(dtype)
    if not torch.stack(x.aminmax()).isfinite().all():
        row = int(indices(~x.flatten(1).isfinite().all(1))[0])
        raise InputError(f"row {row} of x holds {'NaN' if x[row].isnan().any() else 'infinity'}")
    return x, y


def read_classes(values: Tensor, noun: str) -> Tensor:
    """Class indices from a vector, a column or one-hot rows."""
    if values.ndim == 2 and values.shape[1] > 1:
        one_hot = ((values == 0) | (values == 1)).all(1) & (values.sum(1) == 1)
        if not one_hot.all():
            raise InputError(
                f"{noun}s of shape {tuple(values.shape)} must be one-hot, "
                f"and row {int(indices(~one_hot)[0])} is not"
            )
        return values.byte().argmax(1)
    if values.numel() != len(values):
        raise InputError(f"{noun}s have shape {tuple(values.shape)}; give one class index per row")
    values = values.flatten()
    if values.is_floating_point():
        odd = indices(~values.isfinite() | (values != values.round()))
        if len(odd):
            shown = f"{float(values[odd[0]]):g}".replace("nan", "NaN")
            raise InputError(f"the {noun} of row {int(odd[0])} is {shown}, not a class index")
    return values.long()


def check_classes(values: Tensor, classes: int, noun: str) -> None:
    outside = indices((values < 0) | (values >= classes))
    if len(outside):
        one_based = int(values.min()) >= 1 and int(values.max()) == classes
        raise InputError(
            f"the {noun} of row {int(outside[0])} is {int(values[outside[0]])}, out of range: "
            f"the model has {classes} classes, numbered 0 to {classes - 1}"
            + (f". If your {noun}s count from 1, subtract 1" if one_based else "")
        )


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
    else:
        try:
            array = np.asarray(values)
            native = array.dtype.newbyteorder("=")
            tensor = torch.from_numpy(np.require(array, native, ["C_CONTIGUOUS", "WRITEABLE"]))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} is not an array of numbers: {error}") from error
    if tensor.is_complex():
        raise InputError(f"{name} holds complex numbers; only real ones are supported")
    return tensor


def _as_pair(data: Any, limit: int | None) -> tuple[Any, Any]:
    if isinstance(data, str | PathLike):
        return _read_npz(Path(data).expanduser())
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size=256)
    if isinstance(data, DataLoader):
        return _join_batches(data, limit)
    if isinstance(data, tuple | list) and len(data) == 2:
        return data[0], data[1]
    raise InputError(
        "data must be a pair (x, y), a Dataset, a DataLoader or the path of an .npz file, "
        f"not a {type(data).__name__}"
    )


def _join_batches(batches: Iterable[Any], limit: int | None) -> tuple[Tensor, Tensor]:
    xs, ys, rows = [], [], 0
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError("each item of the data must be a pair (x, y)")
        xs.append(as_tensor(batch[0], "x"))
        ys.append(as_tensor(batch[1], "y"))
        rows += len(xs[-1])
        if limit is not None and rows >= limit:
            break
    if not xs:
        raise InputError("the data has no rows to attack")
    return torch.cat(xs), torch.cat(ys)


def _read_npz(path: Path) -> tuple[Any, Any]:
    if not path.exists():
        raise InputError(f"the data file {path} does not exist")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file; write one with numpy.savez(path, x=x, y=y)")
    try:
        with np.load(path) as arrays:
            held = arrays.files
            xs, ys = ([name for name in held if name.lower() == wanted] for wanted in "xy")
            if len(xs) == len(ys) == 1:
                return arrays[xs[0]], arrays[ys[0]]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    raise InputError(f"{path} must hold one array named x and one named y; it holds {held}")
