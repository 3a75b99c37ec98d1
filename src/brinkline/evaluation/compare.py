"""`compare`: several models or stored evaluations, on the same rows and under the same threat."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from brinkline.core.errors import InputError
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.evaluate import evaluate
from brinkline.evaluation.paired import Difference, paired_difference
from brinkline.evaluation.preparing.keywords import OF_THE_RUN
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.evaluation.results import Result, Stored, as_stored
from brinkline.evaluation.storing import storage
from brinkline.evaluation.storing.pairing import Outline


@dataclass(frozen=True)
class Comparison:
    results: dict[str, Result]  # by name, in the order given; the first is the baseline

    @property
    def baseline(self) -> str:
        return next(iter(self.results))

    @property
    def trustworthy(self) -> bool:
        return all(result.trustworthy for result in self.results.values())

    def difference(
        self, name: str, other: str | None = None, of: Literal["robust", "clean"] = "robust"
    ) -> Difference:
        """The accuracy of `name` less that of `other`, which by default is the baseline."""
        if of not in ("robust", "clean"):
            raise InputError(f"of must be robust or clean, not {of!r}")
        pair = (name, self.baseline if other is None else other)
        for one in pair:
            if one not in self.results:
                raise InputError(f"there is no {one!r}; choose from {', '.join(self.results)}")
        return paired_difference(*(getattr(self.results[one], f"{of}_chance") for one in pair))


def compare(
    models: Any,
    data: Any = None,
    *,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    command: str | None = None,
    **options: Any,
) -> Comparison:
    """Set `models` side by side, with paired differences from the first.

    `models` is a list, or a dict by name. Each entry is a model, a `Result`, or a folder that holds
    one. Models are evaluated on `data` with `options`, which are those of `evaluate`. With `out`,
    the results go to its folders 1, 2 ..., and the same call resumes a killed run.
    """
    entries = _named(models)
    options = {key: value for key, value in options.items() if value is not None}
    stored = {name: as_stored(entry) for name, entry in entries.items()}
    results = {name: _evaluation(name, one) for name, one in stored.items() if one is not None}
    waiting = {name: entry for name, entry in entries.items() if name not in results}
    _check_request(list(waiting), data, options)
    if any(result.details["threat"]["targeted"] for result in results.values()):
        raise InputError(
            "a stored targeted evaluation does not record its targets, so it cannot be shown to "
            "share a threat model with another; compare the models themselves"
        )
    # Every refusal comes before the first attack, so that no work is lost.
    runs = {name: Outline(result.labels, result.details) for name, result in results.items()}
    runs |= {name: _outline(name, model, data, options) for name, model in waiting.items()}
    (first, base), *others = runs.items()
    for name, run in others:
        # Models of one call share the threat and the values, in whatever layout each reads them.
        cause = base.other_threat(run) if results else None
        if cause := cause or base.other_rows(run, by_values=bool(results)):
            raise InputError(f"{first} and {name} cannot be compared: {cause}")
    places = {} if out is None else _places(Path(out).expanduser(), entries, runs, overwrite)
    for name in places.keys() & results.keys():
        results[name].save(places[name], overwrite)
    for name, model in waiting.items():
        results[name] = evaluate(
            model, data, out=places.get(name), overwrite=overwrite, command=command, **options
        )
    return Comparison({name: results[name] for name in entries})


def _places(
    out: Path, entries: dict[str, Any], runs: dict[str, Outline], overwrite: bool
) -> dict[str, Path]:
    places = {name: out / str(number) for number, name in enumerate(entries, 1)}
    folders = (Path(one) for one in entries.values() if isinstance(one, str | PathLike))
    compared = {folder.expanduser().resolve() for folder in folders}
    for place in places.values():
        if place.resolve() in compared:
            raise InputError(f"{place} is being compared and would be overwritten; change --out")
    for name, place in places.items():
        storage.check_same_run(storage.prepare(place), runs[name].details, overwrite)
    return places


def _named(models: Any) -> dict[str, Any]:
    if not isinstance(models, Mapping | list | tuple) or len(models) < 2:
        raise InputError("compare needs two or more models or results, in a list or a dict")
    if isinstance(models, Mapping):
        return {str(name): entry for name, entry in models.items()}
    names = [str(one) if isinstance(one, str | PathLike) else type(one).__name__ for one in models]
    return {
        name if names.count(name) == 1 else f"{name} #{place}": entry
        for place, (name, entry) in enumerate(zip(names, models, strict=True), 1)
    }


def _evaluation(name: str, stored: Stored) -> Result:
    if not isinstance(stored, Result):
        raise InputError(f"{name} is a result of {stored.kind}; compare takes those of evaluate")
    return stored


def _check_request(waiting: list[str], data: Any, options: dict[str, Any]) -> None:
    if waiting and (data is None or "eps" not in options):
        raise InputError(
            f"{waiting[0]} is not a stored result (a folder with result.json). To evaluate it as "
            "a model, give data (--data) and eps= (--eps)"
        )
    unused = "data" if data is not None else min(options.keys() - {"progress"}, default=None)
    if not waiting and unused is not None:
        raise InputError(f"every entry is a stored result, so {unused} would have no effect")


def _outline(name: str, model: Any, data: Any, options: dict[str, Any]) -> Outline:
    common = {key: value for key, value in options.items() if key not in OF_THE_RUN}
    effort, prove = common.pop("effort", "standard"), common.pop("prove", True)
    read_effort(effort)
    norm, eps = common.pop("norm", "linf"), common.pop("eps")
    try:
        with open_setting(model, data, norm, eps, **common) as setting:
            return Outline.of(setting, effort=effort.lower(), prove=bool(prove))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
