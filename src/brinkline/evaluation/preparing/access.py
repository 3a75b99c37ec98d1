"""What a model offers an attacker: gradients, scores, or only labels."""

from typing import Any, Literal

from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.model import Meter, Model
from brinkline.evaluation.preparing.surrogate import build_surrogate
from brinkline.inputs.arguments import read_count
from brinkline.inputs.classifier import Classifier, Logits
from brinkline.inputs.outputs import Reader
from brinkline.inputs.probes import is_remote
from brinkline.inputs.torch_use import TorchUse

Access = Literal["gradients", "scores", "labels"]

_LEAST_SET_UP = 8  # queries that tell how the model takes rows and what it returns
_COPYING_PASSES = 200
_BATCH_VALUES, _BATCH_ROWS = 1 << 19, 4096


def read_cap(queries: Any, rows: int) -> int | None:
    """The most queries in all, from the budget for each row."""
    if queries is None:
        return None
    least = 1 - _LEAST_SET_UP // -rows
    if read_count(queries, "queries") < least:
        raise InputError(
            f"queries must be at least {least} for {rows:,} rows: the clean rows and a few "
            "probes of the model count too"
        )
    return int(queries) * rows


def find_access(
    classifier: Classifier,
    reader: Reader,
    meter: Meter,
    rows: Tensor,
    outputs: Tensor,
    guided: bool,
) -> Access:
    """A model that can be looked into counts as giving gradients, since it may be mended.

    `outputs` are the model's on `rows`. `guided`: gradients come from a surrogate.
    """
    is_closed = meter.cap is not None or is_remote(classifier.network)
    if not is_closed and (guided or not _is_opaque(Model(classifier, meter), rows[:1])):
        return "gradients"
    scores = reader.scores(outputs)
    return "labels" if ((scores == 0) | (scores == 1)).all() else "scores"


def queried_model(
    classifier: Classifier, reader: Reader, meter: Meter, sample: Tensor, batch_size: int | None
) -> tuple[Logits, Model]:
    """As `build_surrogate`, for a model that is only asked."""
    if isinstance(classifier.network, nn.Module) and meter.affords(_COPYING_PASSES):
        logits, model = build_surrogate(classifier, reader, meter, sample, batch_size)
        model.differentiable = False
        return logits, model
    meter.batch_size = batch_size or min(max(_BATCH_VALUES // sample[0].numel(), 16), _BATCH_ROWS)
    logits = Logits(classifier, reader)
    return logits, Model(logits, meter, differentiable=False)


def _is_opaque(model: Model, row: Tensor) -> bool:
    seen = TorchUse()
    with seen:
        model.scores(row)
    return seen.is_opaque
