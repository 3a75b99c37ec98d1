"""`train`: a recipe, from the user's arguments to a model and its folder."""

import math
import warnings
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.inputs.arguments import read_count, read_device
from brinkline.inputs.arrays import check_size
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.data import open_data, read_data
from brinkline.inputs.options import check_options
from brinkline.inputs.tables.columns import read_columns
from brinkline.inputs.threat import read_norm, read_threat
from brinkline.search.cheap_passes import keep_freed_memory
from brinkline.training.blueprint import read_blueprint, trial_network
from brinkline.training.cooking import cook, cook_into
from brinkline.training.declaring import declarations, declare
from brinkline.training.folder import in_float32
from brinkline.training.job import Job, Progress, TrainingWarning
from brinkline.training.recipes import RECIPES

BUILT_IN_RATE, _CAUTIOUS_RATE = 4e-3, 1e-3
_OF_THE_DATA = {"label", "labels", "resize", "crop", "frozen", "integer"}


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
    with own_process_state(seed), in_float32():
        trial = trial_network(architecture)
        reading |= {"split": "train", "bounds": bounds}
        opened = open_data(data, trial, limit, torch.float32, [], reading)
        if not isinstance(opened.x, Tensor):
            check_size(data, opened.x.shape)
        x, y = read_data(opened, None, torch.float32, [])
        columns, declared = read_columns(opened.table, trial, reading), declarations(opened, trial)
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
            model = declare(cook(name, job, options), declared)
        else:
            model = cook_into(Path(out).expanduser(), name, job, options, architecture, declared)
    for message in job.warnings:
        warnings.warn(message, TrainingWarning, stacklevel=2)
    return model
