"""Searches along one path for each row."""

from collections.abc import Callable

import torch
from torch import Tensor

from brinkline.attacks.queries.oracle import Oracle


def bisect(
    oracle: Oracle,
    rows: Tensor,
    path: Callable[[Tensor], Tensor],
    near: Tensor,
    far: Tensor,
    steps: int,
) -> Tensor:
    """The least value that is seen to fool. `path` gives the change for each row's value."""
    for _ in range(steps if len(rows) else 0):
        middle = (near + far) / 2
        fooled = oracle.fools(rows, path(middle))
        near, far = torch.where(fooled, near, middle), torch.where(fooled, middle, far)
    return far


def cut_to(oracle: Oracle, rows: Tensor, changes: Tensor, size: Tensor) -> Tensor:
    """The nearest changes of at most that size."""
    changes, low, high = _shaped(oracle, rows, changes)
    return oracle.norm.project(changes, size, low, high).flatten(1)


def farthest(oracle: Oracle, rows: Tensor, pull: Tensor, size: Tensor) -> Tensor:
    """The changes of at most that size which gain most along `pull`."""
    pull, low, high = _shaped(oracle, rows, pull)
    return oracle.norm.best_within(pull, size, low, high).flatten(1)


def _shaped(oracle: Oracle, rows: Tensor, changes: Tensor) -> list[Tensor]:
    flat = changes, oracle.low.index_select(0, rows), oracle.high.index_select(0, rows)
    return [each.view(len(rows), *oracle.shape) for each in flat]


def shorten(oracle: Oracle, rows: Tensor, changes: Tensor, far: Tensor, steps: int) -> Tensor:
    """Cut `changes`, which fool at the sizes `far`, for as long as they still do."""

    def path(size: Tensor) -> Tensor:
        return cut_to(oracle, rows, changes, size)

    return (
        path(bisect(oracle, rows, path, torch.zeros_like(far), far, steps))
        if len(rows)
        else changes
    )
