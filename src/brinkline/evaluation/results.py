"""What the entry points return."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation import storage
from brinkline.evaluation.curve import SHARES
from brinkline.evaluation.image_files import SavedImages
from brinkline.evaluation.record import Cost

_Z_95 = 1.959964
_THRESHOLDS = (0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(repr=False, eq=False)
class Stored:
    """Tensors have one entry per row of the data, and are on the CPU."""

    adversarial: Tensor  # shaped like x; the clean row where nothing was found
    distance: Tensor  # inf where nothing was found, 0 where no change was needed
    labels: Tensor
    findings: list[Finding]
    cost: Cost
    details: dict[str, Any]  # threat model, settings, versions and fingerprints
    _: KW_ONLY
    # None in results of format 1, as in those of `risk`.
    attacked: Tensor | None = None  # false where a time limit came first
    clean_answer: Tensor | None = None  # the model's class; -1 if it gave none
    answer: Tensor | None = None  # the same for `adversarial`
    shown_rows: Tensor | None = None  # a few rows, whose originals are kept for the report
    shown_clean: Tensor | None = None
    images: Mapping[str, bytes] = field(default_factory=dict)  # PNG files of photos, by name
    kind: ClassVar[str]

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={value}" for name, value in self.figures().items())
        return f"{type(self).__name__}(rows={len(self)}, {figures})"

    @property
    def trustworthy(self) -> bool:
        return not any(finding.casts_doubt for finding in self.findings)

    @property
    def finished(self) -> bool:
        return self.attacked is None or bool(self.attacked.all())

    def figures(self) -> dict[str, Any]:
        """The headline figures, for the top level of result.json."""
        raise NotImplementedError

    def as_json(self) -> dict[str, Any]:
        """What result.json holds."""
        return {
            "format_version": storage.FORMAT_VERSION,
            "kind": self.kind,
            "rows": len(self),
            **self.figures(),
            "trustworthy": self.trustworthy,
            "finished": self.finished,
            "findings": [asdict(finding) for finding in self.findings],
            "cost": asdict(self.cost),
            **self.details,
            **({"images": list(self.images)} if self.images else {}),
        }

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """The result of a different run is replaced only with `overwrite`."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        storage.write(folder, self.as_json(), arrays, self.images, self.to_html(), overwrite)

    # Reports are a layer above results, and are imported only when one is asked for.

    def to_html(self) -> str:
        """What report.html holds."""
        from brinkline.report.page import page

        return page(self)

    def _repr_html_(self) -> str:
        from brinkline.report.page import notebook_view

        return notebook_view(self)

    def to_csv(self, file: str | PathLike[str] | None = None) -> str:
        """A line for each row. Like the next two, it also writes `file` if that is given."""
        return self._export("csv", file)

    def to_markdown(self, file: str | PathLike[str] | None = None) -> str:
        return self._export("markdown", file)

    def to_latex(self, file: str | PathLike[str] | None = None) -> str:
        return self._export("latex", file)

    def _export(self, name: str, file: str | PathLike[str] | None) -> str:
        from brinkline.report.exports import FORMATS

        text = FORMATS[name](self)
        if file is not None:
            path = Path(file).expanduser()
            with storage.writing_to(path.parent):
                path.write_text(text, encoding="utf-8", errors="replace")
        return text


