"""DeepFool (Moosavi-Dezfooli et al. 2016): step to the nearest linearised boundary, and repeat.

Two changes save most of its passes. A class that seems far away, by the slopes seen so far, is not
linearised. And later steps make up for the values that the box holds still, where the paper's fall
short by that much each time.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from brinkline.core.goal import Goal, rounding_noise
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.norms import LINF, clip
from brinkline.core.region import Region
from brinkline.core.rows import Rows, indices, per_row
from brinkline.search.batches import Linearised, for_each_batch, leading_classes
from brinkline.search.disputes import press_on

# A class is linearised again if, by its last slope, it is within this factor of the nearest.
_CONTENDER = 1.25
# The likeliest classes are always linearised. The rest are taken to be this much steeper.
_LIKELIEST, _UNSEEN_STEEPNESS = 3, 1.2
# Each step adds this share of the distance so far, or a curved boundary is never quite reached.
_NUDGE = 2e-3
# These keep the paper's length: far from the boundary, a full step tends to overshoot.
_CAUTIOUS_STEPS = 2


@dataclass
class _Walk(Rows):
    row: Tensor
    goal: Goal
    region: Region
    point: Tensor
    logits: Tensor  # at the point
    aims: Tensor  # (rows, candidates)
    slopes: Tensor  # of the margin to each aim, when last measured

    def distances(self) -> Tensor:
        """To each aim's boundary, if the model were linear."""
        gaps = self.goal.gaps(self.logits).gather(1, self.aims)
        return ((gaps + 2 * rounding_noise(self.logits)[:, None]) / self.slopes).nan_to_num(
            torch.inf, torch.inf
        )


def deepfool(
    judge: Judge, *, steps: int = 50, candidates: int = 9, overshoot: float = 0.02
) -> None:
    problem, model = judge.problem, judge.problem.surrogate

    def attack(rows: Tensor) -> None:
        origin, goal = problem.x.index_select(0, rows), problem.goal.take(rows)
        region, here = problem.threat.around(origin), Linearised(model, origin)
        aims = leading_classes(goal, here.logits, candidates)
        walk = _Walk(rows, goal, region, origin, here.logits, aims, origin.new_zeros(aims.shape))
        nearest, everyone = _Nearest(walk, step=0), torch.arange(len(rows), device=rows.device)
        for column, gradient in enumerate(here.margin_gradients(goal, aims[:, :_LIKELIEST])):
            nearest.consider(everyone, column, gradient)
        walk.slopes[:, _LIKELIEST:] = _UNSEEN_STEEPNESS * walk.slopes.amax(1, keepdim=True)
        nearest.consider_contenders(model, here, everyone, first=_LIKELIEST)
        for step in range(steps):
            move = nearest.move()
            walk.point = walk.region.clip(walk.point.add(move, alpha=1 + overshoot))
            here = Linearised(model, walk.point)
            walk.logits = here.logits
            fooled = walk.goal.is_clearly_met(walk.logits)
            ended, points = walk.row[fooled], walk.point.index_select(0, indices(fooled))
            disputed = ~judge.submit(ended, points)
            press_on(judge, ended[disputed], points[disputed])
            left = indices(~fooled & (LINF.size(move) > 0))
            if len(left) == 0:
                return
            walk = walk.take(left)
            nearest = _Nearest(walk, step + 1)
            nearest.consider_contenders(model, here, left)

    for_each_batch(judge, attack)


class _Nearest:
    """Per row, the nearest of the boundaries that have been linearised at its point."""

    def __init__(self, walk: _Walk, step: int) -> None:
        self.walk, self.norm = walk, walk.region.threat.norm
        self.is_cautious = step < _CAUTIOUS_STEPS
        self.limits = walk.region.gradient_limits(walk.point)
        self.distance = walk.point.new_full((len(walk.row),), torch.inf)
        self.slope = torch.zeros_like(self.distance)  # among the values that are free to move
        self.gradient = torch.zeros_like(walk.point)  # to step along

    def consider(self, places: Tensor, column: Tensor | int, gradient: Tensor) -> None:
        walk, whole = self.walk, len(places) == len(self.walk.row)
        free = clip(
            gradient, *(end if whole else end.index_select(0, places) for end in self.limits)
        )
        walk.slopes[places, column] = slope = self.norm.slope(free)
        distance = walk.distances()[places, column].to(self.distance)
        nearer = indices(distance < self.distance[places])
        rows, direction = places[nearer], gradient if self.is_cautious else free
        self.distance[rows], self.slope[rows] = distance[nearer], slope[nearer]
        self.gradient.index_copy_(0, rows, direction.index_select(0, nearer))

    def consider_contenders(
        self, model: Model, here: Linearised, among: Tensor, first: int = 0
    ) -> None:
        """`among` says where in `here` the walk's rows are."""
        walk = self.walk
        distances, columns = walk.distances()[:, first:].sort(stable=True)
        for distance, column in zip(distances.unbind(1), (columns + first).unbind(1), strict=True):
            places = indices(distance <= _CONTENDER * self.distance)
            if len(places) == 0:
                return
            goal, aim = walk.goal.take(places), walk.aims[places, column[places]]
            margin = partial(goal.margin, aim=aim)
            # A backward pass through all of `here`, or a pass each way for these rows alone.
            if 2 * len(places) > len(here.logits):
                gradient = here.gradient_at(among[places], margin)
            else:
                _, _, gradient = model.gradient(walk.point.index_select(0, places), margin)
            self.consider(places, column[places], gradient)

    def move(self) -> Tensor:
        nudge = _NUDGE * self.walk.region.distance(self.walk.point)
        length = (self.distance + nudge).nan_to_num(0, 0)
        if self.is_cautious:
            length *= (self.slope / self.norm.slope(self.gradient)).nan_to_num()
        return self.norm.steepest(self.gradient).mul_(per_row(-length, self.gradient))
