"""Square on a budget of queries, from the point that the slopes lead to."""

from torch import Tensor

from brinkline.attacks.queries.oracle import Oracle
from brinkline.attacks.queries.slopes import follow_slopes
from brinkline.attacks.square import SQUARE_RULES
from brinkline.core.norms import LINF
from brinkline.core.rows import indices
from brinkline.search.loop import run
from brinkline.search.rule import Jobs

_SHARE_AFTER_SLOPES = 0.03  # of the image, for the first window


def square(
    oracle: Oracle, *, first_share: float = 0.8, screen: bool = True, give_up: bool = False
) -> None:
    """With `screen=False`, this is the paper's attack alone."""
    # An L2 ball holds large changes to a few values, which no slope foretells.
    screen = screen and oracle.norm is LINF
    with oracle.stage("square"):
        start = follow_slopes(oracle, screens=True) if screen else None
        try_windows(oracle, start, first_share, give_up)


def try_windows(
    oracle: Oracle, start: Tensor | None, first_share: float, give_up: bool = False
) -> None:
    """From each row's change in `start`, if there is one. The common loop is paid in advance."""
    problem, rows = oracle.problem, indices(oracle.spare() > give_up)
    if len(rows) == 0:
        return
    gaps, points = None, None
    if give_up:
        gaps = oracle.size.clone()
        gaps[rows] = oracle.ask(rows, 0 * oracle.origin[rows, None], keep=False)[:, 0]
    if start is not None:
        first_share = min(first_share, _SHARE_AFTER_SLOPES)
        points = problem.threat.admit(problem.x[rows], oracle.points(rows, start[rows, None]))
    queries = int(oracle.spare()[rows].min())
    if oracle.is_random or problem.threat.levels is not None:
        queries = queries * 3 // 4  # the judge will refuse some points, and must be paid for them
    if queries:
        oracle.left[rows] -= queries
        rule = SQUARE_RULES[problem.threat.norm](queries, first_share, clean_gaps=gaps)
        run(rule, oracle.judge, Jobs.on(problem, rows, start=points))
