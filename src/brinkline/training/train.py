"""`train`: a recipe, from the user's arguments to a model and its folder."""

import json
import math
import warnings
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.files import digest
from brinkline.inputs import probes
from brinkline.inputs.arguments import read_count, read_device
from brinkline.inputs.arrays import check_size
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.data import open_data, read_data
from brinkline.inputs.options import check_options
from brinkline.inputs.tables.columns import read_columns
from brinkline.inputs.threat import read_norm, read_threat
from brinkline.search.cheap_passes import keep_freed_memory
from brinkline.training import folder
from brinkline.training.blueprint import read_blueprint, set_memory_format, trial_network
from brinkline.training.declaring import declarations, declare
from brinkline.training.job import Job, Progress
from brinkline.training.recipes import RECIPES

BUILT_IN_RATE, _CAUTIOUS_RATE = 4e-3, 1e-3
_CHECKED_ROWS = 256
_OF_THE_DATA = {"label", "labels", "resize", "crop", "frozen", "integer"}


class TrainingWarning(UserWarning):
    """Something about a training run that the user should know."""


class _AlreadyTrained(Exception):
    pass


def train(
    recipe: str,
    data: Any,
    *,
    architecture: Any = None,
    out: str | PathLike[str] | None = None,
    eps: Any = None,
    norm: str = "linf",
    bounds: Any = (0, 1),
    mean: Any = None,
    std: Any = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    rate: float | None = None,
    seed: int = 0,
    limit: int | None = None,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> nn.Module:
    """Train a model by a recipe, and return it in eval mode.

    `options` are the recipe's own, and those that say how `evaluate` would read the data.
    `architecture` is "small", "medium", "large", "mlp", a module, a function that returns one,
    "file.py:factory" or a model folder; the caller's module is copied, never changed. With `out`,
    that folder holds the checkpoints and then the model, and the same call resumes a killed run.
    Only `evaluate`, on other rows, tells how robust the result is.
    """
    name = str(recipe).lower()
    if name not in RECIPES:
        raise InputError(f"unknown recipe {recipe!r}; choose from {', '.join(RECIPES)}")
    reading = {key: options.pop(key) for key in _OF_THE_DATA & options.keys()}
    check_options(name, RECIPES[name], options)
    read_norm(norm)
    seed = read_count(seed, "seed", least=0)
    epochs, batch_size, limit = (
        None if value is None else read_count(value, noun)
        for noun, value in (("epochs", epochs), ("batch_size", batch_size), ("limit", limit))
    )
    if rate is not None and not (isinstance(rate, Real) and 0 < rate < math.inf):
        raise InputError(f"rate must be a number above zero, not {rate!r}")
    keep_freed_memory()
    with own_process_state(seed):
        trial = trial_network(architecture)
        reading |= {"split": "train", "bounds": bounds}
        opened = open_data(data, trial, limit, torch.float32, [], reading)
        if not isinstance(opened.x, Tensor):
            check_size(data, opened.x.shape)
        x, y = read_data(opened, None, torch.float32, [])
        columns, declared = read_columns(opened.table, trial, reading), declarations(opened)
        if architecture is None:
            for_images = "medium" if name == "adversarial" else "small"
            architecture = for_images if x.ndim in (3, 4) else "mlp"
        blueprint = read_blueprint(architecture, trial, x, y, mean, std)
        job = Job(
            blueprint.layout.apply(x),
            y,
            blueprint,
            None if eps is None else read_threat(blueprint.layout, x, norm, eps, bounds, columns),
            epochs,
            batch_size or 128,
            float(rate or (BUILT_IN_RATE if blueprint.name else _CAUTIOUS_RATE)),
            seed,
            read_device(device) or torch.device("cpu"),
            progress,
        )
        if out is None:
            model = declare(_cook(name, job, options), declared)
        else:
            model = _cook_into(Path(out).expanduser(), name, job, options, architecture, declared)
    for message in job.warnings:
        warnings.warn(message, TrainingWarning, stacklevel=2)
    return model


def _cook(name: str, job: Job, options: dict[str, Any]) -> nn.Module:
    model = RECIPES[name](job, **options).eval()
    model.zero_grad()
    set_memory_format(model, torch.contiguous_format)
    rows = torch.randperm(len(job.x), generator=torch.Generator().manual_seed(0))[:_CHECKED_ROWS]
    answers = job.by_batch(lambda x: folder.outputs_on(model, x).argmax(1), job.x[rows])
    if len(answers.unique()) == 1:
        job.warnings.append(
            f"The model gives one answer to all of {len(rows)} training rows, so it has learned "
            "nothing. Try more epochs, a lower rate or a smaller radius."
        )
    return model


def _cook_into(
    place: Path,
    name: str,
    job: Job,
    options: dict[str, Any],
    architecture: Any,
    declared: dict[str, Any],
) -> nn.Module:
    sample, probe = probes.sample_of(job.x), folder.probe_rows(job.x.shape[1:])
    with own_process_state(job.seed):
        untrained = job.blueprint.new_network().eval()
    obstacle = _obstacle(untrained, sample)

    def claim() -> None:
        settings = _settings(name, job, options, untrained)
        if folder.claim(place, settings, folder.outputs_on(untrained, probe)):
            raise _AlreadyTrained
        if obstacle is not None:
            warnings.warn(_needs_factory(obstacle, place), TrainingWarning, stacklevel=2)

    job.checkpoints, job.before_training = place / folder.CHECKPOINTS, claim
    try:
        model = _cook(name, job, options)
    except _AlreadyTrained:
        job.warnings += folder.read_record(place).get("warnings", [])
        stored = folder.load_model(place, None if job.blueprint.name else architecture)
        assert isinstance(stored, nn.Module)
        return stored.to(job.device)
    if obstacle is None and (obstacle := _obstacle(model, sample)) is not None:
        job.warnings.append(_needs_factory(obstacle, place))
    folder.finish(
        place,
        folder.as_data(model, sample, () if obstacle is None else job.blueprint.made),
        declared=declared,
        warnings=job.warnings,
        needs_factory=obstacle is not None,
        row_shape=list(job.x.shape[1:]),
        outputs=folder.outputs_on(model, probe).tolist(),
    )
    return declare(model, declared)


def _obstacle(model: nn.Module, sample: Tensor) -> str | None:
    """Why the structure cannot be stored as data, if it cannot."""
    try:
        folder.as_data(model, sample)
    except Exception as error:  # tracing runs the user's code
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def _needs_factory(obstacle: str, place: Path) -> str:
    return (
        f"The architecture cannot be stored as data ({obstacle}), so the folder holds its weights "
        f"alone. Give the model as file.py:factory@{place}."
    )


def _settings(name: str, job: Job, options: dict[str, Any], untrained: nn.Module) -> dict[str, Any]:
    """All that decides the result, as it reads back from JSON."""
    threat = job.given_threat
    settings = {
        "recipe": name,
        **(RECIPES[name].__kwdefaults__ or {}),
        **options,
        "architecture": job.blueprint.name or type(untrained).__name__,
        "first_weights": digest(untrained.state_dict().values()),
        "data": digest([job.x, job.y]),
        **{key: getattr(job, key) for key in ("epochs", "batch_size", "rate", "seed")},
    }
    if threat is not None and threat.eps is not None:
        settings |= {"norm": threat.norm.name, "eps": _brief(threat.eps)}
        settings["bounds"] = [_brief(threat.lower), _brief(threat.upper)]
    return dict(json.loads(json.dumps(settings, default=float)))


def _brief(values: Tensor) -> str:
    return repr(values.item()) if values.numel() == 1 else digest([values])
