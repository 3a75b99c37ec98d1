"""Graphs that were stored for one batch size."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.inputs.formats.program import (
    Join,
    Operation,
    Program,
    Reshape,
    Stretch,
    difference,
    probe_rows,
)
from brinkline.inputs.outputs import unsaturated


def in_batches(forward: Callable[[Tensor], Tensor], size: int | None, x: Tensor) -> Tensor:
    """Any number of rows through a function that takes `size`, or any number if that is None."""
    if size is None:
        return forward(x)
    full = torch.cat([x, x[-1:].expand(-len(x) % size, *x.shape[1:])])
    return torch.cat([forward(part).reshape(size, -1) for part in full.split(size)])[: len(x)]


class InBatches(nn.Module):
    def __init__(self, program: nn.Module, size: int | None) -> None:
        super().__init__()
        self.program, self.size = program, size

    def forward(self, x: Tensor) -> Tensor:
        return in_batches(self.program, self.size, x)


def for_any_batch(
    program: Program, size: int | None, shape: Sequence[Any], dtype: torch.dtype
) -> nn.Module:
    """`program` for rows of this shape, rewritten to take any number at once if it allows that."""
    plain = InBatches(program, size).eval()
    if None in shape or not shape:
        return plain
    rows = probe_rows(3 if size != 3 else 4, shape, dtype)
    # Whatever goes wrong in the rewritten one, the plain one is right.
    with torch.no_grad(), suppress(Exception):
        free = _freed(program, probe_rows(size or 2, shape, dtype))
        expected = plain(rows.clone()).reshape(len(rows), -1)
        if all(
            difference(*unsaturated(free(rows[:n].clone()).reshape(n, -1), expected[:n])) < 1e-4
            for n in (1, len(rows))
        ):
            return free
    return plain


def _freed(program: Program, batch: Tensor) -> Program:
    """A copy whose reshapes leave their first dimension open, and whose joins stretch to it."""
    seen: dict[nn.Module, tuple[Any, Any]] = {}

    def note(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        seen[layer] = (inputs[0], output)

    with ExitStack() as hooks:
        for layer in program.layers:
            if isinstance(layer, Reshape | Join | Stretch):
                hooks.enter_context(layer.register_forward_hook(note))
        program(batch)
    free = copy.deepcopy(program)
    for place, layer in enumerate(program.layers):
        if layer not in seen or not seen[layer][1].is_floating_point():
            continue
        given, made = seen[layer]
        if isinstance(layer, Join):
            free.layers[place] = Operation(partial(_join_rows, layer.function, len(batch)))
        elif isinstance(layer, Stretch):
            if given.ndim == made.ndim and len(given) == len(made):
                free.layers[place] = Operation(partial(_to_shape, Tensor.expand, made.shape[1:]))
        elif made.ndim == 2 and given.ndim > 2 and len(made) == len(given):
            # As a layer, so that it can be folded into the next.
            free.layers[place] = nn.Flatten()
            inputs, outputs, spent = free.wiring[place]
            free.wiring[place] = (inputs[:1], outputs, spent)
        else:
            free.layers[place] = Operation(partial(_to_shape, Tensor.reshape, made.shape[1:]))
    return free.eval()


def _to_shape(how: Callable[..., Tensor], row: Sequence[int], x: Tensor, *_stored: Any) -> Tensor:
    return how(x, (-1, *row))


def _join_rows(join: Callable[..., Tensor], stored: int, *parts: Tensor) -> Tensor:
    """A class token, say, is stored once for each row of the fixed batch."""
    rows = next((len(part) for part in parts if len(part) != stored), stored)
    return join(*(p if len(p) == rows else p[:1].expand(rows, *p.shape[1:]) for p in parts))
