"""What one gradient at the clean rows tells."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.goal import rounding_noise
from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import Rows, indices
from brinkline.search.batches import for_each_batch


@dataclass
class Look(Rows):
    row: Tensor
    margin: Tensor  # with room for rounding
    odds: Tensor
    gradient: Tensor  # of the odds

    def __len__(self) -> int:
        return len(self.row)


def first_look(judge: Judge) -> Look:
    """At the standing rows."""
    problem, standing = judge.problem, judge.standing()
    margin, odds = problem.x.new_empty(2, len(problem))
    gradient = torch.empty_like(problem.x)

    def look(rows: Tensor) -> None:
        goal, origin = problem.goal.take(rows), problem.x.index_select(0, rows)
        logits, loss, found = problem.surrogate.gradient(origin, goal.log_odds)
        margin[rows] = (goal.margin(logits) + 2 * rounding_noise(logits)).to(margin)
        odds[rows] = loss.to(odds)
        gradient.index_copy_(0, rows, found)

    for_each_batch(judge, look)
    return Look(problem.all_rows(), margin, odds, gradient).take(standing)


def with_distances(problem: Problem, look: Look) -> tuple[Look, Tensor, Tensor]:
    """The rows that their gradient can move, their distance if linear, and their box's reach."""
    region = problem.threat.around(problem.x.index_select(0, look.row))
    slope = problem.threat.norm.slope(region.unblocked(look.gradient, region.origin))
    moving, reach = indices(slope > 0), region.reach()
    distance = (look.margin / slope).fmin(reach).clamp_min(1e-9)
    return look.take(moving), distance[moving], reach[moving]
