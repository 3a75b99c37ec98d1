"""Errors that a model accepts, where it could have rejected them.

A wrong class has to beat both the label and the reject output. Which class can do so is hard to
tell from the clean row, so each gets a whole descent on its margin against both. The nearest class
then gets Orthogonal PGD (Bryniarski et al. 2022), which works on one of the two at a time without
undoing the other.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from brinkline.attacks.descent import Descent
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.rows import per_row
from brinkline.search.batches import leading_classes
from brinkline.search.loop import run
from brinkline.search.rule import Batch, Jobs, Seen, State

STEPS = 50


def accepted(judge: Judge, *, steps: int = STEPS, restarts: int = 1, candidates: int = 9) -> None:
    problem = judge.problem
    likeliest = leading_classes(problem.goal, problem.surrogate.scores(problem.x), candidates)
    has_rivals = int((~problem.goal.wanted[0]).sum()) > 1  # besides the label
    for attempt in range(restarts):
        rows = judge.standing()
        # Class by class, so that a row that falls is spared the others.
        pairs, aims = rows.repeat(likeliest.shape[1]), likeliest[rows].T
        start = None if attempt else problem.x[pairs]
        jobs = Jobs.on(problem, pairs, aims.flatten(), attempt, start)
        gaps = run(whole_descent(steps), judge, jobs).score.view_as(aims)
        if has_rivals:
            nearest = aims.gather(0, gaps.argmin(0, keepdim=True))[0]
            rule = Orthogonal(steps, model=problem.surrogate)
            run(rule, judge, Jobs.on(problem, rows, nearest, attempt))


def whole_descent(steps: int = STEPS) -> Descent:
    return Descent(steps, lengths=(1, 1), softnesses=(0.2, 0.2), momentum=0.5)


@dataclass(kw_only=True)
class Orthogonal(Descent):
    """With momentum, unlike the paper's: without it, steps zigzag between the two tasks."""

    model: Model
    lengths: tuple[float, float] = (0.5, 0.5)
    momentum: float = 0.8

    def loss(self, state: State, batch: Batch, logits: Tensor) -> Tensor:
        return _tasks(batch, logits)[0]

    def advance(self, state: Any, batch: Batch, seen: Seen) -> Tensor:
        _, _, detector = self.model.gradient(state.point, lambda logits: _tasks(batch, logits)[1])
        fooled = per_row(seen.loss < 0, detector)
        lowered = torch.where(fooled, detector, seen.gradient)
        kept = EUCLIDEAN.steepest(torch.where(fooled, seen.gradient, detector))
        # The paper always projects. A step that helps both tasks is left whole here.
        direction = lowered - kept * per_row(dot(lowered, kept).clamp_max(0), kept)
        return super().advance(state, batch, replace(seen, gradient=direction))


def _tasks(batch: Batch, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The classifier's margin against the aim, and the detector's against either answer."""
    label = batch.goal.label[:, None]
    right, aimed = logits.gather(1, label)[:, 0], logits.gather(1, batch.aim[:, None])[:, 0]
    rivals = logits.masked_fill(batch.goal.wanted.scatter(1, label, True), -torch.inf)
    return right - aimed, rivals.amax(1) - torch.where(right > aimed, right, aimed)
