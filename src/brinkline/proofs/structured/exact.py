"""Exact answers for scikit-learn's linear models and tree ensembles."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.model import OutOfTime
from brinkline.core.norms import LINF
from brinkline.core.problem import Problem
from brinkline.inputs.classifier import Classifier
from brinkline.inputs.estimators.adapter import Estimator
from brinkline.inputs.estimators.pipeline import Preparation
from brinkline.inputs.estimators.structure import Linear, Trees
from brinkline.proofs.structured.linear import LinearSolver
from brinkline.proofs.structured.room import PRECISION, Question, Room
from brinkline.proofs.structured.spaces import ByColumn, ByProjection
from brinkline.proofs.structured.trees import TreeSolver

_POWERS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}
_PATIENCE = 1.0  # seconds between two calls of the judge, each of which is dear

Solver = LinearSolver | TreeSolver


def exact_solver(classifier: Classifier) -> "Exact | None":
    model = classifier.network
    if not isinstance(model, Estimator) or model.no_proof:
        return None
    return Exact(classifier, model)


class Exact:
    """Works on the standing rows of a judge that has seen the clean ones."""

    def __init__(self, classifier: Classifier, model: Estimator) -> None:
        assert model.structure is not None
        self.classifier, self.structure = classifier, model.structure
        self.is_slow = isinstance(model.structure, Trees)  # a row may take seconds
        self._own_preparation = model.preparation
        self._ready: tuple[Preparation, Solver] | None = None

    def has_closed_form(self, problem: Problem) -> bool:
        """Then all rows are solved at once, and each example is the closest."""
        has_one_condition = bool((~problem.goal.wanted).sum(1).max() <= 1)
        return not self.is_slow and problem.threat.levels is None and has_one_condition

    def settle(self, judge: Judge, seconds: float) -> Tensor:
        """Breaks the rows that can be broken. Says for which rows it is proved that none can."""
        return self._solve(judge, seconds, checked=True) & ~judge.success

    def closest(self, judge: Judge, seconds: float) -> Tensor:
        """Says for which rows the judge now holds the closest example, or none exists."""
        return self._solve(judge, seconds, checked=True)

    def attack(self, judge: Judge, seconds: float) -> None:
        """As `settle`, where no proof is wanted and the judge need not have seen the rows."""
        self._solve(judge, seconds, checked=False)

    def _solve(self, judge: Judge, seconds: float, checked: bool) -> Tensor:
        """Says for which rows nothing is left to find."""
        problem, threat = judge.problem, judge.problem.threat
        is_known = threat.norm.name in _POWERS or problem.x.ndim <= 3
        if not is_known or threat.grid_start or judge.success.all():
            return judge.distance == 0
        preparation, solver = self._prepared(problem)
        rooms, wanted = _rooms(problem, self.is_slow), problem.goal.wanted.cpu().numpy()
        prepared, nearest = preparation(rooms.origin), threat.eps is None
        batch = Question(rooms, prepared, wanted, _radius(problem), nearest)
        if checked and not _agrees(solver.scores(batch), judge.clean_answer.cpu().numpy()):
            return judge.distance == 0
        floors = np.full(len(problem), -1.0)  # no example has this size or less

        def is_settled() -> np.ndarray:
            size = judge.distance.cpu().numpy()
            if nearest:
                return (floors >= rooms.below(size, 2 * PRECISION)) | (size == 0)  # type: ignore[no-any-return]
            return (floors >= batch.radius) | (size < math.inf)

        rows = np.flatnonzero(~is_settled())
        floors[rows], points = solver.at_once(batch.take(rows))
        has_point = ~np.isnan(points[:, 0])
        _submit(judge, rows[has_point], points[has_point])
        for row, floor in _one_by_one(solver, judge, batch, ~is_settled(), seconds):
            floors[row] = max(floors[row], floor)
        return torch.from_numpy(is_settled()).to(problem.x.device)

    def _prepared(self, problem: Problem) -> tuple[Preparation, Solver]:
        if self._ready is None:
            given = {"mean": self.classifier.mean, "std": self.classifier.std}
            normalisation = {k: _per_feature(v, problem) for k, v in given.items() if v is not None}
            preparation = replace(self._own_preparation, **normalisation)  # type: ignore[arg-type]
            self._ready = preparation, _solver(self.structure, preparation, problem)
        return self._ready


def _solver(structure: Linear | Trees, preparation: Preparation, problem: Problem) -> Solver:
    if isinstance(structure, Linear):
        return LinearSolver(structure, preparation)
    if structure.duels is None and preparation.shape.columnwise:
        levels = _per_feature(problem.threat.levels, problem)
        return TreeSolver(ByColumn(structure, preparation, levels))
    return TreeSolver(ByProjection(structure, preparation))


def _one_by_one(
    solver: Solver, judge: Judge, batch: Question, is_open: np.ndarray, seconds: float
) -> Iterator[tuple[int, float]]:
    """Each row with its floor. By the end, the judge has seen all examples."""
    rows: list[int] = []
    points: list[np.ndarray] = []
    last_call, end = time.monotonic(), judge.problem.model.meter.deadline
    for row in np.flatnonzero(is_open).tolist():
        deadline, fools = min(time.monotonic() + seconds, end), partial(_fools, judge, row)
        found = solver.answer(replace(batch.take(row), deadline=deadline, fools=fools))
        rows, points = rows + [row] * len(found.points), points + found.points
        if time.monotonic() > end:
            raise OutOfTime
        # Past the run's end, the judge takes no more.
        if time.monotonic() > last_call + min(_PATIENCE, (end - last_call) / 2):
            _submit(judge, rows, points)
            rows, points, last_call = [], [], time.monotonic()
        yield row, found.floor
    _submit(judge, rows, points)


def _agrees(scores: np.ndarray, answers: np.ndarray) -> bool:
    """Nothing is proved of a model that does not answer as its parts say."""
    behind = scores.max(1) - scores[np.arange(len(scores)), answers]
    return bool((behind <= 1e-9 * abs(scores).max()).all())


def _radius(problem: Problem) -> float:
    """In units of eps, unless that is a count."""
    eps = problem.threat.eps
    return math.inf if eps is None else float(eps) if problem.threat.norm.counts else 1.0


def _rooms(problem: Problem, has_thresholds: bool) -> Room:
    threat, x = problem.threat, problem.x
    region = threat.around(x)
    low, high, unit = region.lower, region.upper, np.ones(x[0].numel())
    if threat.eps is not None and not threat.norm.counts:
        if threat.norm is LINF and has_thresholds:  # just the points that the judge admits
            low, high = (threat.admit(x, side) for side in (low, high))
        low, high = (side.where(threat.eps > 0, x) for side in (low, high))
        unit = _per_feature(threat.eps.where(threat.eps > 0, 1), problem)
    levels, power = _per_feature(threat.levels, problem), _POWERS.get(threat.norm.name, 0)
    return Room(_flat(x), _flat(low), _flat(high), unit, levels, power)


def _flat(rows: Tensor) -> np.ndarray:
    return rows.flatten(1).double().cpu().numpy()


def _per_feature(values: Tensor | None, problem: Problem) -> np.ndarray:
    values = torch.zeros(()) if values is None else values
    return _flat(values.expand_as(problem.x[:1]))[0]  # type: ignore[no-any-return]


def _submit(judge: Judge, rows: ArrayLike, points: ArrayLike) -> Tensor:
    """Just these points: `Judge.submit` would try others where they fail."""
    x = judge.problem.x
    places = torch.as_tensor(rows, dtype=torch.long, device=x.device)
    shaped = np.reshape(points, (len(places), *x.shape[1:]))
    return judge.submit_once(places, torch.from_numpy(shaped).to(x))


def _fools(judge: Judge, row: int, point: np.ndarray) -> bool:
    return bool(_submit(judge, [row], point))
