"""The standard data sets, by name, through torchvision."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.extras import needing_extra

NAMES = ("mnist", "cifar10")
_SPLITS = ("test", "train")


def is_named(data: Any) -> bool:
    """A file or folder of the same name comes first."""
    return isinstance(data, str) and _parts(data)[0] in NAMES and not Path(data).exists()


def read_named(text: str, split: str, findings: list[Finding]) -> tuple[Tensor, Any, list[str]]:
    """Bytes with their channels first, labels and class names. `mnist:train` names its split."""
    name, asked = _parts(text)
    split = asked or split
    if split not in _SPLITS:
        raise InputError(f"{name} has the splits {' and '.join(_SPLITS)}, not {split!r}")
    with needing_extra("datasets"):
        from torchvision import datasets
    root = Path(torch.hub.get_dir()).parent / "datasets"
    try:
        with redirect_stdout(sys.stderr):
            held = getattr(datasets, name.upper())(root, train=split == "train", download=True)
    except (OSError, RuntimeError, AssertionError) as error:
        raise InputError(f"{name} could not be read or downloaded into {root}: {error}") from error
    findings.append(Finding("input", f"The data is torchvision's {name} {split} set."))
    x = torch.as_tensor(held.data)
    if name == "mnist":
        return x.unsqueeze(1), held.targets, [str(digit) for digit in range(10)]
    return x.movedim(-1, 1), held.targets, list(held.classes)


def _parts(text: str) -> tuple[str, str]:
    name, _, split = text.lower().partition(":")
    return name.replace("-", ""), split
