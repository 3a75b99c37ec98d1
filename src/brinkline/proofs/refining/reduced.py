"""One row's network, cut down to the units that are not linear over its region.

Its variables are the change in the input, and then each unit's output. Every stable ReLU is
folded into the matrices, so later methods see no architecture and far fewer values.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from brinkline.core.rows import indices
from brinkline.proofs.bounding.bounds import Bounds
from brinkline.proofs.bounding.reach import Reach
from brinkline.proofs.graphs.activations import RELU, Activation, Line
from brinkline.proofs.graphs.forms import Forms
from brinkline.proofs.refining.matrices import Full, pattern_of

_MOST_ENTRIES = 1 << 25


@dataclass
class Layer:
    """Its units' inputs are a matrix times all earlier variables, plus `bias`."""

    outputs: slice  # among the variables
    units: slice
    activation: Activation
    pattern: Full
    entries: Tensor
    bias: Tensor  # a column

    @cached_property
    def matrix(self) -> Tensor:
        return self.pattern.matrix(self.entries)

    @cached_property
    def transposed(self) -> Tensor:
        return self.pattern.transposed(self.entries)

    def inputs(self, variables: Tensor) -> Tensor:
        return torch.addmm(self.bias, self.matrix, variables[: self.outputs.start])


@dataclass
class Objective:
    """Affine functions of the variables, one in each column."""

    weights: Tensor
    bias: Tensor

    def take(self, columns: list[int]) -> "Objective":
        return Objective(self.weights[:, columns], self.bias[columns])


@dataclass
class Reduced:
    layers: list[Layer]
    reach: Reach
    lower: Tensor  # of each unit's input, as a column
    upper: Tensor

    @property
    def inputs(self) -> int:
        return self.reach.fall.shape[1]

    def in_float32(self) -> "Reduced":
        layers = [replace(e, entries=e.entries.float(), bias=e.bias.float()) for e in self.layers]
        return Reduced(layers, self.reach.in_float32(), self.lower.float(), self.upper.float())

    def before(self, count: int) -> "Reduced":
        """Only the first layers."""
        stop = self.layers[count].units.start
        return Reduced(self.layers[:count], self.reach, self.lower[:stop], self.upper[:stop])

    @cached_property
    def splittable(self) -> Tensor:
        is_relu = [torch.full_like(e.bias, e.activation is RELU) for e in self.layers]
        return torch.cat(is_relu) * RELU.bends(self.lower, self.upper)

    @cached_property
    def lines(self) -> tuple[Line, Line]:
        each = [e.activation.lines(self.lower[e.units], self.upper[e.units]) for e in self.layers]
        below, above = (
            Line(
                torch.cat([line.slope for line in side]), torch.cat([line.offset for line in side])
            )
            for side in zip(*each, strict=True)
        )
        return below, above

    def box(self) -> tuple[Tensor, Tensor]:
        """The middle and the radius of every variable."""
        low, high = (
            torch.cat([change[0], *(e.activation.apply(ends[e.units, 0]) for e in self.layers)])
            for change, ends in ((self.reach.fall, self.lower), (self.reach.rise, self.upper))
        )
        return (high + low) / 2, (high - low) / 2

    def variables(self, change: Tensor) -> Tensor:
        """The network itself, with one change in each column."""
        variables = torch.cat([change, change.new_empty(len(self.lower), change.shape[1])])
        for layer in self.layers:
            variables[layer.outputs] = layer.activation.apply(layer.inputs(variables))
        return variables


def _undecided(bounds: Bounds) -> dict[int, Tensor]:
    """For each activation that has any: the places where it is not linear, in the first row."""
    places = {
        at: indices(node.activation.bends(*bounds.range_of(node.sources[0]))[0])
        for at, node in enumerate(bounds.graph.nodes)
        if node.activation
    }
    return {at: units for at, units in places.items() if len(units)}


def can_reduce(bounds: Bounds) -> bool:
    """Whether there is a ReLU to work on, and the matrices are small enough to hold."""
    units, nodes = _undecided(bounds), bounds.graph.nodes
    count = sum(map(len, units.values()))
    has_relu = any(nodes[at].activation is RELU for at in units)
    return has_relu and count * (nodes[0].size + count / 2) <= _MOST_ENTRIES


def reduce(bounds: Bounds, margins: Forms) -> tuple[Reduced, Objective]:
    """`bounds` is of one row, and `margins` are forms over the scores."""
    graph, units = bounds.graph, _undecided(bounds)
    inputs = graph.nodes[0].size
    centre = torch.cat(
        [
            bounds.centre[0].new_zeros(inputs),
            *(bounds.centre[at][0, places] for at, places in units.items()),
        ]
    )
    outputs, start = {}, inputs
    for at, places in units.items():
        outputs[at], start = slice(start, start + len(places)), start + len(places)

    def weights_of(at: int, forms: Forms, width: int) -> Tensor:
        weights = centre.new_zeros(forms.weights.shape[1], width)

        def cross(at: int, forms: Forms) -> Forms:
            node = graph.nodes[at]
            if at in units:
                weights[:, outputs[at]] = forms.dense()[0, :, units[at]]
            # A tanh that is left out has an input that cannot change.
            is_on = (bounds.lower[node.sources[0]] >= 0) & (node.activation is RELU)
            return forms.holding(forms.weights * forms.align(is_on.double()))

        weights[:, :inputs] = graph.walk_back(at, forms, cross, bounds.budget.spend).dense()[0]
        return weights

    layers, ranges = [], []
    for at, places in units.items():
        node, own = graph.nodes[at], outputs[at]
        assert node.activation
        (source,) = node.sources
        parts = [
            Forms.of_values(graph.nodes[source].shape, part, torch.ones_like(part).double())
            for part, _ in bounds.in_batches(
                node.activation.bends(*bounds.range_of(source)), source
            )
        ]
        matrix = torch.cat([weights_of(source, forms, own.start) for forms in parts])[: len(places)]
        bias = bounds.centre[source][0, places] - matrix @ centre[: own.start]
        among_units = slice(own.start - inputs, own.stop - inputs)
        layers.append(Layer(own, among_units, node.activation, *pattern_of(matrix), bias[:, None]))
        ranges.append([side[0, places, None] for side in bounds.range_of(source)])
    lower, upper = map(torch.cat, zip(*ranges, strict=True))
    weights = weights_of(graph.last, margins, len(centre)).T
    at_centre = margins.weights[0] @ bounds.centre[-1][0]
    return Reduced(layers, bounds.reach, lower, upper), Objective(
        weights, at_centre - centre @ weights
    )
