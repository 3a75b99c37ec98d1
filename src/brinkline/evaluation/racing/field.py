"""The runners of a race: (row, class) pairs, each with its best point so far."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.rows import Rows, group_records, indices, lowest_in_group, rank_in_group
from brinkline.search.loop import Outcome

SAFETY = 1.5  # times a search's reach


@dataclass
class Field(Rows):
    row: Tensor
    aim: Tensor
    clean_gap: Tensor
    first_gap: Tensor  # after the step that would be best on a linear model
    gap: Tensor
    point: Tensor

    def __len__(self) -> int:
        return len(self.row)

    @staticmethod
    def joined(fields: Iterable["Field"]) -> "Field":
        columns = zip(*(vars(field).values() for field in fields), strict=True)
        return Field(*map(torch.cat, columns))

    def standing(self, judge: Judge) -> "Field":
        return self.take(indices(~judge.success[self.row]))

    def improve(self, pairs: Tensor, outcome: Outcome) -> None:
        better = group_records(pairs, outcome.score, self.gap)
        self.point[pairs[better]] = outcome.point[better]
        self.gap[pairs[better]] = outcome.score[better]

    def closed_by(self, pairs: Tensor, outcome: Outcome, fell: Tensor) -> Tensor:
        """Takes in a search on `pairs`, and returns how much of its gap each job closed."""
        before = self.gap[pairs]
        # Which job felled a row depends on the batch size, so a fallen row's scores are not used.
        self.improve(pairs, Outcome(outcome.point, torch.where(fell, before, outcome.score)))
        return torch.where(fell, lowest_in_group(self.row[pairs], before), before - self.gap[pairs])

    def progress(self) -> tuple[Tensor, Tensor]:
        """Per pair: how much of a gap is usually closed, and whether its row fell far short."""
        closed = self.clean_gap - self.gap
        own = -lowest_in_group(self.row, -closed)
        typical = own.median()
        floor = (1e-3 * self.clean_gap.median()).clamp_min(1e-30)
        return ((own + typical) / 2).clamp_min(floor), own <= typical / 4

    def bends(self) -> Tensor:
        """Of each scout that gained after its first step, the share of its progress made then."""
        shares = (self.first_gap - self.gap) / (self.clean_gap - self.gap)
        return shares[(self.gap < self.first_gap) & (self.gap < self.clean_gap / 2)]

    def rank_in_row(self) -> Tensor:
        """0 for each row's runner with the smallest gap, 1 for the next, and so on."""
        return rank_in_group(self.row, self.gap)


def reach_shown(gain: Tensor, fell: Tensor) -> float:
    """What nearly all of a search's gains are below, and every gain that felled a row."""
    return float(gain.quantile(0.95).maximum((gain * fell).max()))
