"""Rows that no gradient method will break, told from two gradients."""

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.threat import ALL_THE_WAY, Region
from brinkline.search.batches import for_each_batch

_SAME_WAY = 0.8  # the least cosine between the two gradients
_SPARE = 0.25  # times the linear model's whole gain


def within_reach(judge: Judge) -> Tensor:
    """The standing rows, less those where the model is nearly linear and the margin far too wide.

    Look at the row, and again at the point that is best if the model is linear. A row is dropped
    only if the two gradients agree, and its margin there exceeds all that the second promises, plus
    the error of the first, plus some to spare. On a rugged net the gradients do not agree.
    """
    problem, model = judge.problem, judge.problem.surrogate
    hopeful = ~judge.success

    def look(rows: Tensor) -> None:
        goal, region = problem.goal.take(rows), problem.threat.around(problem.x[rows])
        _, odds, gradient = model.gradient(region.origin, goal.log_odds)
        corner = _best_if_linear(region, gradient)
        logits, corner_odds, corner_gradient = model.gradient(corner, goal.log_odds)
        expected = dot(gradient, region.origin - corner)
        error = (odds - corner_odds - expected).abs()
        further = dot(corner_gradient, corner - _best_if_linear(region, corner_gradient))
        agree = dot(EUCLIDEAN.steepest(gradient), EUCLIDEAN.steepest(corner_gradient)) > _SAME_WAY
        hopeful[rows] = ~(agree & (goal.margin(logits) > further + error + _SPARE * expected))

    for_each_batch(judge, look)
    return problem.all_rows()[hopeful]


def _best_if_linear(region: Region, gradient: Tensor) -> Tensor:
    return region.project(torch.add(region.origin, region.steepest(gradient), alpha=-ALL_THE_WAY))
