"""The pattern of a matrix, apart from its entries, since several matrices share one pattern."""

import warnings

import torch
from torch import Tensor

_WORTH_PACKING, _FULL_ENOUGH = 1 << 15, 0.25


class Full:
    """Entries are shaped (rows, columns)."""

    def matrix(self, entries: Tensor) -> Tensor:
        return entries

    def transposed(self, entries: Tensor) -> Tensor:
        return entries.T

    def by_row(self, values: Tensor) -> Tensor:
        return values[:, None]

    def by_column(self, values: Tensor) -> Tensor:
        return values

    def row_sums(self, entries: Tensor) -> Tensor:
        return entries.sum(1)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of `left @ right.T`."""
        return left @ right.T


class Sparse(Full):
    """Entries are flat, row by row."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self.rows, self.columns, self.shape = rows.int(), columns.int(), shape
        self.order = self.columns.argsort(stable=True).int()
        self.across = _starts(rows, shape[0]), self.columns
        self.down = _starts(columns, shape[1]), self.rows[self.order]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR")  # said once, on first use
            self.blank = self.matrix(torch.zeros(len(rows), device=rows.device))

    def matrix(self, entries: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(*self.across, entries, self.shape, check_invariants=False)

    def transposed(self, entries: Tensor) -> Tensor:
        turned = entries.index_select(0, self.order)
        return torch.sparse_csr_tensor(*self.down, turned, self.shape[::-1], check_invariants=False)

    def by_row(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.rows)

    def by_column(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.columns)

    def row_sums(self, entries: Tensor) -> Tensor:
        return self.matrix(entries) @ entries.new_ones(self.shape[1])

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        if left.shape[1] == 1:
            return self.by_row(left[:, 0]).mul_(self.by_column(right[:, 0]))
        products: Tensor = torch.sparse.sampled_addmm(self.blank.to(left), left, right.T, beta=0)
        return products.values()


def pattern_of(matrix: Tensor) -> tuple[Full, Tensor]:
    """The pattern that multiplies faster, and the matrix's entries in it."""
    if matrix.numel() < _WORTH_PACKING or matrix.count_nonzero() > _FULL_ENOUGH * matrix.numel():
        return Full(), matrix.contiguous()
    rows, columns = matrix.nonzero().T
    return Sparse(rows, columns, (matrix.shape[0], matrix.shape[1])), matrix[rows, columns]


def _starts(groups: Tensor, count: int) -> Tensor:
    return torch.cat([groups.new_zeros(1), groups.bincount(minlength=count).cumsum(0)]).int()
