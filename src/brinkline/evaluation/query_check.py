"""The surest sign of masking: a search without gradients does better than one with them."""

import torch

from brinkline.attacks.square import SQUARE_RULES
from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.evaluation.field import Field
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Jobs

# Queries, and how much of the gradients' progress they must make on a quarter of the pairs.
# The first test is cheap and lets nearly all healthy models go; the second decides.
_TESTS = ((12, 0.5), (300, 1.15))


def queries_beat_gradients(judge: Judge, pairs: Field) -> bool:
    problem, by_gradient = judge.problem, pairs.clean_gap - pairs.gap
    if not problem.surrogate.differentiable:
        return True
    if len(pairs) == 0:
        return False
    jobs, square = Jobs.on(problem, pairs.row, pairs.aim), SQUARE_RULES[problem.threat.norm]
    for queries, share in _TESTS:
        outcome = run(square(queries, first_share=0.1), judge, jobs, Keep.LOWEST_GAP)
        fooling = indices(outcome.score <= 0)
        judge.submit(pairs.row[fooling], outcome.point[fooling])
        as_far = pairs.clean_gap - torch.fmin(outcome.score, pairs.clean_gap) >= share * by_gradient
        if 4 * int(as_far.sum()) <= len(pairs):
            return False
    return True
