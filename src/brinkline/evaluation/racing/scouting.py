"""A few steps towards every class that could be reached, to pick the runners of a race."""

from collections.abc import Iterator

import torch
from torch import Tensor

from brinkline.attacks.descent import Scout
from brinkline.core.goal import ANY_CLASS
from brinkline.core.judge import Judge
from brinkline.core.problem import Problem
from brinkline.core.rows import indices
from brinkline.evaluation.racing.field import Field
from brinkline.search.batches import Linearised
from brinkline.search.loop import run
from brinkline.search.rule import Jobs
from brinkline.search.shortlist import rough_slopes

_SCOUT = Scout(steps=8, lengths=(0.8, 0.8), momentum=0.5, gives_up_from=1)
# With more wrong classes than this, random probes tell which are worth a gradient.
_FEW_CLASSES = 24
_PROBES = 32
# Covers the probes' error: 32 of them understate a class's sensitivity this much once in 1,000.
_PROBE_SLACK = 1.6


def scout(judge: Judge, width: int) -> Field:
    """Each standing row's `width` nearest classes, with the best point found towards each."""
    problem, wanted, rows = judge.problem, judge.problem.goal.wanted, judge.standing()
    field = _send(judge, rows, torch.full_like(rows, ANY_CLASS))
    if len(field) == 0:
        return field
    clean_logits = problem.x.new_zeros(wanted.shape)
    clean_logits[field.row] = problem.surrogate.scores(problem.x[field.row]).to(clean_logits)
    gaps = problem.goal.gaps(clean_logits).nan_to_num().masked_fill(~wanted, torch.inf)
    field.started_from(gaps[field.row].amin(1))
    rivals = int(wanted[0].sum())
    if rivals == 1:
        return field
    if rivals > _FEW_CLASSES:
        sensitivity = torch.ones_like(gaps)
        part = problem.take(field.row)
        sensitivity[field.row] = rough_slopes(part, clean_logits[field.row], _PROBES)
        return _in_waves(judge, field, gaps, sensitivity, width)
    aims = gaps[field.row].topk(rivals, largest=False).indices
    return _nearest(judge, [field, _towards_each(judge, field.row, aims, gaps)], width)


def _send(judge: Judge, rows: Tensor, aim: Tensor) -> Field:
    outcome = run(_SCOUT, judge, Jobs.on(judge.problem, rows, aim))
    return Field(rows, aim, outcome.score, outcome.score, outcome.point).standing(judge)


def _nearest(judge: Judge, fields: list[Field], width: int) -> Field:
    field = Field.joined(fields)
    return field.take(indices((field.rank_in_row() < width) & ~judge.success[field.row]))


def _in_waves(judge: Judge, field: Field, gaps: Tensor, sensitivity: Tensor, width: int) -> Field:
    """The classes that seem nearest, until the rest are beyond what any search has closed."""
    effort = gaps / sensitivity
    reach = torch.zeros_like(judge.distance)
    limit = torch.full_like(reach, torch.inf)
    while True:
        nearest, aims = effort.topk(width, largest=False)
        # Rank by rank, so that a row that falls is spared its other classes.
        rank, rows = ((nearest < limit[:, None]) & ~judge.success[:, None]).T.nonzero().unbind(1)
        if len(rows) == 0:
            return field
        effort[rows, aims[rows, rank]] = torch.inf
        wave = _send(judge, rows, aims[rows, rank])
        wave.started_from(gaps[wave.row, wave.aim])
        closed = (wave.clean_gap - wave.gap) / sensitivity[wave.row, wave.aim]
        reach.scatter_reduce_(0, wave.row, closed, "amax")
        limit = _PROBE_SLACK * reach
        field = _nearest(judge, [field, wave], width)


def _towards_each(judge: Judge, rows: Tensor, aims: Tensor, gaps: Tensor) -> Field:
    """Most scouts would give up after their first step, so that step is taken for half the cost."""
    problem, model = judge.problem, judge.problem.surrogate

    def attempt() -> list[Field]:
        size = model.meter.batch_size
        batches = zip(rows.split(size), aims.split(size), strict=True)
        return [step for batch in batches for step in _first_steps(problem, *batch, gaps)]

    field = Field.joined(model.within_memory(attempt))
    hopeful = indices(~(2 * field.gap >= field.clean_gap))
    # The nearest first, so that a row that falls is spared its other classes.
    hopeful = hopeful[field.rank_in_row()[hopeful].argsort(stable=True)]
    outcome = run(_SCOUT, judge, Jobs.on(problem, field.row[hopeful], field.aim[hopeful]))
    field.started_from(field.clean_gap)
    field.improve(hopeful, outcome)
    return field


@torch.no_grad()
def _first_steps(problem: Problem, rows: Tensor, aims: Tensor, gaps: Tensor) -> Iterator[Field]:
    """For each column of `aims`. One forward pass of the clean rows serves all the gradients."""
    goal, region = problem.goal.take(rows), problem.threat.around(problem.x[rows])
    here = Linearised(problem.surrogate, region.origin)
    for aim, gradient in zip(aims.unbind(1), here.margin_gradients(goal, aims), strict=True):
        point = region.lowest_along(gradient)
        gap = goal.margin(problem.surrogate(point), aim).to(point)
        yield Field(rows, aim, gaps[rows, aim], gap, point)
