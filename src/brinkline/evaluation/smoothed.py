"""`certify_smoothed` and `predict_smoothed`: randomized smoothing, for a model of any size."""

import math
import secrets
from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.judge import NO_ANSWER, Judge
from brinkline.core.model import Model
from brinkline.evaluation.preparing.setting import Common, Setting, open_setting
from brinkline.evaluation.results import Radii
from brinkline.evaluation.running.run import entry_point
from brinkline.evaluation.running.solving import solve
from brinkline.inputs.arguments import read_count
from brinkline.inputs.data import bytes_are_scaled
from brinkline.inputs.outputs import Form
from brinkline.inputs.tensors import Data, read_rows
from brinkline.proofs.smoothing import Smoothing

_PART_DRAWS, _MOST_PARTS = 100_000, 200
_OF_ATTACKS = ("targets", "frozen", "integer", "pixels", "surrogate", "queries")


@entry_point
def certify_smoothed(
    model: Any,
    data: Any,
    *,
    sigma: float,
    draws: int = 10_000,
    alpha: float = 0.001,
    **options: Unpack[Common],
) -> Radii:
    """Certified L2 radii for the classifier that votes over Gaussian noise of size `sigma`.

    They say nothing about `model` itself. Each is wrong with a chance of at most `alpha`.
    """
    _check(sigma, draws, alpha, options)
    with open_setting(model, data, "l2", None, **options) as setting:
        smoothing, rows = _smoothing(setting, sigma, draws, alpha), len(setting.whole)
        setting.parts = max(setting.parts, min(rows * draws // _PART_DRAWS, rows, _MOST_PARTS))

        def work(judge: Judge) -> dict[str, Tensor]:
            problem = judge.problem
            with judge.stage("votes"):
                answers, radii = zip(*map(smoothing.certify, problem.x, problem.key), strict=True)
            last = setting.logits.reader.columns - 1  # a result's name for any unseen class
            judge.clean_answer = judge.answer = problem.key.new_tensor(answers).clamp_max(last)
            return {"radius": torch.tensor(radii, dtype=torch.float64)}

        solved = solve(setting, work, sigma=sigma, draws=draws, alpha=alpha)
        fields = solved.fields()
        # Rows that a time limit left out were classified by the model, and not by a vote.
        answer = fields["answer"].masked_fill(~fields["attacked"], NO_ANSWER)
        fields |= {
            "answer": answer,
            "clean_answer": answer,
            "distance": torch.full((rows,), math.inf),
        }
        message = (
            f"These figures are about the smoothed classifier, which votes over noise of sigma "
            f"{sigma:g}. They prove nothing of the model without that vote."
        )
        fields["findings"] = [Finding("smoothing", message)] + [
            _unfinished(fields["attacked"]) if found.kind == "unfinished" else found
            for found in fields["findings"]
        ]
        return Radii(**fields, radius=solved.column("radius", torch.zeros(rows).double()))


def predict_smoothed(
    model: Any,
    data: Any,
    *,
    sigma: float,
    draws: int = 1000,
    alpha: float = 0.001,
    **options: Unpack[Common],
) -> Tensor:
    """The smoothed classifier's class for each row, or -1 where the vote is too close to call.

    `data` needs no labels. The noise is fresh unless `seed` is given, since an attacker who knows
    it can aim at it.
    """
    _check(sigma, draws, alpha, options)
    if isinstance(data, Tensor | np.ndarray):
        scales_bytes = bytes_are_scaled(options)
        data = Data(read_rows(data, options.get("limit"), torch.float32, scales_bytes, []), None)
    options.setdefault("seed", secrets.randbits(62))
    with open_setting(model, data, "l2", None, **options) as setting:
        smoothing, answers = _smoothing(setting, sigma, draws, alpha), list[int]()
        for index in range(setting.parts):
            part = setting.part(setting.rows_of(index, setting.parts))
            answers += map(smoothing.predict, part.x, part.key)
        return torch.tensor(answers)


def _check(sigma: Any, draws: Any, alpha: Any, options: Common) -> None:
    if not (isinstance(sigma, Real) and 0 < float(sigma) < math.inf):
        raise InputError(f"sigma is the noise's size in the data's units, above zero: {sigma!r}")
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 0.5):
        raise InputError(f"alpha is the chance of a wrong claim, between 0 and 0.5: {alpha!r}")
    # With fewer, even a unanimous vote would abstain.
    read_count(draws, "draws", least=math.ceil(1 - math.log2(alpha)))
    for name in _OF_ATTACKS:
        if options.get(name) is not None:
            raise InputError(f"{name} has no meaning for smoothing, which covers every L2 change")


def _smoothing(setting: Setting, sigma: float, draws: int, alpha: float) -> Smoothing:
    if setting.is_random:
        raise InputError(
            "the model's output is random, so its votes may not be independent. Give the model "
            "without its own noise: smoothing adds that"
        )
    reject, classes = setting.options.get("reject"), setting.logits.reader.classes
    reject = None if reject is None else reject % classes
    return Smoothing(partial(_answers, setting), float(sigma), int(draws), float(alpha), reject)


def _answers(setting: Setting, x: Tensor) -> Tensor:
    model = setting.whole.model
    if setting.logits.reader.form is not Form.LABELS:
        scores = model.scores(x)
        return scores.argmax(1).masked_fill_(scores.isnan().any(1), NO_ANSWER)
    # As scores, the classes that were not seen before would all vote as one.
    labels = Model(setting.classifier, model.meter).scores(x)[:, 0]
    return labels.long().masked_fill(~(labels >= 0), NO_ANSWER)


def _unfinished(voted: Tensor) -> Finding:
    message = f"The time limit came before the vote on {int((~voted).sum()):,} rows, which abstain."
    return Finding("unfinished", message, casts_doubt=True)
