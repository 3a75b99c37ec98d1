"""Any DATA that users give to rows and labels."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Model
from brinkline.inputs import arrays, datasets
from brinkline.inputs.class_names import declared_names, texts_in, with_indices
from brinkline.inputs.estimators.labels import own_indices
from brinkline.inputs.images.folder import holds_images, read_images
from brinkline.inputs.tables.reading import read_table
from brinkline.inputs.tensors import (
    Data,
    LazyRows,
    as_tensor,
    read_classes,
    read_rows,
)
from brinkline.inputs.threat import read_number, read_range

_FORMS = (
    "an .npz or .npy file, a CSV table, an image, a folder of images, "
    f"{' or '.join(datasets.NAMES)}"
)


def open_data(
    data: Any,
    network: Any,
    limit: int | None,
    dtype: torch.dtype,
    findings: list[Finding],
    options: Mapping[str, Any],
) -> Data:
    """The first `limit` rows as `dtype`, in the form that `network` declares, if it does."""
    if isinstance(data, Data):
        return data
    if holds_images(data):
        if 1 < _top_of(options.get("bounds", (0, 1))) < math.inf:
            raise InputError(
                "image files are read as 0..1, so leave out bounds=. For a model that expects "
                "0..255, give std=1/255 (--std 1/255)"
            )
        opened = read_images(Path(data).expanduser(), network, limit, dtype, findings, options)
    else:
        for option in ("resize", "crop"):
            if options.get(option) is not None:
                raise InputError(f"{option}= (--{option}) is for image files only")
        opened = _read_arrays(data, network, limit, dtype, findings, options)
    if opened.y is None:
        message = (
            "The data has no labels, so the model's own answers stand in for them: clean "
            "accuracy is 100% by construction, and a break is a change of answer."
        )
        findings.append(Finding("no-labels", message))
    return opened


def read_data(
    data: Any, limit: int | None, dtype: torch.dtype, findings: list[Finding], **options: Any
) -> tuple[Tensor, Tensor]:
    """Rows and labels, all in memory. `split` is the part of a data set given by its bare name."""
    opened = open_data(data, None, limit, dtype, findings, options)
    if opened.y is None:
        raise InputError("the data has no labels")
    if not isinstance(opened.x, Tensor):
        arrays.check_size(data, opened.x.shape)
    return opened.x[:], opened.y


def own_answers(model: Model, x: Tensor | LazyRows, device: torch.device, rows: Tensor) -> Tensor:
    parts = rows.split(model.meter.batch_size)
    return torch.cat([model.scores(x[part].to(device)).argmax(1).cpu() for part in parts])


def bytes_are_scaled(options: Mapping[str, Any]) -> bool:
    """uint8 values are read as 0..1 unless the bounds reach past 1."""
    return _top_of(options.get("bounds", (0, 1))) <= 1


def _read_arrays(
    data: Any,
    network: Any,
    limit: int | None,
    dtype: torch.dtype,
    findings: list[Finding],
    options: Mapping[str, Any],
) -> Data:
    names = declared_names(network)
    labels = options.get("labels")
    scales_bytes = bytes_are_scaled(options)
    rows = partial(
        read_rows, limit=limit, dtype=dtype, scales_bytes=scales_bytes, findings=findings
    )
    if isinstance(data, str | PathLike) and Path(data).suffix.lower() == ".npy":
        raw_x, raw_y = arrays.read_npy(Path(data).expanduser(), labels, limit, findings)
    elif labels is not None:
        raise InputError("labels= (--labels) is for an .npy file or images; this data has its own")
    elif (table := read_table(data, network, options, findings)) is not None:
        x, y = _read_pair(table.x, table.y, rows)
        return Data(x, y, table.class_names or names, table.feature_names, table=table)
    elif datasets.is_named(data):
        raw_x, raw_y, own_names = datasets.read_named(data, options.get("split", "test"), findings)
        names = names or own_names
    else:
        raw_x, raw_y = _as_pair(data, limit)
    if raw_y is None:
        return Data(rows(raw_x), None, names)
    raw_y = own_indices(network, raw_y, "label")
    if not names and (texts := texts_in(raw_y)) is not None:
        labels, places = np.unique(texts, return_inverse=True)
        names = labels.tolist()
        return Data(*_read_pair(raw_x, places, rows), names, text_labels=tuple(names))
    raw_y = with_indices(raw_y, names) if names else raw_y
    return Data(*_read_pair(raw_x, raw_y, rows), names)


def _top_of(bounds: Any) -> float:
    """Infinite for bounds that are not a plain pair."""
    try:
        high = read_range(bounds)[1]
        high = read_number(high, "bounds") if isinstance(high, str) else high
        return float(as_tensor(high, "bounds").max())
    except InputError:
        return math.inf


def _read_pair(raw_x: Any, raw_y: Any, rows: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
    given, y = as_tensor(raw_x, "x"), torch.atleast_1d(as_tensor(raw_y, "y"))
    x = rows(given)
    if len(given) != len(y):
        raise InputError(f"x has {len(given)} rows but y has {len(y)}: the lengths differ")
    return x, read_classes(y[: len(x)], "label")


def _as_pair(data: Any, limit: int | None) -> tuple[Any, Any]:
    if isinstance(data, str | PathLike):
        path = Path(data).expanduser()
        if not path.exists():
            raise InputError(f"the data file {path} does not exist. Data is {_FORMS}")
        return arrays.read_npz(path, limit)
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size=min(limit or 256, 256))
    if isinstance(data, DataLoader):
        return _join_batches(data, limit)
    if isinstance(data, tuple | list) and len(data) == 2 and data[1] is not None:
        return data[0], data[1]
    raise InputError(
        f"data must be a pair (x, y), a Dataset, a DataLoader, {_FORMS}; "
        f"not a {type(data).__name__}"
    )


def _join_batches(batches: Iterable[Any], limit: int | None) -> tuple[Tensor, Tensor]:
    xs, ys, rows = [], [], 0
    for batch in _items(batches):
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError("each item of the data must be a pair (x, y)")
        xs.append(torch.atleast_1d(as_tensor(batch[0], "x")))
        ys.append(torch.atleast_1d(as_tensor(batch[1], "y")))
        if xs[-1].shape[1:] != xs[0].shape[1:] or ys[-1].shape[1:] != ys[0].shape[1:]:
            raise InputError(f"the data's items differ in shape, from row {rows} on")
        rows += len(xs[-1])
        if limit is not None and rows >= limit:
            break
    if not xs:
        raise InputError("the data has no rows to attack")
    return torch.cat(xs), torch.cat(ys)


def _items(batches: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the data's items cannot be put in batches: {error}. They must be arrays of one "
            "shape; give a torchvision data set a transform that ends in ToTensor()"
        ) from error