@dataclass(repr=False, eq=False)
class Result(Stored):
    """An evaluation."""

    # The chance of a right answer, clean and under attack: 0 or 1, unless the model is random.
    clean_chance: Tensor
    robust_chance: Tensor
    _: KW_ONLY
    proved: Tensor | None = None  # None if no proof was tried or applies
    # The least share of the radius at which a row was fooled; NaN for rows outside the sample.
    fooled_at: Tensor | None = None
    kind = "evaluation"

    def __post_init__(self) -> None:
        if (both := self.certified & self.broken).any():
            raise RuntimeError(
                f"row {int(both.nonzero()[0])} is both proved and broken. This is a fault in "
                "brinkline, and none of this run's proofs can be relied on"
            )

    @property
    def correct(self) -> Tensor:
        return self.clean_chance > 0.5

    @property
    def broken(self) -> Tensor:
        """Wrong when clean, or a checked example exists."""
        return self.robust_chance <= 0.5

    @property
    def certified(self) -> Tensor:
        return torch.zeros_like(self.broken) if self.proved is None else self.proved

    @property
    def clean_accuracy(self) -> float:
        return _share(self.clean_chance)

    @property
    def robust_accuracy(self) -> float:
        """What the attacks left standing: an upper bound on the truth."""
        return _share(self.robust_chance)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, for the rows as a sample of all such data."""
        share, weight = self.robust_accuracy, _Z_95**2 / len(self)
        centre = (share + weight / 2) / (1 + weight)
        half = math.sqrt(weight * (share * (1 - share) + weight / 4)) / (1 + weight)
        return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))

    @property
    def certified_accuracy(self) -> float | None:
        """What was proved: a lower bound on the truth. None if no proof was tried or applies."""
        return None if self.proved is None else _share(self.proved)

    @property
    def curve(self) -> tuple[Tensor, Tensor]:
        """Radii from 0 to `eps`, and the accuracy that the attacks leave at each.

        With a radius per feature they are shares of it. The inner points come from a shorter
        search on a sample of the broken rows.
        """
        shares, standing = [0.0, 1.0], [1.0, 0.0]
        if self.fooled_at is not None and len(sample := self.fooled_at[~self.fooled_at.isnan()]):
            shares[1:1], standing[1:1] = SHARES, [_share(sample > share) for share in SHARES]
        eps, fallen = self.details["threat"]["eps"], self.clean_accuracy - self.robust_accuracy
        radii, left = torch.tensor([shares, standing], dtype=torch.float64)
        return radii * (eps if isinstance(eps, float) else 1), self.robust_accuracy + fallen * left

    def figures(self) -> dict[str, Any]:
        names = ("clean_accuracy", "robust_accuracy", "robust_interval", "certified_accuracy")
        return {name: getattr(self, name) for name in names}


class Proofs(Result):
    """What `certify` proved. Its upper bound comes from a quick attack only."""

    kind = "certify"


@dataclass(repr=False, eq=False)
class Found(Stored):
    """What one attack found."""

    # The class that each row was pushed towards; None if any wrong one would do.
    targets: Tensor | None = field(default=None, kw_only=True)
    kind = "attack"

    @property
    def success(self) -> Tensor:
        return self.distance < torch.inf

    @property
    def success_rate(self) -> float:
        return _share(self.success)

    def figures(self) -> dict[str, Any]:
        return {"success_rate": self.success_rate}


@dataclass(repr=False, eq=False)
class Distances(Found):
    """The smallest change found for each row."""

    correct: Tensor  # the model's answer on the clean row is right
    exact: Tensor | None = field(default=None, kw_only=True)  # the distance is the true minimum
    kind = "distance"

    @property
    def median(self) -> float:
        """Over all rows: one that needs no change counts as 0, and an unfooled one as inf."""
        ordered = self.distance.double().sort().values
        return float(ordered[(len(self) - 1) // 2] + ordered[len(self) // 2]) / 2

    def accuracy_at(self, radius: float) -> float:
        """The share of rows that are right, and have no example within `radius`."""
        return _share(self.correct & ((self.distance > radius) | ~self.success))

    @property
    def curve(self) -> tuple[Tensor, Tensor]:
        """Rising radii from 0, and the accuracy that holds from each one up to the next."""
        falls = self.distance[self.correct].sort().values
        radii = torch.cat([falls.new_zeros(1), falls[falls.isfinite()]]).unique()
        standing = len(falls) - torch.searchsorted(falls, radii, right=True)
        return radii, standing.double() / len(self)

    def figures(self) -> dict[str, Any]:
        median = self.median if math.isfinite(self.median) else None  # JSON has no inf
        return {**super().figures(), "clean_accuracy": _share(self.correct), "median": median}


@dataclass(repr=False, eq=False)
class Risk(Stored):
    """A rejecting model's verdicts. `distance` is finite where an error was accepted."""

    clean_right: Tensor  # the class is the label, whether it is accepted or not
    clean_accepted: Tensor
    clean_confidence: Tensor
    tried: Tensor  # the rows that have an example; the next three are the verdicts on those
    right: Tensor
    accepted: Tensor
    confidence: Tensor
    kind = "risk"

    @property
    def clean_risk(self) -> float:
        """E_D: the share of clean rows that are right but rejected, or wrong but accepted."""
        return _share(self.clean_right != self.clean_accepted)

    @property
    def adversarial_risk(self) -> float:
        """E_A: the share of examples that are wrong and accepted."""
        return _share((self.accepted & ~self.right)[self.tried])

    @property
    def rejection_rate(self) -> float:
        return _share(~self.accepted[self.tried])

    def at(self, threshold: float) -> "Risk":
        """As if the model accepted just what has at least this confidence."""
        clean, attacked = self.clean_confidence >= threshold, self.confidence >= threshold
        return replace(self, clean_accepted=clean, accepted=attacked)

    def curve(self, thresholds: Sequence[float] = _THRESHOLDS) -> tuple[list[float], ...]:
        """The thresholds, E_D at each, and E_A at each."""
        moved = [self.at(threshold) for threshold in thresholds]
        return list(thresholds), [m.clean_risk for m in moved], [m.adversarial_risk for m in moved]

    def figures(self) -> dict[str, Any]:
        names = ("clean_risk", "adversarial_risk", "rejection_rate")
        return {name: getattr(self, name) for name in names}


