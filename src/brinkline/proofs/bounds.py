"""Ranges for every value in the graph: by intervals, and by CROWN (Zhang et al. 2018)."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from brinkline.proofs.budget import Budget
from brinkline.proofs.forms import Forms, dot
from brinkline.proofs.graph import INPUT, Graph
from brinkline.proofs.maps import Scale
from brinkline.proofs.reach import Reach

CACHED_VALUES = 1 << 19  # weights carried at once, so that they stay in a processor's cache
_LEAST_FORMS = 16


class Bounds:
    """Over some rows, in float64. Without `tighten`, the ranges are plain intervals."""

    def __init__(
        self, graph: Graph, x: Tensor, reach: Reach, budget: Budget, tighten: bool
    ) -> None:
        self.graph, self.reach, self.budget = graph, reach, budget
        self.centre = graph.values(x)
        self.lower = [self.centre[INPUT] + reach.fall]
        self.upper = [self.centre[INPUT] + reach.rise]
        self._crossings: dict[int, tuple[Tensor, ...]] = {}
        middles, radii = list[Tensor](), list[Tensor]()
        for node in graph.nodes[1:]:
            middles.append((self.upper[-1] + self.lower[-1]) / 2)
            radii.append((self.upper[-1] - self.lower[-1]) / 2)
            if node.activation:
                (source,) = node.sources
                if tighten and not self._is_exact(source):
                    self._tighten(source, node.activation.bends)
                ends = [node.activation.apply(side[source]) for side in (self.lower, self.upper)]
            elif node.larger_of:
                one, other = node.larger_of
                ends = [torch.maximum(side[one], side[other]) for side in (self.lower, self.upper)]
            else:
                middle, radius = node.affine(middles), node.linear(radii, lambda m: m.absolute)
                ends = [middle - radius, middle + radius]
            self.lower.append(ends[0])
            self.upper.append(ends[1])

    def range_of(self, at: int) -> tuple[Tensor, Tensor]:
        return self.lower[at], self.upper[at]

    def row(self, at: int, budget: Budget) -> "Bounds":
        one, rows = copy.copy(self), slice(at, at + 1)
        one.reach, one.budget, one._crossings = self.reach.take(rows), budget, {}
        one.centre, one.lower, one.upper = (
            [each[rows] for each in values] for values in (self.centre, self.lower, self.upper)
        )
        return one

    def lowest(self, start: int, forms: Forms) -> Tensor:
        """A lower bound on the change in each form over node `start`, shaped (rows, forms)."""
        total = forms.weights.new_zeros(len(forms.weights), forms.weights.shape[2])

        def cross(at: int, forms: Forms) -> Forms:
            slope, more_slope, offset, more_offset = map(forms.align, self._crossing(at))
            negative = forms.weights.clamp_max(0)
            total.add_(dot(forms.weights, offset) + dot(negative, more_offset))
            return forms.holding(negative.mul_(more_slope).addcmul_(forms.weights, slope))

        on_input = self.graph.walk_back(start, forms, cross, self.budget.spend)
        return total + self.reach.lowest(on_input)

    def lowest_by_interval(self, start: int, forms: Forms) -> Tensor:
        """The same from the ranges of the node's sources, so with its own maps folded in."""
        node = self.graph.nodes[start]
        passed = [each.backward(forms) for each in node.maps]
        total = torch.zeros_like(forms.weights[:, 0])
        for at, part in zip(node.sources, passed, strict=True) if passed else [(start, forms)]:
            total += dot(part.weights, part.align(self.upper[at] - self.centre[at]))
            total += dot(part.weights.clamp_min(0), part.align(self.lower[at] - self.upper[at]))
        return total

    def in_batches(self, marked: Tensor, at: int) -> Iterator[tuple[Tensor, Tensor]]:
        """What `marked_first` returns, in pieces that suit forms over node `at`."""
        index, is_marked = marked_first(marked)
        at_once = max(CACHED_VALUES // (self.graph.widths[at] * len(marked)), _LEAST_FORMS)
        if marked.any():
            pieces = -(-index.shape[1] // at_once)
            yield from zip(
                index.tensor_split(pieces, 1), is_marked.tensor_split(pieces, 1), strict=True
            )

    def _crossing(self, at: int) -> tuple[Tensor, ...]:
        """The lower line between changes, and what the upper one adds to its slope and offset."""
        if at not in self._crossings:
            node = self.graph.nodes[at]
            assert node.activation
            (source,) = node.sources
            below, above = node.activation.lines(*self.range_of(source))
            low, high = (
                line.offset + line.slope * self.centre[source] - self.centre[at]
                for line in (below, above)
            )
            self._crossings[at] = below.slope, above.slope - below.slope, low, high - low
        return self._crossings[at]

    def _is_exact(self, at: int) -> bool:
        """Intervals are exact through scalings of a box, and then one map."""
        node = self.graph.nodes[at]
        while len(node.maps) == 1:
            node = self.graph.nodes[node.sources[0]]
            if node.maps and not isinstance(node.maps[0], Scale):
                break
        return not node.sources and self.reach.eps is None

    def _tighten(self, at: int, bends: Callable[[Tensor, Tensor], Tensor]) -> None:
        """First the end that could show a ReLU to be stable; the other only if it did not."""
        lower, upper, centre = self.lower[at], self.upper[at], self.centre[at]
        towards_zero = torch.where(centre > 0, 1.0, -1.0).to(centre)
        for signs in (towards_zero, -towards_zero):
            for index, wanted in self.in_batches(bends(lower, upper), at):
                sign = signs.gather(1, index)
                forms = Forms.of_values(self.graph.nodes[at].shape, index, sign)
                end = centre.gather(1, index) + sign * self.lowest(at, forms)
                lower.scatter_reduce_(1, index, end.where(wanted & (sign > 0), -torch.inf), "amax")
                upper.scatter_reduce_(1, index, end.where(wanted & (sign < 0), torch.inf), "amin")


def marked_first(marked: Tensor) -> tuple[Tensor, Tensor]:
    """The marked places of each row, filled up with others to one length, and which are marked."""
    count = max(int(marked.sum(1).max()), 1)
    index = marked.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
    return index, marked.gather(1, index)
