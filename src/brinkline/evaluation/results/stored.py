"""What every kind of result has, and can do."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from brinkline.core.findings import Finding
from brinkline.evaluation.storing import storage
from brinkline.evaluation.storing.record import Cost
from brinkline.evaluation.storing.writing import writing_to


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
        doubts = [name for name in ("trustworthy", "finished") if not getattr(self, name)]
        figures += "".join(f", {name}=False" for name in doubts)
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

    def arrays(self) -> dict[str, Tensor]:
        """What examples.npz holds."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """The result of a different run is replaced only with `overwrite`."""
        storage.write(folder, self.as_json(), self.arrays(), self.images, self.to_html(), overwrite)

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
            with writing_to(path.parent):
                path.write_text(text, encoding="utf-8", errors="replace")
        return text


def share_of(per_row: Tensor) -> float:
    return float(per_row.double().sum()) / len(per_row)
