"""Carry out a recipe: in memory, or into a folder that keeps its checkpoints and its model."""

import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.files import digest
from brinkline.core.model import is_out_of_memory
from brinkline.inputs import probes
from brinkline.inputs.borrowing import own_process_state
from brinkline.training import folder
from brinkline.training.blueprint import set_memory_format
from brinkline.training.declaring import declare
from brinkline.training.job import Job, TrainingWarning
from brinkline.training.recipes import RECIPES

_CHECKED_ROWS = 256


class _AlreadyTrained(Exception):
    pass


def cook(name: str, job: Job, options: dict[str, Any]) -> nn.Module:
    try:
        model = RECIPES[name](job, **options).eval()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        # A smaller batch would train another model, so that choice is the user's.
        raise InputError(
            f"training ran out of memory with {job.batch_size} rows in a step; lower batch_size= "
            "(--batch-size)"
        ) from error
    model.zero_grad()
    set_memory_format(model, torch.contiguous_format)
    rows = torch.randperm(len(job.x), generator=torch.Generator().manual_seed(0))[:_CHECKED_ROWS]
    outputs = job.by_batch(partial(folder.outputs_on, model), job.x[rows])
    answers = job.blueprint.reader.scores(outputs).argmax(1)
    if len(answers.unique()) == 1:
        job.warnings.append(
            f"The model gives one answer to all of {len(rows)} training rows, so it has learned "
            "nothing. Try more epochs, a lower rate or a smaller radius."
        )
    return model


def cook_into(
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
    obstacle, claimed = _obstacle(untrained, sample), False

    def claim() -> None:
        nonlocal claimed
        settings = _settings(name, job, options, untrained)
        if folder.claim(place, settings, folder.outputs_on(untrained, probe)):
            raise _AlreadyTrained
        claimed = True
        if obstacle is not None:
            warnings.warn(_needs_factory(obstacle, place), TrainingWarning, stacklevel=2)

    job.checkpoints, job.before_training = place / folder.CHECKPOINTS, claim
    try:
        model = cook(name, job, options)
    except InputError:
        if claimed:
            folder.release(place)
        raise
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
