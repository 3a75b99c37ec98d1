"""Image files as rows that stay on disk until they are asked for."""

import ctypes
import hashlib
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.inputs.images.files import read_image, to_levels
from brinkline.inputs.images.framing import Framing, Size


@dataclass(frozen=True)
class ImageRows:
    paths: list[Path]
    mode: str  # "L" or "RGB"
    framing: Framing | None
    size: Size  # after the framing
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), len(self.mode), *self.size])

    @cached_property
    def fingerprint(self) -> str:
        """Of the files' bytes: the same wherever the folder is moved."""
        digest = hashlib.sha256(f"{self.shape} {self.framing}".encode())
        for path in self.paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        paths = self.paths[rows] if isinstance(rows, slice) else [self.paths[r] for r in rows]
        _hand_back_freed_memory()
        x = torch.empty(len(paths), *self.shape[1:], dtype=self.dtype)
        view = to_levels if self.framing is None else self.framing.view
        for row, path in zip(x, paths, strict=True):
            levels = view(read_image(path, self.mode))
            if levels.shape != row.shape:
                raise InputError(f"{path} is not of the same size as the other images")
            row.copy_(levels)
        return x.div_(255)

    def at_own_size(self, row: int) -> Tensor:
        return to_levels(read_image(self.paths[row], self.mode))[None].to(self.dtype).div_(255)


def _hand_back_freed_memory() -> None:
    """A run's small results split up glibc's heap, which would then grow with every batch read."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
