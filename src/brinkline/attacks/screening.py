"""Rows that no gradient method will break, told from two gradients."""

from functools import partial

import torch
from torch import Tensor

from brinkline.attacks.first_look import Look
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.problem import Problem
from brinkline.core.rows import indices, spread
from brinkline.search.batches import in_batches

_SAME_WAY = 0.8  # the least cosine between the two gradients
_SPARE = 0.25  # times the linear model's whole gain
_PILOT_ROWS = 16
_COST = 2  # of screening a row, in steps


def within_reach(problem: Problem, look: Look, steps: int) -> Look:
    """The rows that `steps` steps may break. Where a few show that screening cannot pay, all."""
    places = torch.arange(len(look), device=look.row.device)
    ruled_out = torch.zeros_like(places, dtype=torch.bool)

    def screen(chosen: Tensor) -> None:
        if len(chosen):
            work = partial(_is_out_of_reach, problem, look)
            ruled_out[chosen] = in_batches(problem.surrogate, chosen, work)

    pilot = spread(places, _PILOT_ROWS)
    screen(pilot)
    if steps * ruled_out.sum() >= _COST * len(pilot):
        screen(places[~torch.isin(places, pilot)])
    return look.take(indices(~ruled_out))


def _is_out_of_reach(problem: Problem, whole: Look, places: Tensor) -> Tensor:
    """Takes a second gradient at the corner: the best point, if the model were linear.

    The two must agree, which on a rugged net they do not. And the margin there must exceed all
    that the second promises, plus the error of the first, plus some to spare.
    """
    look = whole.take(places)
    region = problem.threat.around(problem.x.index_select(0, look.row))
    corner = region.lowest_along(look.gradient)
    expected = dot(look.gradient, region.origin - corner)
    is_far = look.margin > (1 + _SPARE) * expected
    far = indices(is_far)
    if len(far):
        look, region, expected = look.take(far), region.take(far), expected[far]
        goal, corner = problem.goal.take(look.row), corner.index_select(0, far)
        logits, odds, gradient = problem.surrogate.gradient(corner, goal.log_odds)
        error = (look.odds - odds - expected).abs()
        further = dot(gradient, corner - region.lowest_along(gradient))
        agree = dot(EUCLIDEAN.steepest(look.gradient), EUCLIDEAN.steepest(gradient)) > _SAME_WAY
        is_far[far] = agree & (goal.margin(logits) > further + error + _SPARE * expected)
    return is_far
