"""Ranges for every value in the graph: by intervals, and by CROWN (Zhang et al. 2018).

Most of the work is in the ranges of activations' inputs. Their walks run in float32, and each line
is moved outwards by the worst that its rounding can do (Higham 2002, section 3.1). Walks carry
changes from the clean row, not values, so that worst is a tiny share of a range.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from brinkline.proofs.bounding.precision import can_walk_in_float32
from brinkline.proofs.bounding.reach import Reach
from brinkline.proofs.budget import Budget
from brinkline.proofs.graphs.forms import Forms, dot, marked_first, sum_error
from brinkline.proofs.graphs.graph import INPUT, Graph, Node
from brinkline.proofs.graphs.maps import Scale

CACHED_VALUES = 1 << 20  # weights carried at once, so that they stay in a processor's cache
_LEAST_FORMS = 16
# Past these, float32's rounding or its underflow would cost too much.
_LONGEST_SUM, _LARGEST_RANGE = 1 << 15, 1e15
# The most that a weight loses to underflow: a sum of 2^30 products, each flushed to zero.
_UNDERFLOW = 2**30 * torch.finfo(torch.float32).tiny


class Bounds:
    """Over some rows, in float64. Without `tighten`, the ranges are plain intervals."""

    def __init__(
        self, graph: Graph, x: Tensor, reach: Reach, budget: Budget, tighten: bool
    ) -> None:
        self.graph, self.reach, self.budget = graph, reach, budget
        self.centre = graph.values(x)
        self.lower = [self.centre[INPUT] + reach.fall]
        self.upper = [self.centre[INPUT] + reach.rise]
        self._crossings: dict[tuple[int, torch.dtype], tuple[Tensor, ...]] = {}
        # Per unit of weight on a value: the most that float32 loses up to the next activations.
        self._errors = [torch.full_like(reach.fall, _UNDERFLOW)]
        underflow = torch.zeros_like(reach.fall[:, :1])
        in_float32 = tighten and can_walk_in_float32(x.device)
        middles, radii = list[Tensor](), list[Tensor]()
        for node in graph.nodes[1:]:
            middles.append((self.upper[-1] + self.lower[-1]) / 2)
            radii.append((self.upper[-1] - self.lower[-1]) / 2)
            if in_float32:
                in_float32 = radii[-1].shape[1] <= _LONGEST_SUM and bool(
                    radii[-1].max() < _LARGEST_RANGE
                )
                underflow += _UNDERFLOW * (radii[-1] + 1).sum(1, keepdim=True)
                self._errors.append(self._error_of(node, radii) + underflow)
            if node.activation:
                (source,) = node.sources
                if tighten and not self._is_exact(source):
                    precision = torch.float32 if in_float32 else torch.float64
                    self._tighten(source, node.activation.bends, precision)
                ends = [node.activation.apply(side) for side in self.range_of(source)]
            elif node.larger_of:
                ends = list(map(torch.maximum, *map(self.range_of, node.larger_of)))
            else:
                middle, radius = node.affine(middles), node.linear(radii, lambda m: m.absolute)
                ends = [middle - radius, middle + radius]
            self.lower.append(ends[0])
            self.upper.append(ends[1])

    def range_of(self, at: int) -> tuple[Tensor, Tensor]:
        return self.lower[at], self.upper[at]

    def lowest(self, start: int, forms: Forms) -> Tensor:
        """A lower bound on the change in each form over node `start`, shaped (rows, forms)."""
        total = self.centre[start].new_zeros(forms.weights.shape[:2])

        def cross(at: int, forms: Forms) -> Forms:
            crossing = self._crossing(at, forms.weights.dtype)
            slope, more_slope, offset, more_offset = map(forms.align, crossing)
            negative = forms.weights.clamp_max(0)
            total.add_(dot(forms.weights, offset)).add_(dot(negative, more_offset))
            return forms.holding(negative.mul_(more_slope).addcmul_(forms.weights, slope))

        on_input = self.graph.walk_back(start, forms, cross, self.budget.spend)
        return (total + self.reach.lowest(on_input)).nan_to_num_(*[-torch.inf] * 3)

    def lowest_by_interval(self, start: int, forms: Forms) -> Tensor:
        """The same from the ranges of the node's sources, so with its own maps folded in."""
        node, total = self.graph.nodes[start], torch.zeros_like(forms.weights[:, :, 0])
        for at, each in zip(node.sources, node.maps, strict=True):
            part = each.backward(forms)
            total += dot(part.weights, part.align(self.upper[at] - self.centre[at]))
            total += dot(part.weights.clamp_min(0), part.align(self.lower[at] - self.upper[at]))
        return total.nan_to_num_(*[-torch.inf] * 3)

    def in_batches(self, marked: Tensor, at: int) -> Iterator[tuple[Tensor, ...]]:
        """What `marked_first` returns, in pieces that suit forms over node `at`."""
        if marked.any():
            count = int(marked.sum(1).max())
            at_once = max(CACHED_VALUES // (self.graph.widths[at] * len(marked)), _LEAST_FORMS)
            pieces = -(-count // at_once)
            size = _rounded_up(-(-count // pieces))
            both = marked_first(marked, size * -(-count // size))
            yield from zip(*(each.split(size, 1) for each in both), strict=True)

    def _crossing(self, at: int, precision: torch.dtype) -> tuple[Tensor, ...]:
        """The lower line between changes, and what the upper one adds to its slope and offset."""
        if (at, precision) not in self._crossings:
            node = self.graph.nodes[at]
            assert node.activation
            (source,) = node.sources
            below, above = node.activation.lines(*self.range_of(source))
            low, high = (
                line.offset + line.slope * self.centre[source] - self.centre[at]
                for line in (below, above)
            )
            if precision is torch.float32:
                passed_on = self._errors[source] + sum_error(8) * (
                    self.upper[source] - self.lower[source]
                )
                slack = torch.maximum(below.slope, above.slope) * passed_on
                slack += sum_error(2 * node.size) * (low.abs() + high.abs() + 2 * slack)
                low, high = low - slack, high + slack
            parts = below.slope, above.slope - below.slope, low, high - low
            self._crossings[at, precision] = tuple(each.to(precision) for each in parts)
        return self._crossings[at, precision]

    def _error_of(self, node: Node, radii: list[Tensor]) -> Tensor:
        """A weight on a source is a sum of at most so many products, and then of other paths."""
        if node.activation:
            return torch.zeros_like(radii[node.sources[0]])
        error = sum_error(max(each.fan_out for each in node.maps) + self.graph.most_uses)
        lost = {at: (1 + error) * self._errors[at] + 2 * error * radii[at] for at in node.sources}
        return node.linear(lost, lambda each: each.absolute)

    def _is_exact(self, at: int) -> bool:
        """Intervals are exact through scalings of a box, and then one map."""
        node = self.graph.nodes[at]
        while len(node.maps) == 1:
            node = self.graph.nodes[node.sources[0]]
            if node.maps and not isinstance(node.maps[0], Scale):
                break
        return not node.sources and self.reach.eps is None

    def _tighten(self, at: int, bends: Callable[..., Tensor], precision: torch.dtype) -> None:
        """First the end that could show a ReLU to be stable; the other only if it did not."""
        lower, upper, centre = self.lower[at], self.upper[at], self.centre[at]
        towards_zero = torch.where(centre > 0, 1.0, -1.0).to(precision)
        for signs in (towards_zero, -towards_zero):
            for index, wanted in self.in_batches(bends(lower, upper), at):
                sign = signs.gather(1, index)
                change = self.lowest(at, Forms.of_values(self.graph.nodes[at].shape, index, sign))
                if precision is torch.float32:
                    change -= self._errors[at].gather(1, index)
                end = centre.gather(1, index) + sign * change
                lower.scatter_reduce_(1, index, end.where(wanted & (sign > 0), -torch.inf), "amax")
                upper.scatter_reduce_(1, index, end.where(wanted & (sign < 0), torch.inf), "amin")


def _rounded_up(count: int) -> int:
    """To four significant bits, since a convolution is compiled anew for each batch size."""
    step = 1 << max(count.bit_length() - 4, 0)
    return count + -count % step
