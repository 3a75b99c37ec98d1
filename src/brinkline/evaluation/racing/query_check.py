"""The surest sign of masking: a search without gradients does better than one with them."""

from functools import partial

import torch
from torch import Tensor

from brinkline.attacks.square import SQUARE_RULES
from brinkline.core.judge import Judge
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.rows import indices
from brinkline.evaluation.racing.field import Field
from brinkline.search.batches import in_batches
from brinkline.search.loop import Keep, Outcome, run
from brinkline.search.rule import Jobs
from brinkline.search.softening import softened

# Queries, and how much of the gradients' progress they must make on a quarter of the pairs.
# The first test is cheap and lets nearly all healthy models go; the second decides.
_TESTS = ((12, 0.5), (300, 1.15))
_TESTS_ON_SUSPICION = ((60, 0.7), _TESTS[1])  # twelve queries can miss a shattered gradient
# Without softening, dead units can hide breaks that only a long query search shows.
_LONG_TEST = ((1500, 1.02),)
_LINEAR = 0.15  # the share of a gain that the clean gradient may leave unexplained
_STRAIGHT = 0.9  # the least cosine between two gradients of a nearly linear model


def queries_beat_gradients(judge: Judge, pairs: Field, is_suspect: bool) -> bool:
    problem, by_gradient = judge.problem, pairs.clean_gap - pairs.gap
    if not problem.surrogate.differentiable:
        return True
    if len(pairs) == 0:
        return False
    jobs, square = Jobs.on(problem, pairs.row, pairs.aim), SQUARE_RULES[problem.threat.norm]
    tests = _TESTS_ON_SUSPICION if is_suspect else _TESTS
    for queries, share in _LONG_TEST if _bends_unsoftened(judge, pairs) else tests:
        outcome = run(square(queries, first_share=0.1), judge, jobs, Keep.LOWEST_GAP)
        fooling = indices(outcome.score <= 0)
        judge.submit(pairs.row[fooling], outcome.point[fooling])
        as_far = pairs.clean_gap - torch.fmin(outcome.score, pairs.clean_gap) >= share * by_gradient
        if 4 * int(as_far.sum()) <= len(pairs) or _is_plainly_linear(judge, pairs, outcome):
            return False
    return True


def _is_plainly_linear(judge: Judge, pairs: Field, queried: Outcome) -> bool:
    """Whether one gradient accounts for what both searches gained, so that none can gain more."""
    x = judge.problem.x[pairs.row]
    gradient = _gradients(judge, pairs, x)
    for point, gap in ((pairs.point, pairs.gap), (queried.point, queried.score)):
        gained = pairs.clean_gap - gap
        error = (dot(gradient, x - point) - gained).abs()
        if not error.sum() < _LINEAR * gained.abs().sum():
            return False
    return True


def _bends_unsoftened(judge: Judge, pairs: Field) -> bool:
    """Whether the model is far from linear, through activations that softening does not know."""
    x = judge.problem.x[pairs.row]
    plain = _gradients(judge, pairs, x)
    if not torch.equal(plain, _gradients(judge, pairs, x, soft=True)):
        return False
    further = _gradients(judge, pairs, pairs.point)
    return bool(dot(EUCLIDEAN.steepest(plain), EUCLIDEAN.steepest(further)).median() < _STRAIGHT)


def _gradients(judge: Judge, pairs: Field, points: Tensor, soft: bool = False) -> Tensor:
    problem, plain = judge.problem, judge.problem.surrogate

    def of(places: Tensor) -> Tensor:
        x, goal = points[places], problem.goal.take(pairs.row[places])
        model = softened(plain, x.new_ones(len(x))) if soft else plain
        return model.gradient(x, partial(goal.margin, aim=pairs.aim[places]))[2]

    return in_batches(plain, torch.arange(len(pairs), device=points.device), of)
