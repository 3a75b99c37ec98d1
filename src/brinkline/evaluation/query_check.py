"""The surest sign of masking: a search without gradients does better than one with them."""

import torch
from torch import Tensor

from brinkline.attacks.square import SQUARE_RULES
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.rows import indices
from brinkline.evaluation.field import Field
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Jobs
from brinkline.search.softening import softened

# Queries, and how much of the gradients' progress they must make on a quarter of the pairs.
# The first test is cheap and lets nearly all healthy models go; the second decides.
_TESTS = ((12, 0.5), (300, 1.15))
# Without softening, dead units can hide breaks that only a long query search shows.
_LONG_TEST = ((1500, 1.02),)
_STRAIGHT = 0.9  # the least cosine between two gradients of a nearly linear model


def queries_beat_gradients(judge: Judge, pairs: Field) -> bool:
    problem, by_gradient = judge.problem, pairs.clean_gap - pairs.gap
    if not problem.surrogate.differentiable:
        return True
    if len(pairs) == 0:
        return False
    jobs, square = Jobs.on(problem, pairs.row, pairs.aim), SQUARE_RULES[problem.threat.norm]
    for queries, share in _LONG_TEST if _bends_unsoftened(judge, pairs) else _TESTS:
        outcome = run(square(queries, first_share=0.1), judge, jobs, Keep.LOWEST_GAP)
        fooling = indices(outcome.score <= 0)
        judge.submit(pairs.row[fooling], outcome.point[fooling])
        as_far = pairs.clean_gap - torch.fmin(outcome.score, pairs.clean_gap) >= share * by_gradient
        if 4 * int(as_far.sum()) <= len(pairs):
            return False
    return True


def _bends_unsoftened(judge: Judge, pairs: Field) -> bool:
    """Whether the model is far from linear, through activations that softening does not know."""
    part = judge.problem.take(pairs.row[: judge.problem.surrogate.meter.batch_size])
    aim, model = pairs.aim[: len(part)], part.surrogate

    def direction(model: Model, point: Tensor) -> Tensor:
        _, _, gradient = model.gradient(point, lambda logits: part.goal.margin(logits, aim))
        return EUCLIDEAN.steepest(gradient)

    plain = direction(model, part.x)
    if not torch.equal(plain, direction(softened(model, part.x.new_ones(len(part))), part.x)):
        return False
    return bool(dot(plain, direction(model, pairs.point[: len(part)])).median() < _STRAIGHT)
