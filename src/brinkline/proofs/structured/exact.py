"""Exact answers for scikit-learn's linear models and tree ensembles."""

import math
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.model import OutOfTime
from brinkline.core.norms import LINF
from brinkline.core.problem import Problem
from brinkline.inputs.classifier import Classifier
from brinkline.inputs.estimators.adapter import Estimator
from brinkline.inputs.estimators.pipeline import Preparation
from brinkline.inputs.estimators.structure import Linear, Trees
from brinkline.proofs.structured.linear import LinearScores
from brinkline.proofs.structured.room import PRECISION, Question, Room
from brinkline.proofs.structured.spaces import ByColumn, ByProjection
from brinkline.proofs.structured.trees import TreeSolver

_POWERS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}
_PATIENCE = 1.0  # seconds between two calls of the judge, each of which is dear

Solver = LinearScores | TreeSolver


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

    def settle(self, judge: Judge, seconds: float) -> Tensor:
        """Breaks the rows that can be broken. Says for which rows it is proved that none can."""
        floor = self._floors(judge, seconds)
        return (floor >= _radius(judge.problem)) & ~judge.success

    def closest(self, judge: Judge, seconds: float) -> Tensor:
        """Says for which rows the judge now holds the closest example, or none exists."""
        floor, distance = self._floors(judge, seconds), judge.distance
        is_count = judge.problem.threat.norm.counts
        smaller = distance - 1 if is_count else distance * (1 - 2 * PRECISION)
        return (floor >= smaller) | (distance == 0)

    def _floors(self, judge: Judge, seconds: float) -> Tensor:
        """Per row, a size up to which it is proved that there is no example."""
        problem = judge.problem
        floors = problem.x.new_full((len(problem),), -1)
        threat = problem.threat
        if (threat.norm.name not in _POWERS and problem.x.ndim > 3) or threat.grid_start:
            return floors
        preparation, solver = self._prepared(problem)
        rooms, wanted = _rooms(problem), problem.goal.wanted.cpu().numpy()
        prepared = preparation(_flat(problem.x))
        if not _agrees(self.structure, prepared, judge.clean_answer.cpu().numpy()):
            return floors
        is_open, radius = ~judge.success.cpu().numpy(), _radius(problem)
        if isinstance(solver, LinearScores):
            is_safe = solver.out_of_reach(rooms, prepared, wanted, radius)
            floors[torch.from_numpy(is_safe)] = radius
            is_open &= ~is_safe
        waiting: list[tuple[int, np.ndarray]] = []
        last_call, nearest = time.monotonic(), problem.threat.eps is None
        end = problem.model.meter.deadline
        for row in np.flatnonzero(is_open).tolist():
            deadline = min(time.monotonic() + seconds, end)
            about = rooms.row(row), prepared[row], wanted[row], radius, nearest
            found = solver.answer(Question(*about, deadline, partial(_fools, judge, row)))
            floors[row] = found.floor
            waiting += [(row, point) for point in found.points]
            if time.monotonic() > end:
                raise OutOfTime
            # Past the run's end, the judge takes no more.
            if time.monotonic() > last_call + min(_PATIENCE, (end - last_call) / 2):
                _submit(judge, waiting)
                waiting, last_call = [], time.monotonic()
        _submit(judge, waiting)
        return floors

    def _prepared(self, problem: Problem) -> tuple[Preparation, Solver]:
        if self._ready is None:
            given = {"mean": self.classifier.mean, "std": self.classifier.std}
            normalisation = {k: _per_feature(v, problem) for k, v in given.items() if v is not None}
            preparation = replace(self._own_preparation, **normalisation)  # type: ignore[arg-type]
            self._ready = preparation, _solver(self.structure, preparation, problem)
        return self._ready


def _solver(structure: Linear | Trees, preparation: Preparation, problem: Problem) -> Solver:
    if isinstance(structure, Linear):
        return LinearScores(structure, preparation)
    if structure.duels is None and preparation.shape.columnwise:
        levels = _per_feature(problem.threat.levels, problem)
        return TreeSolver(ByColumn(structure, preparation, levels))
    return TreeSolver(ByProjection(structure, preparation))


def _agrees(structure: Linear | Trees, prepared: np.ndarray, answers: np.ndarray) -> bool:
    """Nothing is proved of a model that does not answer as its parts say."""
    scores = structure.scores(prepared)
    behind = scores.max(1) - scores[np.arange(len(scores)), answers]
    return bool((behind <= 1e-9 * abs(scores).max()).all())


def _radius(problem: Problem) -> float:
    """In units of eps, unless that is a count."""
    eps = problem.threat.eps
    return math.inf if eps is None else float(eps) if problem.threat.norm.counts else 1.0


def _rooms(problem: Problem) -> Room:
    threat, x = problem.threat, problem.x
    region = threat.around(x)
    low, high, unit = region.lower, region.upper, np.ones(x[0].numel())
    if threat.eps is not None and not threat.norm.counts:
        if threat.norm is LINF:  # the box of just the points that the judge admits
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


def _submit(judge: Judge, examples: list[tuple[int, np.ndarray]]) -> Tensor:
    """Just these points: `Judge.submit` would try others where they fail."""
    x = judge.problem.x
    rows = torch.tensor([row for row, _ in examples], dtype=torch.long, device=x.device)
    points = torch.from_numpy(np.array([point for _, point in examples])).to(x)
    return judge.submit_once(rows, points.view(len(rows), *x.shape[1:]))


def _fools(judge: Judge, row: int, point: np.ndarray) -> bool:
    return bool(_submit(judge, [(row, point)]))
