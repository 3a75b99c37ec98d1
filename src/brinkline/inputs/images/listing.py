"""The image files that a path stands for, with their labels as text."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.images.files import files_under, is_image, is_litter
from brinkline.inputs.images.labels import labels_in_sheet
from brinkline.inputs.tables.sheets import SUFFIXES, read_sheet

_PEEKED_BYTES = 1 << 14


@dataclass(frozen=True)
class Listing:
    folder: Path
    names: list[str]  # relative to the folder
    labels: dict[str, str] | None = None
    classes: list[str] = field(default_factory=list)
    is_by_class: bool = False

    def first(self, limit: int | None, findings: list[Finding]) -> list[str]:
        """The first rows of class folders would all be of one class, so each gives its share."""
        if limit is None or limit >= len(self.names) or not (self.is_by_class and self.labels):
            return self.names[:limit]
        seen, turns = Counter[str](), {}
        totals = Counter(self.labels.values())
        for name, label in self.labels.items():
            turns[name] = (seen[label] + 0.5) / totals[label]
            seen[label] += 1
        chosen = set(sorted(turns, key=turns.__getitem__)[:limit])
        message = f"The {limit} images were taken from all class folders, in proportion."
        findings.append(Finding("input", message))
        return [name for name in self.names if name in chosen]


def lists_images(path: Path) -> bool:
    """Whether this is a CSV file with image files in it, and so not a table of features."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        text = file.read(_PEEKED_BYTES).decode(errors="ignore")
    return any(map(is_image, text.translate(str.maketrans(',;|"', "    ")).split()))


def list_images(path: Path, options: Mapping[str, Any], findings: list[Finding]) -> Listing:
    sheet = options.get("labels")
    if not (sheet is None or isinstance(sheet, str | PathLike)):
        raise InputError("for image files, labels= is a CSV file of file names and labels")
    if path.is_file() and is_image(path):
        if sheet is None:
            return Listing(path.parent, [path.name])
        listed = _by_sheet(path.parent, files_under(path.parent), Path(sheet), options, [])
        if path.name not in listed.names:
            raise InputError(f"{sheet} does not list {path.name}")
        return Listing(path.parent, [path.name], listed.labels, listed.classes)
    folder = path if path.is_dir() else path.parent
    found = files_under(folder)
    if not any(map(is_image, found)):
        raise InputError(f"{folder} holds no JPEG, PNG, BMP, GIF, TIFF, WebP, PPM or AVIF images")
    sheet = sheet or (_own_sheet(folder, found) if path.is_dir() else path)
    if sheet is not None:
        return _by_sheet(folder, found, Path(sheet), options, findings)
    names = [name for name in found if is_image(name)]
    inner = [name for name in names if "/" in name]
    if len(inner) > len(names) / 2:
        names = inner
    elif inner:
        raise InputError(
            f"{folder} holds images both in itself and in folders, such as {inner[0]}. Give a "
            "folder of images, a folder of class folders, or a CSV file of labels (--labels)"
        )
    if passed := sorted(set(found) - set(names)):
        shown = ", ".join(passed[:3]) + (", ..." if len(passed) > 3 else "")
        findings.append(Finding("input", f"Other files were passed over ({len(passed)}): {shown}"))
    if not inner:
        return Listing(folder, names)
    labels = {name: name.partition("/")[0] for name in names}
    used = set(labels.values())
    if (
        used <= {"train", "test", "val", "valid", "validation"}
        and min(n.count("/") for n in names) > 1
    ):
        raise InputError(f"{folder} holds splits, not classes; give {folder / min(used)}, say")
    # An empty folder keeps its class's place in the order.
    empty = (one for one in folder.iterdir() if one.is_dir() and not any(one.iterdir()))
    classes = used | {one.name for one in empty if not is_litter(one.name)}
    return Listing(folder, names, labels, sorted(classes), is_by_class=True)


def _own_sheet(folder: Path, found: list[str]) -> Path | None:
    sheets = [folder / n for n in found if "/" not in n and n.lower().endswith(SUFFIXES)]
    sheets = [one for one in sheets if one.stem.lower() == "labels"] or [
        one for one in sheets if lists_images(one)
    ]
    if len(sheets) > 1:
        names = " or ".join(one.name for one in sheets)
        raise InputError(f"are the labels in {names}? Say which with labels= (--labels)")
    return next(iter(sheets), None)


def _by_sheet(
    folder: Path, found: list[str], sheet: Path, options: Mapping[str, Any], findings: list[Finding]
) -> Listing:
    images = [name for name in found if is_image(name)]
    labels = labels_in_sheet(read_sheet(sheet.expanduser()), images, options.get("label"), findings)
    if not labels:
        raise InputError(f"{sheet} lists no images")
    return Listing(folder, list(labels), labels, sorted(set(labels.values())))
