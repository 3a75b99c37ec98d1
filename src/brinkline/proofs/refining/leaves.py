"""A domain in which every ReLU is split. If nothing else is curved, it is a linear programme."""

from collections.abc import Callable

import torch
from torch import Tensor

from brinkline.core.rows import indices
from brinkline.proofs.graphs.activations import RELU
from brinkline.proofs.refining.climbing import Climber, Pace
from brinkline.proofs.refining.dual import MULTIPLIER, Domains, Relaxation
from brinkline.proofs.refining.reduced import Objective

Refute = Callable[[Tensor], bool]  # shows the judge some changes, one in each column

_LONG_CLIMB = Pace(300, 0.3)
_PENALTY = 1e5  # for leaving the domain; it stands in for the infinite bound of an empty one
_MOST_ENTRIES = 1 << 18
_SIMPLEX_WORK = 1e8, 1e4  # fixed, and for each entry


def solve_leaf(climber: Climber, margin: Objective, leaf: Domains, refute: Refute) -> bool:
    """Whether the margin is proved there."""
    problem, entries = climber.exact, climber.exact.inputs * len(leaf.side)
    is_flat = problem.reach.eps is None and all(e.activation is RELU for e in problem.layers)
    if is_flat and entries <= _MOST_ENTRIES and leaf.side.any():
        climber.budget.spend(_SIMPLEX_WORK[0] + _SIMPLEX_WORK[1] * entries)
        change = _by_simplex(Relaxation(problem, margin, leaf))
    else:
        change = climber.climb(margin, leaf, _LONG_CLIMB).point(0).variables[: problem.inputs]
    if climber.confirm(margin, leaf) > 0:
        return True
    refute(change)
    return False


def _by_simplex(leaf: Relaxation) -> Tensor:
    """The worst change. The solver is not believed: it only proposes the leaf's multipliers."""
    from scipy.optimize import linprog

    problem, split = leaf.problem, indices(leaf.side[:, 0] != 0)
    fall, rise = problem.reach.fall[0], problem.reach.rise[0]
    span = torch.maximum(rise, -fall).clamp_min(1e-30)
    # Each unit's input as an affine function of change / span, with its constant last.
    inputs = span.new_zeros(len(leaf.side), problem.inputs + 1)
    for layer in problem.layers:
        direct, earlier = layer.matrix.to_dense().tensor_split([problem.inputs], 1)
        before = slice(layer.units.start)
        through = earlier @ (inputs[before] * leaf.above_slope[before])
        inputs[layer.units] = torch.cat([direct * span, layer.bias], 1) + through
    on_change, on_units = leaf.weights[:, 0].tensor_split([problem.inputs])
    cost = on_change * span + (on_units @ (inputs * leaf.above_slope))[:-1]
    size = float((on_change * span).abs().sum() + on_units.abs() @ problem.upper[:, 0].abs()) or 1
    ranges = (problem.upper - problem.lower)[split]
    limits = (-leaf.side[split] * inputs[split] / ranges).cpu()
    solution = linprog(
        torch.cat([cost.cpu() / size, limits.new_full([len(split)], _PENALTY)]).numpy(),
        torch.cat([limits[:, :-1], -torch.eye(len(split))], 1).numpy(),
        -limits[:, -1].numpy(),
        bounds=(torch.stack([fall, rise]) / span).T.tolist() + [(0, None)] * len(split),
    )
    if not solution.success:
        return torch.zeros_like(span)[:, None]
    prices = span.new_tensor(-solution.ineqlin.marginals).clamp_min(0)
    leaf.domains.free = leaf.domains.free.double()
    leaf.domains.free[MULTIPLIER, split] = prices[:, None] * size / ranges
    return (span.new_tensor(solution.x[: problem.inputs]) * span)[:, None]
