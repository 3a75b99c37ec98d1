"""Rows that no gradient method will break, told from two gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.rows import Rows, indices
from brinkline.core.threat import ALL_THE_WAY, Region
from brinkline.search.batches import for_each_batch

_SAME_WAY = 0.8  # the least cosine between the two gradients
_SPARE = 0.25  # times the linear model's whole gain
_REMOTE = 2 / 3  # of a row's margin, left at the best point of a linear model


@dataclass
class Hopefuls(Rows):
    row: Tensor
    margin: Tensor  # at the clean row
    gradient: Tensor  # of the odds there
    is_remote: Tensor  # it seems far from the boundary, but is too rugged to tell


def within_reach(judge: Judge) -> Hopefuls:
    """The standing rows that may be broken."""
    problem = judge.problem
    hopeful, gradients = ~judge.success, torch.empty_like(problem.x)
    margins, remote = problem.x.new_zeros(len(problem)), torch.zeros_like(hopeful)

    def look(rows: Tensor) -> None:
        goal = problem.goal.take(rows)
        region = problem.threat.around(problem.x.index_select(0, rows))
        logits, odds, gradient = problem.surrogate.gradient(region.origin, goal.log_odds)
        gradients.index_copy_(0, rows, gradient)
        corner = _best_if_linear(region, gradient)
        first = _Look(goal, region, odds, gradient, corner, dot(gradient, region.origin - corner))
        margins[rows] = margin = goal.margin(logits).to(margins)
        far = indices(margin > (1 + _SPARE) * first.expected)
        if len(far):
            out_of_reach, left = first.take(far).look_again(problem.surrogate)
            hopeful[rows[far]], remote[rows[far]] = ~out_of_reach, left > _REMOTE * margin[far]

    for_each_batch(judge, look)
    return Hopefuls(problem.all_rows(), margins, gradients, remote).take(indices(hopeful))


@dataclass
class _Look(Rows):
    """What the gradient at the clean rows promises."""

    goal: Goal
    region: Region
    odds: Tensor
    gradient: Tensor
    corner: Tensor  # the best point, if the model is linear
    expected: Tensor  # the fall in the odds there

    def look_again(self, model: Model) -> tuple[Tensor, Tensor]:
        """Which rows are out of reach, and the margin at the corner.

        The two gradients must agree, which on a rugged net they do not. And the margin there must
        exceed all that the second promises, plus the error of the first, plus some to spare.
        """
        logits, odds, gradient = model.gradient(self.corner, self.goal.log_odds)
        error = (self.odds - odds - self.expected).abs()
        further = dot(gradient, self.corner - _best_if_linear(self.region, gradient))
        agree = dot(EUCLIDEAN.steepest(self.gradient), EUCLIDEAN.steepest(gradient)) > _SAME_WAY
        margin = self.goal.margin(logits)
        return agree & (margin > further + error + _SPARE * self.expected), margin


def _best_if_linear(region: Region, gradient: Tensor) -> Tensor:
    return region.project(torch.add(region.origin, region.steepest(gradient), alpha=-ALL_THE_WAY))
