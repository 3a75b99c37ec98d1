"""The keywords that every entry point takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import torch

from brinkline.evaluation.running.team import Team


@dataclass
class Run:
    """How a call is carried out. None of this changes a finished run's verdicts."""

    overwrite: bool = False
    deadline: float = math.inf  # on the monotonic clock
    command: str | None = None
    folder: Path | None = None
    team: Team = field(default_factory=Team)


class Common(TypedDict, total=False):
    # The threat
    bounds: Any
    targets: Any
    reject: int | None
    frozen: Any  # columns, by name or index
    integer: Any
    pixels: str | None
    queries: int | None  # per row, for everything; the model is then asked and never looked into
    # The model
    weights: Any
    trust_code: bool
    mean: Any
    std: Any
    surrogate: Any  # a model for the searches to run on, in any form that the model may take
    # The data
    limit: int | None
    label: Any  # a table's column
    labels: Any  # a file
    resize: int | None
    crop: int | None
    # The work
    seed: int
    batch_size: int | None
    device: str | torch.device | None
    progress: Callable[[int, int], None] | None  # told the rows done and the rows in all
    # `entry_point` turns these five into `run`
    out: str | PathLike[str] | None
    overwrite: bool
    time_limit: float | None
    devices: Any
    command: str | None
    run: Run


OF_THE_RUN = frozenset({"out", "overwrite", "time_limit", "devices", "command"})
