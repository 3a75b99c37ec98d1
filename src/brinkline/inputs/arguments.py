"""The smaller arguments of a call."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.goal import Goal
from brinkline.inputs.class_names import with_indices
from brinkline.inputs.layout import Layout
from brinkline.inputs.outputs import Reader
from brinkline.inputs.tensors import as_tensor, check_classes, read_classes
from brinkline.inputs.threat import per_feature


def read_count(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def read_device(name: str | torch.device | None) -> torch.device | None:
    if name is None:
        return None
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"the device {name!r} cannot be used: {reason}") from error


def read_normalisation(
    layout: Layout, x: Tensor, mean: Any, std: Any, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    shift, scale = (
        None if value is None else per_feature(value, layout, x, name).to(device, x.dtype)
        for name, value in (("mean", mean), ("std", std))
    )
    if scale is not None and (scale <= 0).any():
        raise InputError("std must be above zero")
    return shift, scale


def check_unit_range(network: Any, x: Tensor, mean: Tensor | None, std: Tensor | None) -> None:
    """A model that scales its own input answers to any other range too, with nonsense."""
    if getattr(network, "takes_unit_range", None) is not True:
        return
    ends = torch.stack(x.aminmax(dim=0))
    ends = ends if mean is None else ends - mean.cpu()
    low, high = map(float, (ends if std is None else ends / std.cpu()).aminmax())
    if low < -0.01 or high > 1.01:
        raise InputError(
            f"the model takes images in 0..1 and scales them itself, but it would be given "
            f"{low:.3g} to {high:.3g}. Give such images, or uint8, without bounds=, mean= or std="
        )


def read_goal(
    y: Tensor,
    targets: Any,
    reject: Any,
    reader: Reader,
    limit: int | None,
    class_names: list[str] | None = None,
) -> Goal:
    check_classes(y, reader.classes, "label")
    if reject is not None:
        if not isinstance(reject, Integral) or not -reader.classes <= int(reject) < reader.classes:
            raise InputError(f"reject must be one of the model's {reader.classes} outputs")
        reject = int(reject) % reader.classes
        if (y == reject).any():
            raise InputError(
                f"class {reject} means a rejection, so no row can have it as its label"
            )
    if targets is None:
        return Goal.avoid(y, reader.columns, reject)
    given = as_tensor(with_indices(targets, class_names), "targets")
    target = read_classes(
        given.reshape(1).expand(len(y)) if given.numel() == 1 else given, "target"
    )
    if len(target[:limit]) != len(y):
        raise InputError(f"there are {len(target)} targets for {len(y)} rows: the lengths differ")
    check_classes(target, reader.classes, "target")
    return Goal.reach(y, target[:limit], reader.columns)
