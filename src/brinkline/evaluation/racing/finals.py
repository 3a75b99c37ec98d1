"""Whole descents for just those classes that they could bring within reach.

Every (row, class) pair is scouted. A longer search then runs on a pilot of the pairs, which shows
its *reach*: how much more of a gap it closes, as a share of what scouting closed. Where first steps
say little, as when a detector takes over the margin, that reach is long and takes in every pair.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from brinkline.attacks.descent import Descent
from brinkline.core.judge import Judge
from brinkline.core.rows import indices, spread
from brinkline.evaluation.racing.field import SAFETY, Field, reach_shown
from brinkline.search.batches import leading_classes
from brinkline.search.loop import Keep, Outcome, run
from brinkline.search.rule import Jobs

_SCOUT = Descent(8, lengths=(3, 3), softnesses=(0.2, 0.2), momentum=0.1, gives_up_from=3)
_PILOT_PAIRS, _PILOT_PAIRS_PER_ROW = 8, 3
_LEAST_REACH = 0.05


class Finals:
    """Among the `classes` likeliest wrong classes of each of `rows`."""

    def __init__(self, judge: Judge, rows: Tensor, classes: int, keep: Keep) -> None:
        self.judge, self.keep = judge, keep
        part = judge.problem.take(rows)
        logits = part.surrogate.scores(part.x)
        aims = leading_classes(part.goal, logits, classes)
        # Class by class, so that a row that falls is spared the others.
        rows, aim = rows.repeat(aims.shape[1]), aims.T.flatten()
        scouted = self._run(_SCOUT, rows, aim)
        clean = part.goal.gaps(logits).gather(1, aims).T.flatten().to(part.x)
        gap = scouted.score.fmin(clean)
        self.field = Field(rows, aim, clean, clean, gap, scouted.point)

    def run(
        self, rule: Descent, bar: Tensor, leaders_only: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs `rule` on each pair whose gap it could bring below its row's `bar`.

        Yields the rows and the best points of each heat. `bar` may be lowered in between.
        """
        judge, field = self.judge, self.field.standing(self.judge)
        if len(field) == 0:
            return
        self.field, scale, leads = field, field.progress()[0], field.rank_in_row() == 0
        waiting, reach = leads.clone() if leaders_only else torch.ones_like(leads), _LEAST_REACH

        def within_reach() -> Tensor:
            return ~(field.gap - SAFETY * reach * scale >= bar[field.row])  # true for NaN

        by_distance = indices(waiting)[(field.gap / scale)[waiting].argsort(stable=True)]
        pilot = spread(by_distance, min(_PILOT_PAIRS, _PILOT_PAIRS_PER_ROW * int(leads.sum())))
        chosen = (within_reach() & leads).index_fill_(0, pilot, True)
        while len(pairs := indices(chosen & waiting)):
            rows = field.row[pairs]
            outcome = self._run(rule, rows, field.aim[pairs])
            fell = judge.success[rows]
            closed = field.closed_by(pairs, outcome, fell)
            gain = (closed / scale[pairs]).nan_to_num(0, 0, 0)
            reach = max(reach, reach_shown(gain, fell))
            yield rows, outcome.point
            waiting &= ~chosen & ~judge.success[field.row]
            chosen = within_reach()

    def _run(self, rule: Descent, rows: Tensor, aim: Tensor) -> Outcome:
        problem = self.judge.problem
        return run(rule, self.judge, Jobs.on(problem, rows, aim, start=problem.x[rows]), self.keep)
