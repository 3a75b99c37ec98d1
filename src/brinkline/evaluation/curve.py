"""How small a radius still breaks a row, on a sample, for the curve of accuracy against radius."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.evaluation.racing.scouting import glance

SHARES = (0.125, 0.25, 0.5, 0.75)  # of the radius
_SAMPLE_ROWS = 200


def fooled_at(
    judge: Judge, rows_in_all: int, search: Callable[[Judge], None] | None = None
) -> Tensor:
    """The least share of the radius at which a row was fooled; NaN outside the sample."""
    problem, eps = judge.problem, judge.problem.threat.eps
    assert eps is not None
    rows = indices(judge.success & (judge.distance > 0))
    rows = rows[:: max(1, len(rows) * rows_in_all // (len(problem) * _SAMPLE_ROWS))]
    least = torch.full_like(judge.distance, torch.nan).index_fill_(0, rows, 1)
    for share in reversed(SHARES):
        if len(rows) == 0:
            break
        part = replace(problem.take(rows), threat=replace(problem.threat, eps=eps * share))
        smaller = Judge(part)
        smaller.submit(part.all_rows(), part.x.lerp(judge.adversarial[rows], share))
        if search is not None:
            search(smaller)
        else:
            glance(smaller)
            glance(smaller, judge.answer[rows])
        rows = rows[smaller.success]
        least[rows] = share
    return least
