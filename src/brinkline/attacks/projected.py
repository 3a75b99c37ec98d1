"""The step of BIM and PGD: along the steepest direction of the cross-entropy, then projected.

That direction is taken from the log-odds, where a saturated softmax cannot round it to zero.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core import randomness
from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.model import Forward, Meter, Model
from brinkline.core.problem import Problem
from brinkline.core.region import Region
from brinkline.core.threat import Threat
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Batch, Jobs, Rule, Seen, State

CROSSING = 2.5  # radii, in all. By Madry et al.'s rule the steps cross the ball, with some to spare


def step_share(steps: int) -> float:
    """The default length of a step, in radii."""
    return min(1.0, CROSSING / steps)


@dataclass
class ProjectedGradient(Rule[State]):
    steps: int
    step_size: float | None = None  # in the data's units
    random_start: bool = False
    ends_on_fresh_point = True

    def start(self, batch: Batch, given: Tensor | None) -> State:
        region = batch.region
        return State(region.random_point(batch.key) if self.random_start else region.origin)

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return batch.goal.log_odds(logits)

    def advance(self, state: State, batch: Batch, seen: Seen) -> Tensor:
        state.point = self.step(batch.region, state.point, seen.gradient)
        return batch.step + 1 >= self.steps

    def step(self, region: Region, point: Tensor, gradient: Tensor) -> Tensor:
        if self.step_size is None:
            direction, length = region.steepest(gradient), step_share(self.steps)
        else:
            direction, length = region.threat.norm.steepest(gradient), self.step_size
        return region.project(torch.add(point, direction, alpha=-length))


def training_examples(
    rule: ProjectedGradient,
    logits_of: Forward,
    x: Tensor,
    y: Tensor,
    *,
    classes: int,
    threat: Threat,
    seed: int,
) -> Tensor:
    """Each row's last iterate, whether it fools the model or not: what training needs."""
    model = Model(logits_of, Meter(batch_size=len(x)))
    key = randomness.row_keys(seed, len(x)).to(x.device)
    problem = Problem(x, Goal.avoid(y, classes), key, threat, model, model)
    return run(rule, Judge(problem), Jobs.on(problem, problem.all_rows()), Keep.LAST).point