@dataclass(repr=False, eq=False)
class Radii(Stored):
    """Randomized smoothing. `answer` is the smoothed classifier's, and -1 where it abstains."""

    radius: Tensor  # in L2: within it the answer, right or wrong, cannot change
    kind = "smoothing"

    @property
    def sigma(self) -> float:
        return float(self.details["settings"]["sigma"])

    @property
    def abstained(self) -> Tensor:
        return self.radius == 0

    @property
    def correct(self) -> Tensor:
        assert self.answer is not None
        return self.answer == self.labels

    @property
    def abstention_rate(self) -> float:
        return _share(self.abstained)

    @property
    def mean_radius(self) -> float:
        """Over all rows, with 0 for those that are not answered rightly."""
        return _share(self.radius * self.correct)

    def accuracy_at(self, radius: float) -> float:
        """The share of rows on which the smoothed classifier is certified right within `radius`."""
        return _share(self.correct & (self.radius > radius))

    def figures(self) -> dict[str, Any]:
        rates = {name: getattr(self, name) for name in ("abstention_rate", "mean_radius")}
        return {"smoothed_accuracy": self.accuracy_at(0), **rates}


_KINDS: dict[str, type[Result | Found | Risk | Radii]] = {
    cls.kind: cls for cls in (Result, Proofs, Found, Distances, Risk, Radii)
}
_DETAILS = ("threat", "mean", "std", "seed", "settings", "device", "versions", "fingerprints")


def load(folder: str | PathLike[str]) -> Result | Found | Risk | Radii:
    """Read back what `save` wrote."""
    summary, arrays = storage.read(folder)
    try:
        result = _KINDS[summary["kind"]](
            findings=[Finding(**finding) for finding in summary["findings"]],
            cost=Cost(**summary["cost"]),
            details={name: summary[name] for name in _DETAILS},
            images=SavedImages(Path(folder).expanduser().absolute(), summary.get("images", ())),
            **arrays,
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"the result in {folder} is damaged: {error!r}") from error
    derived = result.as_json()
    result.details |= {name: value for name, value in summary.items() if name not in derived}
    return result


def as_stored(entry: Any) -> Stored | None:
    """The result that `entry` is, or that it names the folder of."""
    if isinstance(entry, str | PathLike) and storage.holds_result(entry):
        return load(entry)
    return entry if isinstance(entry, Stored) else None


def _share(per_row: Tensor) -> float:
    return float(per_row.double().sum()) / len(per_row)
