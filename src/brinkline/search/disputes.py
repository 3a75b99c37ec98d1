"""Examples that fool the searched model, but not the user's own.

The two differ a little for a model in half precision, and more for a surrogate that the user gave.
A smallest change lies on the searched model's boundary, so any difference can undo it.
"""

from typing import Any

from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.rows import indices
from brinkline.search.loop import Keep, Outcome, run
from brinkline.search.rough import Rough
from brinkline.search.rule import Jobs, Rule

_STRETCHES = (1.001, 1.01, 1.02, 1.04, 1.07, 1.12, 1.2, 1.4, 2, 4)


def run_closest(rule: Rule[Any], judge: Judge, jobs: Jobs, rough: Rough | None = None) -> Outcome:
    """Run the jobs for their closest examples, and press on where the judge disputes one."""
    outcome = run(rule, judge, jobs, Keep.CLOSEST, rough)
    disputed = indices(outcome.score < judge.distance[jobs.row])
    press_on(judge, jobs.row[disputed], outcome.point[disputed])
    return outcome


def press_on(judge: Judge, rows: Tensor, points: Tensor) -> None:
    """Go on past points that were submitted, for as long as that could beat a row's best."""
    origin, norm = judge.problem.x.index_select(0, rows), judge.problem.threat.norm
    for stretch in _STRETCHES:
        further = origin.lerp(points, stretch)
        closer = indices(norm.size(further - origin) < judge.distance[rows])
        if len(closer) == 0:
            return
        missed = closer[~judge.submit(rows[closer], further[closer])]
        rows, origin, points = rows[missed], origin[missed], points[missed]
