"""Image files to pixels, and back."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from brinkline.core.errors import InputError

MOST_PIXELS, MOST_SIDE, MOST_FILES = 64_000_000, 16_384, 2_000_000
# Pillow knows more, and hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif".split()  # noqa: SIM905
_LITTER = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_LONGEST = 64  # times the shorter side


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]  # height and width, upright
    is_grey: bool
    is_turned: bool
    has_alpha: bool
    is_deep: bool  # has more than 8 bits


def is_image(name: str | Path) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def files_under(folder: Path) -> list[str]:
    """Relative paths in torchvision's order, without hidden files and systems' litter."""
    found: list[str] = []
    visited = set()
    for place, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        is_new = (real := os.path.realpath(place)) not in visited
        visited.add(real)
        folders[:] = sorted(name for name in folders if is_new and not is_litter(name))
        within = Path(place).relative_to(folder)
        found += [(within / n).as_posix() for n in sorted(names) if is_new and not is_litter(n)]
        if len(found) > MOST_FILES:
            raise InputError(f"{folder} holds more than the limit of {MOST_FILES:,} files")
    return found


def read_header(path: Path) -> Header:
    with _opened(path) as image:
        # A PNG would be decoded whole, in search of EXIF after its pixels.
        exif = Image.Image.getexif(image)
        turn, size = exif.get(ExifTags.Base.Orientation, 1), (image.height, image.width)
        # Pillow gives the size of a TIFF as it will be once turned.
        size = size[::-1] if turn in _SIDEWAYS and image.format != "TIFF" else size
        is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        return Header(
            size, is_grey, turn in range(2, 9), image.has_transparency_data, _is_deep(image)
        )


def read_image(path: Path, mode: str) -> Image.Image:
    """Upright, in mode "L" or "RGB". Transparency is dropped, as the usual pipelines drop it."""
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if _is_deep(image):
            # Pillow's own conversion would cut these off at 255.
            values, top = np.asarray(image), 1 if image.mode == "F" else 65535
            if not (values.min() >= 0 and values.max() <= top):
                raise ValueError(f"its values do not lie in 0..{top}")
            image = Image.fromarray((values * (255 / top)).round().astype(np.uint8))
        return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)


def to_levels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(band) for band in image.split()]))


def to_image(levels: Tensor) -> Image.Image:
    bands = [Image.fromarray(band) for band in levels.cpu().numpy()]
    return Image.merge("L" if len(bands) == 1 else "RGB", bands)


def to_png(levels: Tensor) -> bytes:
    stored = io.BytesIO()
    to_image(levels).save(stored, "PNG", compress_level=1)
    return stored.getvalue()


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if not path.is_file():
            raise ValueError("it is not a file")
        with Image.open(path, formats=_FORMATS) as image:
            short, long = sorted(image.size)
            if short * long > MOST_PIXELS or long > min(MOST_SIDE, max(_LONGEST * short, 1024)):
                raise ValueError(
                    f"{image.width}x{image.height} is past the limits of {MOST_PIXELS:,} pixels, "
                    f"{MOST_SIDE:,} a side, and one side {_LONGEST} times the other"
                )
            yield image
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise InputError(f"the image {path} cannot be read: {error}") from error


def _refuse(error: OSError) -> None:
    raise InputError(f"cannot read the folder {error.filename}: {error.strerror}")
