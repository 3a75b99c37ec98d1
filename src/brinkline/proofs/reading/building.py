"""Tensors that hold, in place of each number, the name of the value in the graph that it is.

Moving names around is exactly what slicing, reshaping, joining and writing in place do to
numbers. So torch itself works out all of these, views and aliases included.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from brinkline.proofs.graphs.activations import Activation
from brinkline.proofs.graphs.convolution import Conv
from brinkline.proofs.graphs.forms import as_image
from brinkline.proofs.graphs.graph import Node, TooLarge
from brinkline.proofs.graphs.maps import Map, Pick, Scale

_PER_NODE = 1 << 32  # a name is its node's number times this, plus its place in the node


class NoRule(Exception):
    """A known operation is used in a way that has no rule. The message says how."""


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input. Rules take these, plain tensors and numbers."""

    names: Tensor  # float64, which every operation takes
    builder: "Builder"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.names.shape)

    def moved(self, names: Tensor) -> "Value":
        return Value(names, self.builder)

    def through(self, linear: Map, shape: Sequence[int], bias: Any = None) -> "Value":
        node = Node(tuple(shape), [self.builder.node_of(self)], [linear])
        node.bias = None if bias is None else self.builder.flat(bias, shape)
        return self.builder.add(node)

    def activated(self, function: Activation) -> "Value":
        return self.builder.add(Node(self.shape, [self.builder.node_of(self)], activation=function))


@dataclass
class Builder:
    device: torch.device
    room: int  # for values and weights, which bounds the memory and the time that reading takes
    nodes: list[Node] = field(default_factory=list)
    constants: dict[int, Tensor] = field(default_factory=dict)  # by the number of their node

    def add(self, node: Node) -> Value:
        self.room -= node.size + sum(each.weight.numel() for each in node.maps)
        if self.room < 0:
            raise TooLarge
        self.nodes.append(node)
        return Value(self._names(len(self.nodes) - 1).view(node.shape), self)

    def named(self, operand: Any) -> Value:
        """A constant gets names too, so that it can be moved among other values."""
        if isinstance(operand, Value):
            return operand
        values = self.numbers(operand)
        self.constants[len(self.nodes)] = values.flatten()
        return self.add(Node(tuple(values.shape)))

    def operand(self, names: Tensor) -> Value | Tensor:
        """The numbers themselves, if none of them depends on the input."""
        owners = self._owners(names)
        if all(owner in self.constants for owner in owners):
            return self._constant_part(names.flatten().long(), owners).view(names.shape)
        return Value(names, self)

    def numbers(self, constant: Any) -> Tensor:
        if not isinstance(constant, Tensor | Real):
            raise NoRule("where two of its arguments depend on the input")
        if isinstance(constant, Tensor) and constant.numel() > self.room:
            raise TooLarge
        return torch.as_tensor(constant, dtype=torch.float64, device=self.device).detach().clone()

    def flat(self, constant: Any, shape: Sequence[int]) -> Tensor:
        return self.numbers(constant).expand(*shape).flatten()

    def sum(self, *terms: tuple[Any, Any]) -> Value:
        """The sum of operands, each times a constant factor, with broadcasting."""
        parts = [(each, self.numbers(factor)) for each, factor in terms]
        shapes = [torch.Size(getattr(side, "shape", ())) for part in parts for side in part]
        node = Node(tuple(torch.broadcast_tensors(*map(_shaped, shapes))[0].shape))
        for each, factor in parts:
            if isinstance(each, Value):
                node.sources.append(self.node_of(each.moved(each.names.expand(node.shape))))
                single = factor.numel() == 1
                node.maps.append(Scale(factor.sum() if single else self.flat(factor, node.shape)))
            else:
                bias = self.flat(self.numbers(each) * factor, node.shape)
                node.bias = bias if node.bias is None else node.bias + bias
        return self.add(node)

    def node_of(self, value: Value) -> int:
        """The node that holds just these values in this order. It is added if there is none."""
        names, owners = value.names.flatten().long(), self._owners(value.names)
        live = [owner for owner in owners if owner not in self.constants]
        if not live:
            raise NoRule("on a part that does not depend on the input")
        if torch.equal(names, self._names(live[0]).long()):
            return live[0]
        node = Node(value.shape, live, [self._selection(names, at, value.shape) for at in live])
        node.bias = self._constant_part(names, owners) if len(live) < len(owners) else None
        self.add(node)
        return len(self.nodes) - 1

    def _names(self, at: int) -> Tensor:
        places = torch.arange(self.nodes[at].size, dtype=torch.float64, device=self.device)
        return places + at * _PER_NODE

    def _owners(self, names: Tensor) -> list[int]:
        owners = (names.flatten().long() // _PER_NODE).unique_consecutive().unique()
        return list(owners.tolist())

    def _constant_part(self, names: Tensor, owners: list[int]) -> Tensor:
        values = torch.zeros_like(names, dtype=torch.float64)
        for owner in self.constants.keys() & owners:
            owned = names // _PER_NODE == owner
            values[owned] = self.constants[owner][names[owned] % _PER_NODE]
        return values

    def _selection(self, names: Tensor, owner: int, shape: tuple[int, ...]) -> Map:
        owned, source = names // _PER_NODE == owner, self.nodes[owner]
        pick = Pick(owned.double(), (names % _PER_NODE) * owned, source.size)
        return _as_grid(pick, source.shape, shape) or pick


def builder_of(*operands: Any) -> Builder:
    return next(each.builder for each in operands if isinstance(each, Value))


def _as_grid(pick: Pick, source: tuple[int, ...], target: tuple[int, ...]) -> Conv | None:
    """Padding, cropping and striding as a convolution, which keeps a form's window small."""
    before, after = as_image(source), as_image(target)
    if not (before and after and before[0] == after[0]):
        return None
    used = pick.weight.nonzero()[[0, -1], 0]
    ends = [
        [(at // image[2] % image[1], at % image[2]) for at in places.tolist()]
        for image, places in ((before, pick.index[used]), (after, used))
    ]
    (from_first, from_last), (first, last) = ends
    down, across = (
        max((from_last[i] - from_first[i]) // max(last[i] - first[i], 1), 1) for i in (0, 1)
    )
    padding = first[0] * down - from_first[0], first[1] * across - from_first[1]
    grid = Conv(pick.weight.new_ones(before[0], 1, 1, 1), before, after, (down, across), padding)
    places = torch.arange(1, math.prod(before) + 1).to(pick.weight)[None]
    return grid if torch.equal(grid.forward(places), pick.forward(places)) else None


def _shaped(shape: torch.Size) -> Tensor:
    # torch.broadcast_shapes imports SymPy, which takes longer than reading a model.
    return torch.empty(()).expand(shape)
