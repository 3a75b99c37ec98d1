"""TorchScript files. torch runs their code on loading, so that code is read first."""

import io
import re
import warnings
import zipfile
from pathlib import Path

import torch
from torch import nn

from brinkline.inputs.formats.trust import UNSAFE, refusal

_PARTS = re.compile(r"(data|constants)(\.pkl|/\d+)|code/.+\.py|version|byteorder|\.data/\w+")
_OUTSIDE = (
    re.compile(rf"\b(?:{UNSAFE.pattern})\b"),
    re.compile(r"(?<![\w.])ops\b(?!\.(?:aten|prim|quantized|torchvision)\.)(?:\.\w+)*"),
    # A name that is spelt in pieces would get past the two above.
    re.compile(r'\bgetattr\b(?!\(\w+, "[\w-]+"\))'),
)
_NATIVE_CLASS = re.compile(rb"torch\W+classes\b(?!\.quantized\b)[\w.]*|torch\.distributed")


def is_torchscript(names: list[str]) -> bool:
    return any(name.endswith("/constants.pkl") for name in names)


def load_torchscript(path: Path, trust_code: bool) -> nn.Module:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return torch.jit.load(path if trust_code else _checked_copy(path), map_location="cpu")  # type: ignore[no-any-return]


def _checked_copy(path: Path) -> io.BytesIO:
    """A new archive, so that torch reads nothing but what was checked."""
    checked = io.BytesIO()
    with zipfile.ZipFile(path) as given, zipfile.ZipFile(checked, "w") as copy:
        for name, member in {m.filename.partition("/")[2]: m for m in given.infolist()}.items():
            if not _PARTS.fullmatch(name):
                continue
            content = given.read(member)
            if name.endswith(".py"):
                for pattern in _OUTSIDE:
                    if found := pattern.search(content.decode()):
                        raise refusal(path, f"is TorchScript that uses {found[0]!r}")
            if name.endswith((".py", ".pkl")) and (native := _NATIVE_CLASS.search(content)):
                raise refusal(path, f"is TorchScript that uses {native[0].decode()!r}")
            copy.writestr(f"model/{name}", content)
    checked.seek(0)
    return checked
