"""Records whose tensors share a first dimension, so that rows can be picked and replaced."""

import copy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass
class Rows:
    """Tensor and `Rows` fields hold one entry per row; all other fields are shared."""

    def take(self, index: Tensor) -> Self:
        taken = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(taken, name, value.index_select(0, index))
            elif isinstance(value, Rows):
                setattr(taken, name, value.take(index))
        return taken

    def put(self, index: Tensor, other: Self, written: set[int] | None = None) -> None:
        """Overwrite the rows at `index` with those of `other`, in place."""
        written = set() if written is None else written
        own = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        for name, value in own.items():
            # Fields often start as one tensor, or as an expanded one.
            if value.data_ptr() in written or not value.is_contiguous():
                value = value.clone()
                setattr(self, name, value)
            written.add(value.data_ptr())
            value.index_copy_(0, index, getattr(other, name))
        for name, value in vars(self).items():
            if isinstance(value, Rows):
                value.put(index, getattr(other, name), written)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value per row, shaped to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def indices(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def spread(rows: Tensor, most: int) -> Tensor:
    """From all over the data, which may be sorted by class."""
    count = min(most, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // max(count, 1)]


def group_records(group: Tensor, values: Tensor, to_beat: Tensor) -> Tensor:
    """The position of each group's lowest value, if it is below that group's entry in `to_beat`."""
    lowest = to_beat.scatter_reduce(0, group, values, "amin")
    winners = indices((values == lowest[group]) & (values < to_beat[group]))
    # Of tied winners take one: writing two to the same row at once could blend them.
    chosen = torch.full_like(to_beat, -1, dtype=torch.long)
    chosen.scatter_reduce_(0, group[winners], winners, "amax")
    return chosen[chosen >= 0]


def rank_in_group(group: Tensor, values: Tensor) -> Tensor:
    """0 for each group's lowest value, 1 for the next, and so on."""
    order = values.argsort(stable=True)
    order = order[group[order].argsort(stable=True)]
    groups = group[order]
    rank = torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
    return torch.empty_like(rank).index_copy_(0, order, rank)


def lowest_in_group(group: Tensor, values: Tensor) -> Tensor:
    """For each entry, the lowest value in its group."""
    lowest = values.new_full((int(group.max()) + 1,), torch.inf)
    return lowest.scatter_reduce_(0, group, values, "amin")[group]
