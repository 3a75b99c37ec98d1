"""Rows and labels as tensors, whatever they came from."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.rows import indices
from brinkline.inputs.arrays import check_size
from brinkline.inputs.tables.reading import Table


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
    table: Table | None = None
    text_labels: tuple[str, ...] = ()  # if only the labels name the classes; the model must too


def read_rows(
    raw_x: Any, limit: int | None, dtype: torch.dtype, scales_bytes: bool, findings: list[Finding]
) -> Tensor:
    x = as_tensor(raw_x, "x")
    if x.ndim < 2:
        raise InputError(f"x has shape {tuple(x.shape)}; it needs one row per sample, as (n, ...)")
    if x.numel() == 0:
        raise InputError(f"the data has no rows to attack: x has shape {tuple(x.shape)}")
    x = x[:limit]
    if x.dtype == torch.uint8 and not scales_bytes:
        findings.append(Finding("input", "The uint8 values were kept: the bounds reach past 1."))
    elif x.dtype == torch.uint8:
        findings.append(Finding("input", "The uint8 values were read as 0..1, divided by 255."))
        return x.to(dtype).div_(255)
    x = x.to(dtype)
    if not torch.stack(x.aminmax()).isfinite().all():
        row = int(indices(~x.flatten(1).isfinite().all(1))[0])
        raise InputError(f"row {row} of x holds {'NaN' if x[row].isnan().any() else 'infinity'}")
    return x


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
    if hasattr(values, "toarray"):  # one of SciPy's sparse matrices
        check_size(name, values.shape)
        values = values.toarray()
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
