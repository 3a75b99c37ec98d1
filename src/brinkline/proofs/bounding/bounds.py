"""Ranges for every value in the graph: by intervals, and by CROWN at each activation's input."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from brinkline.proofs.bounding.crown import Crown, known
from brinkline.proofs.bounding.precision import can_walk_in_float32
from brinkline.proofs.bounding.reach import Reach
from brinkline.proofs.budget import Budget
from brinkline.proofs.graphs.forms import Forms, dot, marked_first
from brinkline.proofs.graphs.graph import INPUT, Graph

CACHED_VALUES = 1 << 20  # weights carried at once, so that they stay in a processor's cache
_LEAST_FORMS = 16
# Past these, float32's rounding or its underflow would cost too much.
_LONGEST_SUM, _LARGEST_RANGE = 1 << 15, 1e15


class Bounds:
    """Over some rows, in float64. Without `tighten`, the ranges are plain intervals."""

    def __init__(
        self, graph: Graph, x: Tensor, reach: Reach, budget: Budget, tighten: bool
    ) -> None:
        self.graph, self.reach, self.budget = graph, reach, budget
        self.centre = graph.values(x)
        self.lower = [self.centre[INPUT] + reach.fall]
        self.upper = [self.centre[INPUT] + reach.rise]
        self.exact, rough = (
            Crown(graph, self.centre[INPUT], reach, (self.lower, self.upper), budget, precision)
            for precision in (torch.float64, torch.float32)
        )
        self.quickest = rough if tighten and can_walk_in_float32(x.device) else self.exact
        middles, radii = list[Tensor](), list[Tensor]()
        for node in graph.nodes[1:]:
            middles.append((self.upper[-1] + self.lower[-1]) / 2)
            radii.append((self.upper[-1] - self.lower[-1]) / 2)
            if self.quickest is rough and not _suits_float32(radii[-1]):
                self.quickest = self.exact
            if node.activation:
                (source,) = node.sources
                if tighten and not self._is_exact(source):
                    self._tighten(source, node.activation.bends)
                ends = [node.activation.apply(side) for side in self.range_of(source)]
            elif node.larger_of:
                ends = list(map(torch.maximum, *map(self.range_of, node.larger_of)))
            else:
                middle, radius = node.affine(middles), node.linear(radii, lambda m: m.absolute)
                ends = [middle - radius, middle + radius]
            self.lower.append(ends[0].contiguous())
            self.upper.append(ends[1].contiguous())

    def range_of(self, at: int) -> tuple[Tensor, Tensor]:
        return self.lower[at], self.upper[at]

    def lowest(self, start: int, forms: Forms) -> Tensor:
        """A lower bound on each form over a node, from the ranges of the node's sources."""
        node, total = self.graph.nodes[start], dot(forms.weights, forms.align(self.centre[start]))
        for at, each in zip(node.sources, node.maps, strict=True):
            part = each.backward(forms)
            total += dot(part.weights, part.align(self.upper[at] - self.centre[at]))
            total += dot(part.weights.clamp_min(0), part.align(self.lower[at] - self.upper[at]))
        return known(total)

    def in_batches(self, marked: Tensor, at: int) -> Iterator[tuple[Tensor, ...]]:
        """What `marked_first` returns, in pieces that suit forms over node `at`."""
        if count := int(marked.sum(1).max()):
            width = self.graph.walks[at].width
            pieces = -(-count // max(CACHED_VALUES // (width * len(marked)), _LEAST_FORMS))
            size = _rounded_up(-(-count // pieces))
            both = marked_first(marked, size * -(-count // size))
            yield from zip(*(each.split(size, 1) for each in both), strict=True)

    def _is_exact(self, at: int) -> bool:
        """Intervals are exact through scalings of a box, and then one map."""
        sources = self.graph.nodes[at].sources
        is_first = len(self.graph.nodes[at].maps) == 1 and sources[0] <= self.graph.entry
        return self.reach.eps is None and (at == INPUT or is_first)

    def _tighten(self, at: int, bends: Callable[..., Tensor]) -> None:
        """First the end that could show a ReLU to be stable; the other only if it did not."""
        # Windows know their rows, so these go as one, and none is filled up to another's length.
        rows = 1 if self.graph.walks[at].stays_in_windows else len(self.centre[at])
        lower, upper = (side.view(rows, -1) for side in self.range_of(at))
        towards_zero = torch.where(self.centre[at].reshape(rows, -1) > 0, 1.0, -1.0).to(lower)
        for signs in (towards_zero, -towards_zero):
            for index, wanted in self.in_batches(bends(lower, upper), at):
                sign = signs.gather(1, index)
                end = sign * self.quickest.lowest_of_values(at, index, sign)
                lower.scatter_reduce_(1, index, end.where(wanted & (sign > 0), -torch.inf), "amax")
                upper.scatter_reduce_(1, index, end.where(wanted & (sign < 0), torch.inf), "amin")


def _suits_float32(radii: Tensor) -> bool:
    return radii.shape[1] <= _LONGEST_SUM and bool(radii.max() < _LARGEST_RANGE)


def _rounded_up(count: int) -> int:
    """To four significant bits, since a convolution is compiled anew for each batch size."""
    step = 1 << max(count.bit_length() - 4, 0)
    return count + -count % step
