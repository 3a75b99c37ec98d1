"""What a model computes on one row, as sums of linear maps and two activations."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from brinkline.proofs.graphs.activations import Activation
from brinkline.proofs.graphs.forms import Forms
from brinkline.proofs.graphs.maps import Map, Scale

INPUT = 0
_ELEMENTWISE = 40  # touching a value takes about as long as so many products in a matrix


class Unprovable(Exception):
    """No proof applies. The message completes "No proof was tried: ..."."""


class TooLarge(Unprovable):
    pass


@dataclass
class Node:
    """An activation of its one source, or else `bias` plus one map of each source."""

    shape: tuple[int, ...]
    sources: list[int] = field(default_factory=list)
    maps: list[Map] = field(default_factory=list)
    bias: Tensor | None = None
    activation: Activation | None = None
    larger_of: tuple[int, ...] = ()  # it equals the largest of these, which gives tighter ranges
    obstacle: str | None = None  # why it has no rule; harmless unless the output depends on it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def fan_in(self) -> float:
        """The products in each of its values."""
        return sum(each.products for each in self.maps) / self.size

    def linear(
        self, values: list[Tensor] | dict[int, Tensor], of: Callable[[Map], Map] = lambda same: same
    ) -> Tensor:
        """The sum of the maps, each changed by `of`, on the values of all nodes."""
        first, *rest = (
            of(each).forward(values[source])
            for source, each in zip(self.sources, self.maps, strict=True)
        )
        return sum(rest, first)

    def affine(self, values: list[Tensor]) -> Tensor:
        return self.linear(values) if self.bias is None else self.linear(values) + self.bias


@dataclass(frozen=True)
class Walk:
    width: int  # the most weights that one form gets
    stays_in_windows: bool


@dataclass
class Graph:
    """The first node is the input, the last gives the scores, and sources come before their use."""

    nodes: list[Node]

    @classmethod
    def leading_to(cls, nodes: list[Node], last: int) -> "Graph":
        needed = {INPUT, last}
        for at in range(last, INPUT, -1):
            if at in needed:
                needed.update(nodes[at].sources, nodes[at].larger_of)
        place = {old: new for new, old in enumerate(sorted(needed))}
        kept = []
        for node in map(nodes.__getitem__, place):
            if node.obstacle:
                raise Unprovable(node.obstacle)
            sources, larger_of = ([place[at] for at in of] for of in (node.sources, node.larger_of))
            kept.append(replace(node, sources=sources, larger_of=tuple(larger_of)))
        return cls(kept)

    @property
    def last(self) -> int:
        return len(self.nodes) - 1

    @cached_property
    def values_per_row(self) -> int:
        return sum(node.size for node in self.nodes)

    @cached_property
    def most_uses(self) -> int:
        return max(Counter(source for node in self.nodes for source in node.sources).values())

    @cached_property
    def entry(self) -> int:
        """The last node that only scales and shifts the input, and that all paths go through."""
        at = INPUT
        while at < self.last and sum(node.sources.count(at) for node in self.nodes) == 1:
            if [type(each) for each in self.nodes[at + 1].maps] != [Scale]:
                break
            at += 1
        return at

    @cached_property
    def walks(self) -> dict[int, Walk]:
        """From the last node, and from each activation's source."""
        starts = {self.last} | {node.sources[0] for node in self.nodes if node.activation}
        return {at: self._try_walk(at) for at in starts}

    @cached_property
    def leans(self) -> dict[int, Tensor]:
        """For each affine value: 1 if its weights have one sign, down to 0 if they cancel."""
        ones = [self.nodes[-1].maps[0].weight.new_ones(1, node.size) for node in self.nodes]
        return {
            at: (node.linear(ones).abs() / node.linear(ones, lambda m: m.absolute)).nan_to_num_(0)
            for at, node in enumerate(self.nodes)
            if node.maps
        }

    def contents(self) -> list[object]:
        """Every tensor and setting that makes it the function that it is."""
        parts: list[Node | Map] = [*self.nodes, *(m for node in self.nodes for m in node.maps)]
        return [getattr(part, f.name) for part in parts for f in fields(part) if f.name != "maps"]

    def values(self, x: Tensor) -> list[Tensor]:
        """Every node's values on some rows, flat and in float64."""
        values = [x.flatten(1).double()]
        for node in self.nodes[1:]:
            function = node.activation
            values.append(
                function.apply(values[node.sources[0]]) if function else node.affine(values)
            )
        return values

    def walk_back(
        self,
        start: int,
        forms: Forms,
        cross: Callable[[int, Forms], Forms],
        spend: Callable[[float], None],
        stop: int = INPUT,
    ) -> Forms:
        """Forms over the change in node `start`, as forms over the change in the input or `entry`.

        `cross` takes them through an activation. `spend` is told the work of each step.
        """
        waiting = {start: forms}
        for at in range(start, stop, -1):
            if at not in waiting:
                continue
            node, forms = self.nodes[at], waiting.pop(at)
            spend(forms.weights.numel() * (_ELEMENTWISE + node.fan_in))
            is_rough = forms.weights.dtype is torch.float32
            maps = [each.in_float32 if is_rough else each for each in node.maps]
            passed = [each.backward(forms) for each in maps] or [cross(at, forms)]
            for source, part in zip(node.sources, passed, strict=True):
                waiting[source] = waiting[source] + part if source in waiting else part
        return waiting[stop]

    def _try_walk(self, at: int) -> Walk:
        one = self.nodes[-1].maps[0].weight.new_ones(1, 1)
        widths = [self.nodes[at].size] if at == self.last else []

        def note(_: int, forms: Forms) -> Forms:
            widths.append(forms.weights.numel())
            return forms

        start = Forms.of_values(self.nodes[at].shape, one.long() - 1, one)
        window = note(INPUT, self.walk_back(at, start, note, lambda _: None)).window
        return Walk(max(widths), window is not None and window.place is not None)
