"""Raise a bound by Adam in float32, and confirm it in float64."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.proofs.budget import Budget
from brinkline.proofs.refining.cuts import Cuts, Planes
from brinkline.proofs.refining.dual import MULTIPLIER, Bound, Domains, Relaxation
from brinkline.proofs.refining.reduced import Objective, Reduced

SOFTNESS = 0.2
# In products: a step's fixed cost for each layer, and its cost for each entry, variable and cut.
_PER_LAYER, _PER_ENTRY, _PER_VARIABLE, _PER_SHARE = 3e6, 4, 100, 100


@dataclass(frozen=True)
class Pace:
    steps: int
    rate: float
    share_rate: float = 0  # for the cuts, which all domains have in common


class Adam:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.steps = parameter, 0
        self.mean, self.square = torch.zeros_like(parameter), torch.zeros_like(parameter)

    def rise(self, gradient: Tensor, rate: float, scale: Tensor | None = None) -> None:
        self.steps += 1
        self.mean.lerp_(gradient, 0.2)
        # The floor keeps the squares clear of subnormal numbers, which are slow.
        self.square.mul_(0.95).addcmul_(gradient, gradient, value=0.05).clamp_min_(1e-30)
        rate *= (1 - 0.95**self.steps) ** 0.5 / (1 - 0.8**self.steps)
        size = torch.rsqrt(self.square, out=gradient)
        self.parameter.addcmul_(self.mean, size if scale is None else size.mul_(scale), value=rate)


class Climber:
    def __init__(self, problem: Reduced, budget: Budget, with_cuts: bool = False) -> None:
        self.exact, self.rough, self.budget = problem, problem.in_float32(), budget
        self.exact_cuts, self.rough_cuts = (
            _cuts_of(each) if with_cuts else [] for each in (self.exact, self.rough)
        )
        self.shares = [Adam(cuts.chord()) for cuts in self.rough_cuts]

    def on(self, problem: Reduced) -> "Climber":
        """For the same network with tighter ranges, going on from these cuts."""
        other = Climber(problem, self.budget, with_cuts=bool(self.shares))
        other.shares = self.shares
        return other

    def climb(self, objective: Objective, domains: Domains, pace: Pace, enough: float = 0) -> Bound:
        """Improves `domains` in place, until every bound is above `enough`. Not to be believed."""
        relaxation = Relaxation(self.rough, objective, domains)
        free, planes = Adam(domains.free), self._planes(self.rough_cuts)
        bound = relaxation.bound(planes)
        # Multipliers are in the units of the weights that they offset.
        scale = relaxation.open.expand_as(domains.free).clone()
        weights = bound.weights[self.rough.inputs :].abs()
        scale[MULTIPLIER] = domains.side.abs() * (weights + weights.mean(0)).max(
            domains.free[MULTIPLIER]
        )
        for step in range(pace.steps):
            self.budget.spend(self._work(len(bound.value), pace))
            if (bound.value > enough).all():
                break
            left = 1 - step / pace.steps
            point = bound.point(SOFTNESS * left)
            free.rise(bound.gradient(point), pace.rate * left, scale)
            domains.free.clamp_min_(0)[:MULTIPLIER].clamp_max_(1)
            if pace.share_rate and planes:
                gradients = bound.gradients_by_shares(self.rough_cuts, point)
                for shares, gradient in zip(self.shares, gradients, strict=True):
                    shares.rise(gradient, pace.share_rate * left)
                    shares.parameter.clamp_(0, 1)
                planes = self._planes(self.rough_cuts)
            bound = relaxation.bound(planes)
        return bound

    def confirm(self, objective: Objective, domains: Domains) -> Tensor:
        """The only bounds that a proof rests on."""
        return Relaxation(self.exact, objective, domains).bound(self._planes(self.exact_cuts)).value

    def _planes(self, cuts: list[Cuts]) -> list[Planes]:
        return [
            each.planes(shares.parameter.to(each.middle))
            for each, shares in zip(cuts, self.shares, strict=True)
        ]

    def _work(self, domains: int, pace: Pace) -> float:
        layers = self.rough.layers
        entries = sum(layer.entries.numel() for layer in layers) * (2 if self.shares else 1)
        per_domain: float = _PER_ENTRY * entries + _PER_VARIABLE * layers[-1].outputs.stop
        shares = _PER_SHARE * entries if self.shares and pace.share_rate else 0
        return _PER_LAYER * len(layers) + domains * per_domain + shares


def _cuts_of(problem: Reduced) -> list[Cuts]:
    middle, radius = problem.box()
    ends = (layer.outputs.start for layer in problem.layers)
    return [
        Cuts(e, middle[:end], radius[:end]) for e, end in zip(problem.layers, ends, strict=True)
    ]


def tightened(problem: Reduced, budget: Budget, pace: Pace, most_units: float) -> Reduced:
    """With slopes of their own for both ends of each unit's range, in the smaller layers."""
    lower, upper = problem.lower.clone(), problem.upper.clone()
    for at, layer in enumerate(problem.layers):
        earlier = Reduced(problem.layers, problem.reach, lower, upper).before(at)
        if at == 0 or len(layer.bias) > most_units or not earlier.splittable.any():
            continue
        weights = layer.transposed.to_dense()
        both = Objective(
            torch.cat([weights, -weights], 1), torch.cat([layer.bias, -layer.bias])[:, 0]
        )
        climber, domains = Climber(earlier, budget), Domains.whole(earlier, len(both.bias))
        climber.climb(both, domains, pace, enough=torch.inf)
        low, high = climber.confirm(both, domains)[:, None].chunk(2)
        lower[layer.units] = lower[layer.units].fmax(low)
        upper[layer.units] = upper[layer.units].fmin(-high)
    return Reduced(problem.layers, problem.reach, lower, upper)
