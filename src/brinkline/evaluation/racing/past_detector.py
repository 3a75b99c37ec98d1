"""Accepted errors that the race missed, because a detector took over the margin."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from brinkline.attacks.accepted import STEPS, Orthogonal, accepted, whole_descent
from brinkline.attacks.descent import Descent
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.evaluation.effort import Effort
from brinkline.evaluation.racing.finals import Finals
from brinkline.search.loop import Keep

Search = Callable[[Judge], bool]  # says whether the gradients failed


def past_detector(judge: Judge, own: Model, blind: Model, search: Search, effort: Effort) -> Tensor:
    """Returns, per row, an error that may be rejected, or the row itself if none was found.

    `own` is the model's unmended surrogate, and `blind` one without the detector. A row on which
    the evaluation's `search` cannot fool even `blind` is spared the rest, unless the model needed a
    remedy: `blind` may then be only a part of it, such as one member of an ensemble.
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
        judge.submit(rows[unguarded.success], unguarded.adversarial[unguarded.success])
        rows = rows[unguarded.success | (gradients_failed or problem.surrogate is not own)]
    # Errors made with confidence, as if there were no detector, often pass it.
    judge.problem = replace(problem, surrogate=blind)
    if problem.threat.norm.sparse:
        search(judge)
    else:
        with judge.stage("accepted errors"):
            _descend(judge, rows, effort.width // 3)
            for guarded in with_detector(problem, own):
                judge.problem = guarded
                _descend(judge, rows, effort.width, Orthogonal(STEPS, model=guarded.surrogate))
                if effort.least_reach == 0:  # no search retires
                    accepted(judge, candidates=effort.width, restarts=effort.draws)
    judge.problem = problem
    return errors


def with_detector(mended: Problem, own: Model) -> list[Problem]:
    """A mended surrogate may look past the detector, and so the model's own is tried as well."""
    problems = [mended] if mended.surrogate is own else [mended, replace(mended, surrogate=own)]
    return [problem for problem in problems if problem.surrogate.differentiable]


def _descend(judge: Judge, rows: Tensor, classes: int, *then: Descent) -> None:
    """A whole descent for each class that has a chance, and `then` for each row's nearest."""
    rows = rows[~judge.success[rows]]
    if len(rows):
        finals = Finals(judge, rows, classes, Keep.FIRST_BREAK)
        bar = torch.zeros_like(judge.distance)
        list(finals.run(whole_descent(), bar))
        for rule in then:
            list(finals.run(rule, bar, leaders_only=True))
