"""The L-BFGS attack (Szegedy et al. 2014): minimise c * distance**2 + cross-entropy in the box.

Bisection finds each row's largest c whose minimum fools the model. The solver is L-BFGS on the
values that the box leaves free, with a projected, backtracking line search.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.attacks.first_look import first_look, with_distances
from brinkline.core.judge import Judge
from brinkline.core.norms import dot
from brinkline.core.rows import indices, per_row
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
    length: Tensor
    pairs: Tensor  # how many have been stored
    moves: Tensor  # (jobs, memory, values); the newest takes the place of the oldest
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
        length, pairs = torch.ones_like(unknown), torch.zeros_like(batch.step)
        return _Solver(given, given, unknown, still, length, pairs, memory, memory.clone())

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

        # A job whose step failed keeps all that it had, and only shortens the step.
        jobs, took = indices(improved), per_row(improved.to(change), change)
        places = _MEMORY * jobs + state.pairs[jobs] % _MEMORY
        for memory, newest in ((state.moves, move), (state.turns, gradient - state.gradient)):
            memory.flatten(0, 1).index_copy_(0, places, newest.flatten(1).index_select(0, jobs))
        state.pairs = state.pairs + improved
        state.accepted = torch.lerp(state.accepted, state.point, took)
        state.gradient.index_copy_(0, jobs, gradient.index_select(0, jobs))
        state.objective = torch.where(improved, objective, state.objective)
        free = region.unblocked(state.gradient, state.accepted).flatten(1)
        direction = _newton_step(free, state, 2 * weight).view_as(change)

        stalled = (improved & (gain < _STALLED * objective)) | (state.length < _SHORTEST_STEP)
        finished = stalled | (batch.step + 1 >= self.steps)
        length = per_row(state.length * ~finished, change)
        state.point = region.clip(torch.addcmul(state.accepted, direction, length, value=-1))
        return finished


def _newton_step(gradient: Tensor, state: _Solver, curvature: Tensor) -> Tensor:
    """The inverse Hessian's estimate times `gradient`, on the values where that is not zero.

    The two loops of L-BFGS are written as two triangular systems (Byrd et al. 1994).
    """
    free = gradient.sign().abs_()[:, None]
    moves, turns, gradient = state.moves * free, state.turns * free, gradient[:, None]
    slots = torch.arange(_MEMORY, device=gradient.device)
    oldest_first = F.one_hot((state.pairs[:, None] + slots) % _MEMORY, _MEMORY).to(gradient)
    bends = oldest_first @ (moves @ turns.mT) @ oldest_first.mT
    lengths, changes = (
        torch.linalg.vector_norm(each, dim=2)[:, None].square() @ oldest_first.mT
        for each in (moves, turns)
    )
    bend = bends.diagonal(0, 1, 2)[:, None]
    # Pairs that show little or no positive curvature are passed over.
    counts = bend > 0.1 * curvature[:, None, None] * lengths
    triangle = torch.where(counts & counts.mT, bends, torch.diag_embed(~counts[:, 0]))
    pick = oldest_first * counts.mT
    newest = torch.where(counts, changes / bend, 0)[..., -1:].maximum(curvature[:, None, None])

    solve = torch.linalg.solve_triangular
    shares = solve(triangle.mT, gradient @ moves.mT @ pick.mT, upper=False, left=False)
    step = torch.baddbmm(gradient, shares @ pick, turns, alpha=-1).div_(newest)
    rest = solve(triangle, shares * bend - step @ turns.mT @ pick.mT, upper=True, left=False)
    return torch.baddbmm(step, rest @ pick, moves)


def lbfgs(judge: Judge, *, steps: int = 30, tolerance: float = 0.1) -> None:
    """`steps` limits each minimisation, and `tolerance` is how closely c is found."""
    problem = judge.problem
    look, estimate, _ = with_distances(problem, first_look(judge))
    scale, latest = _CLEAN_MARGIN / look.margin.clamp_min(1e-30), problem.x[look.row]

    def passes(entries: Tensor, inverse_weight: Tensor) -> Tensor:
        rule, rows = _BoxedLbfgs(1 / inverse_weight, scale[entries], steps), look.row[entries]
        minimum = run(rule, judge, Jobs.on(problem, rows, start=latest[entries]), Keep.LAST).point
        fools = judge.submit(rows, minimum)
        latest[entries[fools]] = minimum[fools]
        return fools

    # On a linear model with two classes, this c puts the minimum on the boundary.
    first = 4 * estimate.square() / _CLEAN_MARGIN
    Bracket(first, 1e8 * first, growth=4, tolerance=tolerance).search(passes)
