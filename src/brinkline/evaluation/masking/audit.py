"""After the search: how far the remedies moved the figure, and whether signs of masking remain."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brinkline.adapt.eot import mean_logits
from brinkline.attacks.descent import Descent
from brinkline.core.errors import InputError
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.core.rows import indices, spread
from brinkline.evaluation.effort import Checks
from brinkline.evaluation.masking.signs import Sign, Signs, TextbookPgd, end_points, withstands
from brinkline.evaluation.masking.trial import with_ball
from brinkline.search.rule import Batch, State

_PLAIN_ROWS, _PLAIN_STEPS = 200, 20
_FEWEST_ROWS = 16

Offer = Callable[[Tensor, Tensor], object]  # takes rows and points, which may be breaks


@dataclass(frozen=True)
class PlainFigure:
    rows: Tensor
    chance: Tensor


def plain_figure(problem: Problem, own: Model, clean: Tensor, offer: Offer) -> PlainFigure | None:
    """What textbook PGD leaves standing, on the model's own gradient. None in a sparse norm."""
    if problem.threat.norm.sparse:
        return None
    rows = spread(problem.all_rows(), _PLAIN_ROWS)
    chance = clean[rows].float()
    right = indices(chance > 0)
    if own.differentiable and len(right):
        part = replace(problem.take(rows[right]), surrogate=own)
        with suppress(InputError, RuntimeError):
            points = end_points(part, TextbookPgd(_PLAIN_STEPS))
            chance[right] = chance[right].minimum(withstands(part, points))
            offer(rows[right], points)
    return PlainFigure(rows, chance)


def remaining_signs(
    problem: Problem, clean: Tensor, robust: Tensor, checks: Checks, offer: Offer
) -> list[Sign]:
    """The five signs, for the gradient that the search used, on rows that are right when clean."""
    most = min(checks.rows, max(_FEWEST_ROWS, int(checks.share * len(problem))))
    right = indices(clean > 0.5)
    # Only standing rows can show that the figure is too high, so half of the sample is theirs.
    standing = spread(right[robust[right] > 0.5], most // 2)
    rows = torch.cat([standing, spread(right, most - len(standing))]).unique()
    if len(rows) == 0:
        return []
    part, is_random = problem.take(rows), problem.model.votes
    sample = with_ball(part)
    if is_random:
        sample = replace(sample, surrogate=mean_logits(sample.surrogate, 2))
    signs = Signs(sample, _FromClean.lasting, checks, is_random)
    found = signs.check(robust[rows] if sample.threat is part.threat else None)
    for tried, points in signs.tries if sample.threat is part.threat else ():
        offer(rows[tried], points)
    return found


class _FromClean(Descent):
    @classmethod
    def lasting(cls, steps: int) -> "_FromClean":
        rule = cls(steps, (1, 1) if steps == 1 else (0.2, 1), (0.2, 0.2), momentum=0.6)
        rule.ends_on_fresh_point = True
        return rule

    def start(self, batch: Batch, given: Tensor | None) -> State:  # type: ignore[override]
        return super().start(batch, batch.region.origin)
