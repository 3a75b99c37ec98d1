"""What the entry points return, and reading it back."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation.results.bracket import Proofs, Result
from brinkline.evaluation.results.found import Distances, Found
from brinkline.evaluation.results.radii import Radii
from brinkline.evaluation.results.risk import Risk
from brinkline.evaluation.results.stored import Stored
from brinkline.evaluation.storing import storage
from brinkline.evaluation.storing.image_files import saved_images
from brinkline.evaluation.storing.record import Cost

__all__ = [
    "Distances",
    "Found",
    "Proofs",
    "Radii",
    "Result",
    "Risk",
    "Stored",
    "as_stored",
    "load",
    "rebuilt",
]


_KINDS: dict[str, type[Result | Found | Risk | Radii]] = {
    cls.kind: cls for cls in (Result, Proofs, Found, Distances, Risk, Radii)
}
_DETAILS = ("threat", "mean", "std", "seed", "settings", "device", "versions", "fingerprints")


def load(folder: str | PathLike[str]) -> Result | Found | Risk | Radii:
    """Read back what `save` wrote."""
    summary, arrays = storage.read(folder)
    images = saved_images(Path(folder).expanduser().absolute(), summary.get("images", ()))
    try:
        return rebuilt(summary, arrays, images)
    except (KeyError, TypeError) as error:
        raise InputError(f"the result in {folder} is damaged: {error!r}") from error


def rebuilt(
    summary: dict[str, Any], arrays: dict[str, Tensor], images: Mapping[str, bytes]
) -> Result | Found | Risk | Radii:
    """The result whose `as_json`, `arrays` and `images` these are."""
    result = _KINDS[summary["kind"]](
        findings=[Finding(**finding) for finding in summary["findings"]],
        cost=Cost(**summary["cost"]),
        details={name: summary[name] for name in _DETAILS},
        images=images,
        **arrays,
    )
    derived = result.as_json()
    result.details |= {name: value for name, value in summary.items() if name not in derived}
    return result


def as_stored(entry: Any) -> Stored | None:
    """The result that `entry` is, or that it names the folder of."""
    if isinstance(entry, str | PathLike) and storage.holds_result(entry):
        return load(entry)
    return entry if isinstance(entry, Stored) else None
