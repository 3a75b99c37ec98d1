"""Users' rows and labels to tensors."""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Model
from brinkline.core.rows import indices


class LazyRows(Protocol):
    """Rows that are read when asked for. They are finite, and lie in 0..1."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def fingerprint(self) -> str: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: Tensor | slice) -> Tensor: ...


@dataclass(frozen=True)
class Data:
    x: Tensor | LazyRows  # on the CPU, and may share users' memory
    y: Tensor | None  # None if the rows came without labels: see `own_answers`
    class_names: list[str] | None = None  # by class index: the model's, or else the data's
    feature_names: list[str] | None = None
    row_names: list[str] | None = None
    # For a photo at its own size: the resize and crop that come before the model.
    framing: Callable[[Tensor], Tensor] | None = None


def open_data(
    data: Any,
    network: Any,
    limit: int | None,
    dtype: torch.dtype,
    findings: list[Finding],
    options: Mapping[str, Any],
) -> Data:
    """The first `limit` rows as `dtype`, in the form that `network` declares, if it does."""
    names = getattr(network, "class_names", None)
    x, y = _checked(*_as_pair(data, limit), limit, dtype, findings)
    return Data(x, y, None if names is None else list(names))


def read_data(
    data: Any, limit: int | None, dtype: torch.dtype, findings: list[Finding]
) -> tuple[Tensor, Tensor]:
    """Rows and labels, all in memory."""
    opened = open_data(data, None, limit, dtype, findings, {})
    if opened.y is None:
        raise InputError("the data has no labels")
    return opened.x[:], opened.y


def own_answers(model: Model, x: Tensor | LazyRows, device: torch.device) -> Tensor:
    """Labels for rows that came without: what `model` says of them."""
    parts = torch.arange(len(x)).split(model.meter.batch_size)
    return torch.cat([model.scores(x[rows].to(device)).argmax(1).cpu() for rows in parts])


def _checked(
    raw_x: Any, raw_y: Any, limit: int | None, dtype: torch.dtype, findings: list[Finding]
) -> tuple[Tensor, Tensor]:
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
