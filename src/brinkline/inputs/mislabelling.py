"""Tell labels that do not fit the model from a model that is merely poor."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.findings import Finding

KIND = "near-chance"
_ROWS_TO_TELL = 20  # chance from skill
_LOOKS = (8, 32, 256)  # rows in all; most models are cleared by the first


def check_labels(
    answer: Callable[[Tensor], Tensor], y: Tensor, classes: int, reject: int | None
) -> list[Finding]:
    """Asks for the answers on a few rows, and says at once if they are near chance."""
    if len(y) < _ROWS_TO_TELL:
        return []
    order = randomness.row_keys(0, len(y)).argsort()
    answers, chance = y[:0], _chance(classes)
    for count in _LOOKS:
        rows = order[:count]
        if len(rows) > len(answers):
            answers = torch.cat([answers, answer(rows[len(answers) :])])
        spread = math.sqrt(chance * (1 - chance) / len(rows))
        if (answers == y[rows]).float().mean() > chance + 3 * spread + 0.5 / len(rows):
            return []
    findings = near_chance(answers, y[rows], classes, reject)
    for finding in findings:
        logging.getLogger("brinkline").warning(finding.message)
    return findings


def near_chance(answers: Tensor, y: Tensor, classes: int, reject: int | None) -> list[Finding]:
    """Rows whose answer is negative or a rejection have none, and are left out."""
    answered = (answers >= 0) & (answers != (-1 if reject is None else reject % classes))
    answers, y = answers[answered], y[answered]
    accuracy = _share(answers == y)
    if len(y) < _ROWS_TO_TELL or accuracy >= _chance(classes):
        return []
    message = f"Clean accuracy is {accuracy:.1%} on {len(y):,} rows, about chance or below. "
    return [Finding(KIND, message + _likely_cause(answers, y))]


def _likely_cause(answers: Tensor, y: Tensor) -> str:
    if _share(answers == answers.mode().values) > 0.9:
        return (
            f"The model answers class {int(answers.mode().values)} to nearly all: check its "
            "weights, and the data's range and normalisation (mean=, std=)."
        )
    if y.min() > 0 and (shifted := _share(answers == y - 1)) > 0.5:
        return f"The labels seem to count from 1: with 1 subtracted, it would be {shifted:.1%}."
    pairs, counts = torch.stack([y, answers]).unique(dim=1, return_counts=True)
    usual = counts.new_zeros(int(y.max()) + 1).scatter_reduce_(0, pairs[0], counts, "amax")
    if usual[usual > 1].sum() > 0.7 * len(y):
        label, answer = pairs[:, counts.masked_fill(pairs[0] == pairs[1], 0).argmax()].tolist()
        return (
            "The classes seem to be in another order than the model's: rows labelled "
            f"{label} are mostly answered with {answer}."
        )
    return (
        "Check that the weights are loaded, the order and numbering of the classes, and the "
        "normalisation (mean=, std=)."
    )


def _chance(classes: int) -> float:
    return min(1.2 / classes, 0.55) + 0.02


def _share(mask: Tensor) -> float:
    return float(mask.double().mean())
