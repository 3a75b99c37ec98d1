"""What `evaluate` runs in L0 and L1."""

from dataclasses import replace

from brinkline.attacks.l1_descent import L1Descent
from brinkline.attacks.smallest_change import Plan, smallest_change
from brinkline.attacks.swap import Swap
from brinkline.core.judge import Judge
from brinkline.search.heats import Heat, entrants, run_heats
from brinkline.search.loop import Keep
from brinkline.search.shortlist import nearest_classes

_L0_HEATS = (
    Heat(Swap(5, (0.5, 0.3), (0.5, 0.05)), Keep.FIRST_BREAK, places=3),
    Heat(Swap(20, (0.4, 0.05)), Keep.FIRST_BREAK),
)
_L1_HEATS = (
    Heat(L1Descent(5, (3, 1), (0.5, 0.05)), Keep.FIRST_BREAK, places=3),
    Heat(L1Descent(20, (2, 0.2), (0.25, 0.01)), Keep.FIRST_BREAK),
    Heat(L1Descent(30, (0.6, 0.01)), Keep.FIRST_BREAK),
)


def sparse_race(judge: Judge, plan: Plan) -> None:
    """Search at the given radius, and then from outside it for the rows that still stand.

    A sparse search that starts too large and shrinks often ends on values that one held to the
    radius never tries.
    """
    problem, rows = judge.problem, judge.standing()
    if len(rows) == 0:
        return
    jobs = entrants(problem, rows, nearest_classes(problem, rows, plan.classes))
    heats = _L0_HEATS if problem.threat.norm.counts else _L1_HEATS
    run_heats(judge, jobs, heats, plan.stretch_for(problem))

    rows = judge.standing()
    unlimited = Judge(replace(problem.take(rows), threat=replace(problem.threat, eps=None)))
    smallest_change(unlimited, replace(plan, sure_rounds=max(plan.sure_rounds, 2)))
    judge.submit(rows, unlimited.adversarial)
