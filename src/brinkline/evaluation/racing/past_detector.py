"""Accepted errors that the race missed, because a detector took over the margin."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from brinkline.attacks.accepted import STEPS, Orthogonal, accepted, whole_descent
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.evaluation.effort import Effort
from brinkline.evaluation.racing.heats import Heats
from brinkline.search.loop import Keep

Search = Callable[[Judge], bool]  # says whether the gradients failed


def past_detector(judge: Judge, blind: Model, search: Search, effort: Effort) -> Tensor:
    """Returns, per row, an error that may be rejected, or the row itself if none was found.

    `blind` is the surrogate without its detector, and `search` is the evaluation's own. A row on
    which that cannot fool even `blind` is spared the rest.
    """
    problem, errors = judge.problem, judge.problem.x.clone()
    if judge.success.all():
        return errors
    with judge.stage("errors of any kind"):
        rows = judge.standing()
        unguarded = Judge(replace(problem.take(rows), model=blind, surrogate=blind))
        unguarded.submit_clean()
        gradients_failed = search(unguarded)
        errors[rows] = unguarded.adversarial
        rows = rows[unguarded.success | gradients_failed]
        judge.submit(rows, errors[rows])
    # Errors made with confidence, as if there were no detector, often pass it.
    judge.problem = replace(problem, surrogate=blind)
    if problem.threat.norm.sparse:
        search(judge)
    else:
        with judge.stage("accepted errors"):
            _descend(judge, rows, effort.width // 3)
            judge.problem = problem
            _descend(judge, rows, effort.width)
            if effort.least_reach == 0:  # no search retires
                accepted(judge, candidates=effort.width, restarts=effort.draws)
    judge.problem = problem
    return errors


def _descend(judge: Judge, rows: Tensor, classes: int) -> None:
    """As `accepted` does, where it has a chance."""
    rows = rows[~judge.success[rows]]
    if len(rows):
        heats, bar = Heats(judge, rows, classes, Keep.FIRST_BREAK), torch.zeros_like(judge.distance)
        list(heats.run(whole_descent(), bar))
        list(heats.run(Orthogonal(STEPS, model=judge.problem.surrogate), bar, leaders_only=True))
