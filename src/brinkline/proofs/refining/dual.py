"""Lower bounds on a reduced network from free parameters, any allowed value of which is sound.

These are the slopes of alpha-CROWN (Xu et al. 2021), the multipliers of beta-CROWN (Wang et al.
2021), and the weight of each ReLU's cut against its chord. Tensors have a column for each domain.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from brinkline.proofs.refining.cuts import Cuts, Planes
from brinkline.proofs.refining.reduced import Objective, Reduced

SLOPE, BLEND, MULTIPLIER = range(3)


@dataclass
class Domains:
    side: Tensor  # (units, domains): 1 where a ReLU is held on, -1 off, and 0 where it is free
    free: Tensor  # (3, units, domains): the parameters

    @classmethod
    def whole(cls, problem: Reduced, count: int) -> "Domains":
        free = problem.lower.new_zeros(3, len(problem.lower), count, dtype=torch.float32)
        free[SLOPE] = problem.lines[0].slope
        return cls(torch.zeros_like(free[0]), free)

    def take(self, columns: Tensor | list[int]) -> "Domains":
        return Domains(self.side[:, columns], self.free[:, :, columns])


@dataclass
class Point:
    """Where the relaxed network meets a bound."""

    variables: Tensor
    inputs: Tensor  # of each unit
    saving: Tensor  # how far each unit's cut is below its chord


class Relaxation:
    """Computes in the precision of `problem`."""

    def __init__(self, problem: Reduced, objective: Objective, domains: Domains) -> None:
        self.problem, self.domains = problem, domains
        self.side = side = domains.side.to(problem.lower)
        self.weights = objective.weights.to(side).expand(-1, side.shape[1])
        self.bias = objective.bias.to(side).expand(side.shape[1])
        below, above = problem.lines
        unsplit, self.below_offset = 1 - side.abs(), below.offset
        self.open = unsplit * problem.splittable
        self.fixed_slope = (unsplit - self.open) * below.slope + side.clamp_min(0)
        self.above_slope = unsplit * above.slope + side.clamp_min(0)
        self.above_offset = unsplit * above.offset

    def bound(self, planes: list[Planes]) -> "Bound":
        free = self.domains.free.to(self.side)
        slope = torch.addcmul(self.fixed_slope, self.open, free[SLOPE])
        blend, push = self.open * free[BLEND], self.side * free[MULTIPLIER]
        weights = self.weights.clone(memory_format=torch.contiguous_format)
        total = self.bias.clone()
        for at, layer in reversed(list(enumerate(self.problem.layers))):
            units, earlier = layer.units, weights[: layer.outputs.start]
            rising, falling = (
                weights[layer.outputs].clamp_min(0),
                weights[layer.outputs].clamp_max(0),
            )
            if planes:
                on_cut = falling * blend[units]
                falling -= on_cut
                earlier.addmm_(planes[at].transposed, on_cut)
                total += planes[at].offset[:, 0] @ on_cut
            total += self.below_offset[units, 0] @ rising
            total += (falling * self.above_offset[units]).sum(0)
            on_input = rising.mul_(slope[units]).addcmul_(falling, self.above_slope[units])
            on_input -= push[units]
            earlier.addmm_(layer.transposed, on_input)
            total += layer.bias[:, 0] @ on_input
        total += self.problem.reach.lowest_of(weights[: self.problem.inputs])
        return Bound(self, planes, total, weights, slope, blend)


@dataclass
class Bound:
    relaxation: Relaxation
    planes: list[Planes]
    value: Tensor
    weights: Tensor  # on each variable, when the walk back reached it
    slope: Tensor
    blend: Tensor

    @cached_property
    def falling(self) -> Tensor:
        """The weights of the units that the bound takes from above."""
        return self.weights[self.relaxation.problem.inputs :].clamp_max(0)

    def point(self, softness: float) -> Point:
        """With `softness`, inputs that hardly matter stop short of their ends, which smooths the
        gradient."""
        of, inputs = self.relaxation, self.relaxation.problem.inputs
        variables = torch.empty_like(self.weights)
        variables[:inputs] = of.problem.reach.worst(self.weights[:inputs], softness)
        point = Point(variables, torch.empty_like(self.slope), torch.zeros_like(self.slope))
        from_above = self.falling.sign().neg_()
        for at, layer in enumerate(of.problem.layers):
            units = layer.units
            point.inputs[units] = z = layer.inputs(variables)
            above = torch.addcmul(of.above_offset[units], of.above_slope[units], z)
            if self.planes:
                planes, earlier = self.planes[at], variables[: layer.outputs.start]
                point.saving[units] = above - torch.addmm(planes.offset, planes.matrix, earlier)
                above.addcmul_(self.blend[units], point.saving[units], value=-1)
            below = torch.addcmul(of.below_offset[units], self.slope[units], z)
            torch.lerp(below, above, from_above[units], out=variables[layer.outputs])
        return point

    def gradient(self, point: Point) -> Tensor:
        """By the free parameters."""
        rising = self.weights[self.relaxation.problem.inputs :] - self.falling
        by_blend, by_multiplier = -self.falling * point.saving, -self.relaxation.side * point.inputs
        return torch.stack([rising * point.inputs, by_blend, by_multiplier])

    def gradients_by_shares(self, cuts: list[Cuts], point: Point) -> list[Tensor]:
        # Without the blend, so that a cut which is not in use yet gets better.
        weights = self.falling * self.relaxation.open
        return [
            each.gradient(planes, weights[each.layer.units], point.variables)
            for each, planes in zip(cuts, self.planes, strict=True)
        ]
