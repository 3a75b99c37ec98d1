"""A few steps towards every class that could be reached, to pick the runners of a race."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from brinkline.attacks.descent import Descent, Moving, smooth_margin
from brinkline.core.goal import ANY_CLASS
from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.evaluation.racing.field import Field
from brinkline.search.batches import Linearised
from brinkline.search.loop import run
from brinkline.search.rule import Batch, Jobs
from brinkline.search.shortlist import rough_slopes

# With more wrong classes than this, random probes tell which are worth a gradient.
_FEW_CLASSES = 24
_PROBES = 32
# Covers the probes' error: 32 of them understate a class's sensitivity this much once in 1,000.
_PROBE_SLACK = 1.6
_FEWEST_BENDS = 4


def scout(judge: Judge, width: int) -> tuple[Field, float]:
    """Each standing row's `width` nearest classes, with the best point found towards each.

    Also how far the loss bends: the share of their progress that the most surprising scouts made
    after the first step.
    """
    first = glance(judge)
    field = _each_class(judge, first.standing(judge), width)
    # Which of a fallen row's other scouts ran depends on the batch size.
    bends = torch.cat([first.take(indices(judge.success[first.row])).bends(), field.bends()])
    # A target's margin bends on any model, as one rival after another takes the lead.
    if len(bends) < _FEWEST_BENDS or judge.problem.goal.targeted:
        return field, 0
    return field, float(bends.nan_to_num().quantile(0.9))


def _each_class(judge: Judge, field: Field, width: int) -> Field:
    wanted = judge.problem.goal.wanted[field.row]
    if len(field) == 0 or (rivals := int(wanted[0].sum())) == 1:
        return field
    if rivals > _FEW_CLASSES:
        return _in_waves(judge, field, width)
    aims = wanted.byte().topk(rivals).indices
    return _nearest(judge, [field, _send(judge, field.row, aims)], width)


def glance(judge: Judge, aim: Tensor | None = None) -> Field:
    """One scout for each standing row: towards its entry in `aim`, or else its likeliest error."""
    rows = judge.standing()
    aims = torch.full_like(rows, ANY_CLASS) if aim is None else aim[rows]
    if len(rows) == 0:
        gap = judge.distance[rows]
        return Field(rows, aims, gap, gap, gap, judge.problem.x[rows])
    return _send(judge, rows, aims[:, None])


def _nearest(judge: Judge, fields: list[Field], width: int) -> Field:
    field = Field.joined(fields)
    return field.take(indices((field.rank_in_row() < width) & ~judge.success[field.row]))


def _in_waves(judge: Judge, field: Field, width: int) -> Field:
    """The classes that seem nearest, until the rest are beyond what any search has closed."""
    wanted, part = judge.problem.goal.wanted, judge.problem.take(field.row)
    logits = part.surrogate.scores(part.x).to(part.x)
    sensitivity, effort = logits.new_ones(wanted.shape), logits.new_full(wanted.shape, torch.inf)
    sensitivity[field.row] = rough_slopes(part, logits, _PROBES)
    effort[field.row] = part.goal.gaps(logits).nan_to_num() / sensitivity[field.row]
    effort.masked_fill_(~wanted, torch.inf)
    reach = torch.zeros_like(judge.distance)
    limit = torch.full_like(reach, torch.inf)
    while True:
        nearest, aims = effort.topk(width, largest=False)
        rows, rank = ((nearest < limit[:, None]) & ~judge.success[:, None]).nonzero().unbind(1)
        if len(rows) == 0:
            return field
        effort[rows, aims[rows, rank]] = torch.inf
        wave = _send(judge, rows, aims[rows, rank, None])
        closed = (wave.clean_gap - wave.gap) / sensitivity[wave.row, wave.aim]
        reach.scatter_reduce_(0, wave.row, closed, "amax")
        limit = _PROBE_SLACK * reach
        field = _nearest(judge, [field, wave], width)


def _send(judge: Judge, rows: Tensor, aims: Tensor) -> Field:
    """One step from each row towards each of its aims, and more where that closes half the gap."""
    problem, model = judge.problem, judge.problem.surrogate

    def attempt() -> list[Field]:
        size = model.meter.batch_size
        batches = zip(rows.split(size), aims.split(size), strict=True)
        return [step for batch in batches for step in _first_steps(judge, *batch)]

    field = Field.joined(model.within_memory(attempt))
    hopeful = indices(~(2 * field.gap >= field.clean_gap))
    # The nearest first, so that a row that falls is spared its other classes.
    hopeful = hopeful[field.rank_in_row()[hopeful].argsort(stable=True)]
    pairs = field.take(hopeful)
    # Steps that cross the whole ball, with hardly any momentum, settle soonest. But a target has
    # many rivals, between which such steps swing to and fro.
    length, momentum = (0.8, 0.5) if problem.goal.targeted else (3, 0.1)
    rule = _Onward(
        8, (length, length), (0.2, 0.2), momentum, gives_up_from=1, clean_gap=pairs.clean_gap
    )
    outcome = run(rule, judge, Jobs.on(problem, pairs.row, pairs.aim, start=pairs.point))
    field.gap = field.gap.fmin(field.clean_gap)
    field.improve(hopeful, outcome)
    return field


@torch.no_grad()
def _first_steps(judge: Judge, rows: Tensor, aims: Tensor) -> Iterator[Field]:
    """For each column of `aims`, the point that would be best on a linear model.

    One forward pass of the clean rows serves all the gradients.
    """
    problem = judge.problem
    goal, region = problem.goal.take(rows), problem.threat.around(problem.x[rows])
    here = Linearised(problem.surrogate, region.origin)
    for aim in aims.unbind(1):
        point = region.lowest_along(here.gradient(partial(smooth_margin, goal, aim, 1.0)))
        logits = problem.surrogate(point)
        gap = goal.margin(logits, aim).to(point)
        # A win by any class is for the judge, and so are ties and NaN outputs.
        doubtful = indices(~(goal.margin(logits) > 0) & ~judge.success[rows])
        judge.submit(rows[doubtful], point[doubtful])
        clean_gap = goal.margin(here.logits, aim).to(point).nan_to_num()
        yield Field(rows, aim, clean_gap, gap, gap, point)


@dataclass(kw_only=True)
class _Onward(Descent):
    """Carries on from a first step, and counts that step's progress as its own."""

    clean_gap: Tensor  # per job

    def _to_come(self, state: Moving, batch: Batch) -> Tensor:
        return (self.clean_gap[batch.job] - state.best_gap) / (batch.step + 1)
