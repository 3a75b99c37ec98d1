"""The L-BFGS attack (Szegedy et al. 2014): minimise c * distance**2 + cross-entropy in the box.

Bisection finds each row's largest c whose minimum fools the model. The solver is L-BFGS on the
values that the box leaves free, with a projected, backtracking line search.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.core.judge import Judge
from brinkline.core.norms import dot
from brinkline.core.rows import indices, per_row
from brinkline.search.batches import first_look, for_each_batch
from brinkline.search.bracket import Bracket
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Batch, Jobs, Rule, Seen, State

_MEMORY = 4
# Logits are scaled so that the clean margin is this, whatever the model's own scale.
_CLEAN_MARGIN = 10.0
_ARMIJO = 1e-4
_STALLED = 1e-4  # a step that gains less than this share of the objective ends the search
_SHORTEST_STEP = 1e-3


@dataclass
class _Solver(State):
    accepted: Tensor
    objective: Tensor  # at the accepted point
    gradient: Tensor
    direction: Tensor
    length: Tensor
    moves: Tensor  # (jobs, memory, values), the newest first
    turns: Tensor  # how the gradient changed over each move


@dataclass
class _BoxedLbfgs(Rule[_Solver]):
    weight: Tensor  # c, per job
    scale: Tensor  # of the logits, per job
    steps: int

    def start(self, batch: Batch, given: Tensor | None) -> _Solver:
        assert given is not None
        memory = given.new_zeros(len(given), _MEMORY, given[0].numel())
        unknown, still = given.new_full((len(given),), torch.inf), torch.zeros_like(given)
        length = torch.ones_like(unknown)
        return _Solver(
            given, given.clone(), unknown, still, still.clone(), length, memory, memory.clone()
        )

    def loss(self, state: _Solver, batch: Batch, logits: Tensor) -> Tensor:
        """The cross-entropy of the wanted classes taken together."""
        return F.softplus(batch.goal.log_odds(logits * self.scale[batch.job, None]))

    def advance(self, state: _Solver, batch: Batch, seen: Seen) -> Tensor:
        region, weight = batch.region, self.weight[batch.job]
        change, move = state.point - region.origin, state.point - state.accepted
        objective = (seen.loss + weight * dot(change, change)).to(change)
        gradient = torch.addcmul(seen.gradient, change, per_row(2 * weight, change))
        gain = state.objective - objective
        improved = gain >= -_ARMIJO * dot(state.gradient, move)
        state.length = torch.where(improved, 1, state.length / 4)

        jobs = indices(improved)
        turn = (gradient - state.gradient)[jobs].flatten(1)
        moves = torch.cat([move[jobs].flatten(1)[:, None], state.moves[jobs, :-1]], 1)
        turns = torch.cat([turn[:, None], state.turns[jobs, :-1]], 1)
        state.moves[jobs], state.turns[jobs] = moves, turns
        state.accepted[jobs], state.gradient[jobs] = state.point[jobs], gradient[jobs]
        state.objective[jobs] = objective[jobs]
        free = region.unblocked(gradient, state.point)[jobs]
        newton = _two_loops(free.flatten(1), moves, turns, 2 * weight[jobs])
        state.direction[jobs] = -newton.view_as(free)

        stalled = (improved & (gain < _STALLED * objective)) | (state.length < _SHORTEST_STEP)
        finished = stalled | (batch.step + 1 >= self.steps)
        length = per_row(state.length * ~finished, change)
        state.point = region.clip(torch.addcmul(state.accepted, state.direction, length))
        return finished


def _two_loops(gradient: Tensor, moves: Tensor, turns: Tensor, curvature: Tensor) -> Tensor:
    """The inverse Hessian's estimate times `gradient`, on the values where that is not zero."""
    free = gradient.sign().abs_()[:, None]
    pairs = list(zip((moves * free).unbind(1), (turns * free).unbind(1), strict=True))
    result, history = gradient.clone(), []
    for move, turn in pairs:
        bend = dot(move, turn)
        # Pairs that show little or no positive curvature are passed over.
        inverse = torch.where(bend > 0.1 * curvature * dot(move, move), 1 / bend, 0)
        share = inverse * dot(move, result)
        result.addcmul_(turn, share[:, None], value=-1)
        history.append((move, turn, inverse, share))
    _, turn, inverse, _ = history[0]
    result /= torch.maximum(inverse * dot(turn, turn), curvature)[:, None]
    for move, turn, inverse, share in reversed(history):
        result.addcmul_(move, (share - inverse * dot(turn, result))[:, None])
    return result


def lbfgs(judge: Judge, *, steps: int = 30, tolerance: float = 0.1) -> None:
    """`steps` limits each minimisation, and `tolerance` is how closely c is found."""
    problem = judge.problem

    def attack(rows: Tensor) -> None:
        margin, _, estimate = first_look(problem, rows)
        scale, latest = _CLEAN_MARGIN / margin.clamp_min(1e-30), problem.x[rows]

        def passes(entries: Tensor, inverse_weight: Tensor) -> Tensor:
            rule = _BoxedLbfgs(1 / inverse_weight, scale[entries], steps)
            jobs = Jobs.on(problem, rows[entries], start=latest[entries])
            minimum = run(rule, judge, jobs, Keep.LAST).point
            fools = judge.submit(rows[entries], minimum)
            latest[entries[fools]] = minimum[fools]
            return fools

        # On a linear model with two classes, this c puts the minimum on the boundary.
        estimate = torch.minimum(estimate, problem.threat.around(latest).reach())
        first = 4 * estimate.square() / _CLEAN_MARGIN
        Bracket(first, 1e8 * first, growth=4, tolerance=tolerance).search(passes)

    for_each_batch(judge, attack)
