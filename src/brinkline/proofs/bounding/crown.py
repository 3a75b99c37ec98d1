"""CROWN's walk back through the lines that enclose each activation (Zhang et al. 2018).

It carries changes from an anchor: the middle of the region, sent through the lower lines. So only
the upper lines have offsets. In float32, each line is moved outwards by the worst that rounding
can do (Higham 2002, section 3.1), which on changes is a tiny share of a range.
"""

from dataclasses import replace

import torch
from torch import Tensor

from brinkline.proofs.bounding.reach import Reach
from brinkline.proofs.budget import Budget
from brinkline.proofs.graphs.forms import Forms, dot
from brinkline.proofs.graphs.graph import INPUT, Graph, Node

# The most that a weight loses to underflow: a sum of 2^30 products, each flushed to zero.
_UNDERFLOW = 2**30 * torch.finfo(torch.float32).tiny


class Crown:
    """Walks in one precision. The lists of ranges may grow, and tighten, between walks."""

    def __init__(
        self,
        graph: Graph,
        x: Tensor,
        reach: Reach,
        ranges: tuple[list[Tensor], list[Tensor]],
        budget: Budget,
        precision: torch.dtype,
    ) -> None:
        self.graph, self.budget, self.precision = graph, budget, precision
        self.lower, self.upper = ranges
        self.is_rough = precision is torch.float32
        self.reach = reach.in_float32() if self.is_rough else reach
        self.stop = graph.entry if reach.eps is None else INPUT
        self.anchors = [x + reach.middle]
        # For each activation: the lower slope, and what the upper line adds to slope and offset.
        self.crossings: dict[int, list[Tensor]] = {}
        # Per unit of weight on a value: the most that float32 loses up to the next activations.
        self.errors = [torch.full_like(x, _UNDERFLOW)]
        self.underflow = torch.zeros_like(x[:, :1])  # the part of that which all values have

    def lowest(self, start: int, forms: Forms) -> Tensor:
        """A lower bound on each form over node `start`. Its weights must be exact in float32."""
        change = self._lowest_change(
            start, replace(forms, weights=forms.weights.to(self.precision))
        )
        if self.is_rough:
            change -= dot(forms.weights.abs(), forms.align(self.errors[start]))
        return known(change + dot(forms.weights, forms.align(self.anchors[start])))

    def lowest_of_values(self, start: int, index: Tensor, sign: Tensor) -> Tensor:
        """The same for `Forms.of_values`."""
        forms = Forms.of_values(self.graph.nodes[start].shape, index, sign.to(self.precision))
        change = self._lowest_change(start, forms)
        if self.is_rough:
            change -= self.errors[start].reshape(len(index), -1).gather(1, index)
        return known(change + sign * self.anchors[start].reshape(len(index), -1).gather(1, index))

    def _lowest_change(self, start: int, forms: Forms) -> Tensor:
        for at in range(len(self.anchors), start + 1):
            self._prepare(at, self.graph.nodes[at])
        total = self.underflow.new_zeros(forms.weights.shape[:2])

        def cross(at: int, forms: Forms) -> Forms:
            slope, more_slope, gap = map(forms.align, self.crossings[at])
            negative = forms.weights.clamp_max(0)
            total.add_(dot(negative, gap))
            return forms.holding(negative.mul_(more_slope).addcmul_(forms.weights, slope))

        forms = self.graph.walk_back(start, forms, cross, self.budget.spend, self.stop)
        error = self._sum_error(forms.weights.shape[2] + 8)
        if self.reach.eps is not None:  # the sizes of its terms add up to at most three times it
            return total + self.reach.lowest(forms).double() * (1 + 4 * error)
        span = self._span(self.stop) * (1 + 2 * error)
        return total - dot(forms.weights.abs(), forms.align(span.to(self.precision)))

    def _prepare(self, at: int, node: Node) -> None:
        if self.is_rough:
            self.underflow += _UNDERFLOW * (self._span(at - 1) + 1).sum(1, keepdim=True)
            self.errors.append(self._error_of(node) + self.underflow)
        if not node.activation:
            self.anchors.append(node.affine(self.anchors))
            return
        (source,) = node.sources
        below, above = node.activation.lines(self.lower[source], self.upper[source])
        low, high = (e.offset.addcmul(e.slope, self.anchors[source]) for e in (below, above))
        if self.is_rough:
            error, span = self._sum_error(8 + self.graph.most_uses), self._span(source)
            steepest = torch.maximum(below.slope, above.slope)
            slack = steepest * ((1 + error) * self.errors[source] + error * span)
            slack += steepest.sign() * _UNDERFLOW * (span + 1)
            low, high = low - slack, high + slack
        gap = high - low
        gap += 2 * self._sum_error(node.size) * gap.abs()
        self.anchors.append(low)
        parts = below.slope, above.slope - below.slope, gap
        self.crossings[at] = [each.to(self.precision) for each in parts]

    def _error_of(self, node: Node) -> Tensor:
        """A weight on a source is a sum of at most so many products, and then of other paths."""
        if node.activation:
            return torch.zeros_like(self.anchors[node.sources[0]])
        error = self._sum_error(max(each.fan_out for each in node.maps) + self.graph.most_uses)
        lost = {at: (1 + error) * self.errors[at] + error * self._span(at) for at in node.sources}
        return node.linear(lost, lambda each: each.absolute)

    def _span(self, at: int) -> Tensor:
        """How far each value can be from its anchor."""
        return torch.maximum(self.upper[at] - self.anchors[at], self.anchors[at] - self.lower[at])

    def _sum_error(self, terms: int) -> float:
        """The most that a sum of so many rounded products errs, as a share of their sizes."""
        first_order = (terms + 4) * 2.0**-24 * self.is_rough
        return first_order / (1 - first_order) if first_order < 0.25 else torch.inf


def known(bounds: Tensor) -> Tensor:
    """Lower bounds, with no claim where the arithmetic broke down."""
    return bounds.nan_to_num_(-torch.inf, -torch.inf, -torch.inf)
