"""One image, a folder of them, or a CSV file that lists them, to rows that fit the model."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.arguments import read_count
from brinkline.inputs.borrowing import first_weight
from brinkline.inputs.class_names import declared_names
from brinkline.inputs.classifier import Classifier
from brinkline.inputs.images import files
from brinkline.inputs.images.framing import Framing
from brinkline.inputs.images.labels import number_classes
from brinkline.inputs.images.listing import list_images, lists_images
from brinkline.inputs.images.rows import ImageRows
from brinkline.inputs.layout import declared_shape, wants_channels_last
from brinkline.inputs.probes import is_remote
from brinkline.inputs.tensors import Data

_MOST_FRAMED_SIDE = 4096


def holds_images(data: Any) -> bool:
    if not isinstance(data, str | PathLike) or not str(data):
        return False
    path = Path(data).expanduser()
    return path.is_dir() or (path.exists() and (files.is_image(path) or lists_images(path)))


def read_images(
    path: Path,
    network: Any,
    limit: int | None,
    dtype: torch.dtype,
    findings: list[Finding],
    options: Mapping[str, Any],
) -> Data:
    listing = list_images(path, options, findings)
    names = listing.first(limit, findings)
    paths = [listing.folder / name for name in names]
    headers = [files.read_header(path) for path in paths]
    framing = _choose_framing(network, dict(zip(names, headers, strict=True)), options)
    mode = "L" if all(header.is_grey for header in headers) else "RGB"
    size = headers[0].size if framing is None else framing.crop or framing.resize
    assert isinstance(size, tuple)
    x, outputs = _fitted(ImageRows(paths, mode, framing, size, dtype), network)
    _tell(x, headers, findings)
    if listing.labels is None:
        return Data(x, None, declared_names(network), row_names=names)
    indices, class_names = number_classes(listing.classes, network, outputs, findings)
    y = torch.tensor([indices[listing.labels[name]] for name in names])
    return Data(x, y, class_names, row_names=names)


def _choose_framing(
    network: Any, headers: dict[str, files.Header], options: Mapping[str, Any]
) -> Framing | None:
    named = [name for name in ("resize", "crop") if options.get(name) is not None]
    if named:
        resize, crop = (read_count(options[name], name) for name in (named[0], named[-1]))
        if not crop <= resize <= _MOST_FRAMED_SIDE:
            raise InputError(f"crop must be at most resize, and that at most {_MOST_FRAMED_SIDE}")
        return Framing(resize, (crop, crop))
    if isinstance(own := getattr(network, "framing", None), Framing):
        return own
    sizes = {header.size: name for name, header in headers.items()}
    shape = declared_shape(network)
    height, width, *_ = *(shape if wants_channels_last(shape) else shape[1:]), None, None
    if len(shape) == 3 and height and width and sizes.keys() != {(height, width)}:
        return Framing(height if height == width else (height, width), (height, width))
    if len(sizes) > 1:
        examples = (f"{name} is {w}x{h}" for (h, w), name in list(sizes.items())[:2])
        raise InputError(
            f"the images differ in size ({' and '.join(examples)}), and the model does not say "
            "which it takes. Give its preprocessing, as in resize=256, crop=224 (--resize, --crop)"
        )
    return None


def _fitted(x: ImageRows, network: Any) -> tuple[ImageRows, int | None]:
    """In grey or in colour, as the model takes them; and its number of outputs, if it says."""
    if isinstance(getattr(network, "framing", None), Framing) and declared_shape(network):
        return replace(x, mode="L" if declared_shape(network)[0] == 1 else "RGB"), None
    if network is not None and not is_remote(network):
        weight = first_weight(network)
        like = torch.zeros((), dtype=x.dtype) if weight is None else weight
        for rows in (x, replace(x, mode="L" if x.mode == "RGB" else "RGB")):
            with suppress(InputError), torch.no_grad():
                blank = like.new_zeros(1, *rows.shape[1:])
                return rows, Classifier(network, like.dtype)(blank).shape[1]
    return x, None


def _tell(x: ImageRows, headers: list[files.Header], findings: list[Finding]) -> None:
    changes = Counter(
        change
        for header in headers
        for change, applies in (
            ("turned upright by EXIF", header.is_turned),
            ("read without transparency", header.has_alpha),
            ("scaled to 8 bits", header.is_deep),
            ("converted to grey", x.mode == "L" and not header.is_grey),
            ("converted from grey to RGB", x.mode == "RGB" and header.is_grey),
        )
        if applies
    )
    if changes:
        told = ", ".join(f"{count} {change}" for change, count in changes.items())
        findings.append(Finding("input", f"Images: {told}."))
    if x.framing is not None:
        message = f"The images were {x.framing}. Changes are made and measured after that."
        findings.append(Finding("framing", message))
