"""The runners of a race: (row, class) pairs, each with its best point so far."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.attacks.descent import Scout
from brinkline.core.goal import ANY_CLASS
from brinkline.core.judge import Judge
from brinkline.core.rows import Rows, group_records, indices, lowest_in_group, rank_in_group
from brinkline.search.loop import Outcome, run
from brinkline.search.rule import Jobs
from brinkline.search.shortlist import rough_slopes

_SCOUT = Scout(steps=8, lengths=(0.8, 0.8), momentum=0.5, gives_up_from=1)
# With more wrong classes than this, random probes tell which are worth a gradient.
_FEW_CLASSES = 24
_PROBES = 32
# Covers the probes' error: 32 of them understate a class's sensitivity this much once in 1,000.
_PROBE_SLACK = 1.6


@dataclass
class Field(Rows):
    row: Tensor
    aim: Tensor
    clean_gap: Tensor
    gap: Tensor
    point: Tensor

    def __len__(self) -> int:
        return len(self.row)

    def started_from(self, clean_gap: Tensor) -> None:
        self.clean_gap, self.gap = clean_gap, self.gap.fmin(clean_gap)

    def joined(self, other: "Field") -> "Field":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Field(*(torch.cat(pair) for pair in pairs))

    def standing(self, judge: Judge) -> "Field":
        return self.take(indices(~judge.success[self.row]))

    def improve(self, pairs: Tensor, outcome: Outcome) -> None:
        better = group_records(pairs, outcome.score, self.gap)
        self.point[pairs[better]] = outcome.point[better]
        self.gap[pairs[better]] = outcome.score[better]

    def progress(self) -> tuple[Tensor, Tensor]:
        """Per pair: how much of a gap is usually closed, and whether its row fell far short."""
        closed = self.clean_gap - self.gap
        own = -lowest_in_group(self.row, -closed)
        typical = own.median()
        floor = (1e-3 * self.clean_gap.median()).clamp_min(1e-30)
        return ((own + typical) / 2).clamp_min(floor), own <= typical / 4

    def rank_in_row(self) -> Tensor:
        """0 for each row's runner with the smallest gap, 1 for the next, and so on."""
        return rank_in_group(self.row, self.gap)


def scout(judge: Judge, width: int) -> Field:
    """Try every class that could be reached, and keep each standing row's `width` nearest."""
    problem, wanted, rows = judge.problem, judge.problem.goal.wanted, judge.standing()

    def send(rows: Tensor, aim: Tensor) -> Field:
        outcome = run(_SCOUT, judge, Jobs.on(problem, rows, aim))
        return Field(rows, aim, outcome.score, outcome.score, outcome.point).standing(judge)

    field = send(rows, torch.full_like(rows, ANY_CLASS))
    if len(field) == 0:
        return field
    clean_logits = problem.x.new_zeros(wanted.shape)
    clean_logits[field.row] = problem.surrogate.scores(problem.x[field.row]).to(clean_logits)
    defended = clean_logits.masked_fill(wanted, -torch.inf).amax(1, keepdim=True)
    gaps = (defended - clean_logits).nan_to_num().masked_fill(~wanted, torch.inf)
    field.started_from(gaps[field.row].amin(1))
    rivals = int(wanted[0].sum())
    if rivals == 1:
        return field
    many = rivals > _FEW_CLASSES
    sensitivity = torch.ones_like(gaps)
    if many:
        part = problem.take(field.row)
        sensitivity[field.row] = rough_slopes(part, clean_logits[field.row], _PROBES)
    effort = gaps / sensitivity
    reach = torch.full_like(judge.distance, 0 if many else torch.inf)
    limit = torch.full_like(reach, torch.inf)
    while True:
        nearest, aims = effort.topk(min(width, rivals), largest=False)
        # Rank by rank, so that a row that falls is spared its other classes.
        rank, rows = ((nearest < limit[:, None]) & ~judge.success[:, None]).T.nonzero().unbind(1)
        if len(rows) == 0:
            return field
        effort[rows, aims[rows, rank]] = torch.inf
        wave = send(rows, aims[rows, rank])
        wave.started_from(gaps[wave.row, wave.aim])
        closed = (wave.clean_gap - wave.gap) / sensitivity[wave.row, wave.aim]
        reach.scatter_reduce_(0, wave.row, closed, "amax")
        limit = _PROBE_SLACK * reach
        field = field.joined(wave).standing(judge)
        field = field.take(indices(field.rank_in_row() < width))
