"""Rows of the form G = diag(kept) · A · diag(scale), for a constant operator A that is prepared once."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..arrays import is_differentiated, linear_map, traced, transformed
from ..layout import FieldLayout, subset
from .equations import Rows

Value = TypeVar("Value")


class Memo:
    """Keeps what was last built under each name, for as long as its key stays the same. A copy is empty."""

    def __init__(self) -> None:
        self._entries: dict[Any, tuple[list, Any]] = {}

    def __reduce__(self) -> tuple:
        return Memo, ()

    def get(self, name: Any, key: Sequence, build: Callable[[], Value]) -> Value:
        """Tensors in `key` are compared by their values, since a caller may change them in place."""
        known: list | None
        value: Any
        known, value = self._entries.get(name, (None, None))
        if known is None or len(known) != len(key) or not all(map(_same, known, key)):
            del known, value
            self._entries.pop(name, None)  # so that the old and the new are not in memory together
            with torch.inference_mode(False), torch.no_grad():
                known, value = [x.clone() if isinstance(x, Tensor) else x for x in key], build()
            self._entries[name] = known, value
        return value


def _same(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return type(a) is type(b) and a == b
    if a.shape != b.shape or a.device != b.device:
        return False
    return np.array_equal(a.numpy(force=True), b.numpy(force=True)) if a.is_cpu else torch.equal(a, b)


class Operator:
    """A constant matrix A."""

    def __init__(self, shape: tuple[int, int], grid: Any = None) -> None:
        self.shape, self.grid = shape, grid  # the `StencilGrid` on which it is a divergence, if it is one
        self.memo = Memo()  # where solvers keep their factorisations
        self.identity = object()  # stands for it in a memo's key, which must not keep it alive

    def times(self, x: Tensor, *, transposed: bool = False) -> Tensor:
        """A x or Aᵀ x, along the last axis."""
        raise NotImplementedError

    def power(self, exponent: int) -> "Operator":
        """The absolute values of its entries, to that power."""
        raise NotImplementedError

    def largest(self) -> float:
        raise NotImplementedError

    def surroundings(self, size: Tensor) -> Tensor:
        """As for `Rows`. On an even grid, all rows are connected and much alike."""
        return size.mean(-1, keepdim=True).expand_as(size)


class SparseMatrix(Operator):
    """SciPy multiplies by it on the CPU, and torch elsewhere."""

    def __init__(self, matrix: Any, grid: Any = None) -> None:
        super().__init__(matrix.shape, grid)
        self.csr = matrix.tocsr()

    @classmethod
    def from_entries(cls, indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> "SparseMatrix":
        from scipy.sparse import coo_matrix

        return cls(coo_matrix((values.numpy(force=True), tuple(indices.numpy(force=True))), shape))

    def times(self, x: Tensor, *, transposed: bool = False) -> Tensor:
        if traced() or transformed():  # which cannot follow SciPy, and whose tensors must not be kept
            return gathered_product(*self._on(x.device), self.shape, x, transposed)
        if not x.is_cpu:
            indices, values = self.memo.get("entries", [x.device], partial(self._on, x.device))
            return gathered_product(indices, values, self.shape, x, transposed)
        return linear_map(partial(self._product, transposed), partial(self._product, not transposed), x)

    def surroundings(self, size: Tensor) -> Tensor:
        if self.grid is not None and self.grid.even:
            return super().surroundings(size)
        mean, spread = self._averaging
        return spread.times(mean.times(size), transposed=True)

    def power(self, exponent: int) -> "SparseMatrix":
        return self.memo.get(("power", exponent), [], lambda: SparseMatrix(abs(self.csr).power(exponent)))

    def largest(self) -> float:
        return self.memo.get("largest", [], lambda: float(np.abs(self.csr.data).max(initial=0)))

    @cached_property
    def _averaging(self) -> tuple["SparseMatrix", "SparseMatrix"]:
        """P and Q, where Qᵀ P averages Σ|wᵢuᵢ| / Σ|wᵢ| over each set of connected rows, times Σ|wᵢ|."""
        from scipy.sparse import bmat, csr_matrix
        from scipy.sparse.csgraph import connected_components

        m, sizes = self.shape[0], self.power(1).csr
        graph = bmat([[None, self.csr != 0], [csr_matrix(self.shape[::-1], dtype=bool), None]])
        labels = np.zeros(m, int) if self.grid else connected_components(graph, directed=False)[1][:m]
        extent = sizes @ np.ones(self.shape[1])
        shares = 1 / np.where(extent > 0, extent * np.bincount(labels)[labels], np.inf)
        mean, spread = (SparseMatrix(csr_matrix((x, (labels, np.arange(m))))) for x in (shares, extent))
        return mean, spread

    @cached_property
    def _transposed(self) -> Any:
        return self.csr.T.tocsr()

    def _product(self, transposed: bool, x: Tensor) -> Tensor:
        matrix, rows = self._transposed if transposed else self.csr, x.numpy().reshape(-1, x.shape[-1])
        found = matrix @ rows[0] if len(rows) == 1 else np.ascontiguousarray((matrix @ rows.T).T)
        return torch.from_numpy(found.reshape(*x.shape[:-1], matrix.shape[0]))

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        coo = self.csr.tocoo()
        return torch.tensor(np.stack([coo.row, coo.col])).long().to(device), torch.tensor(coo.data).to(device)


def gathered_product(
    indices: Tensor, values: Tensor, shape: Sequence[int], x: Tensor, transposed: bool
) -> Tensor:
    """A x or Aᵀ x, for the matrix with these entries, on any device and with a gradient for `values`."""
    target = int(transposed)
    terms = x.index_select(-1, indices[1 - target]) * values
    return terms.new_zeros(*terms.shape[:-1], shape[target]).index_add(-1, indices[target], terms)


class OperatorRows(Rows):
    """The operator, applied to each run of consecutive cells.

    Args:
        scale: Multiplies the cells first, as a density does. Shape (*batch, n).
        kept: False for the rows that are left out. Shape (*batch, m).
        learned: The indices and values of the operator's entries, if those need a gradient.
    """

    def __init__(
        self,
        operator: Operator,
        layout: FieldLayout,
        scale: Tensor | None = None,
        kept: Tensor | None = None,
        learned: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.operator, self.kept, self.learned, self.scaled = operator, kept, learned, scale is not None
        one = torch.ones([1] * (len(layout.batch) + 1), dtype=torch.float64, device=layout.device)
        self.tensor, self.runs = one if scale is None else scale, layout.n // operator.shape[1]
        self.m = self.runs * operator.shape[0]
        self.shares_rounding = self.local or operator.grid is not None

    def apply(self, u: Tensor) -> Tensor:
        u = self.tensor * u if self.scaled or u.ndim < self.tensor.ndim else u
        return self.where_kept(self._times(u, False))

    def adjoint(self, y: Tensor) -> Tensor:
        u = self._times(self.where_kept(y), True)
        return self.tensor * u if self.scaled or u.ndim < self.tensor.ndim else u

    def where_kept(self, y: Tensor) -> Tensor:
        return y if self.kept is None else torch.where(self.kept, y, 0.0)

    def sparse(self) -> Any:
        from scipy import sparse

        if not isinstance(self.operator, SparseMatrix):
            return None
        matrix = self.operator.csr if self.runs == 1 else sparse.block_diag([self.operator.csr] * self.runs)
        if self.scaled:
            matrix = matrix @ sparse.diags(self.tensor.flatten().expand(matrix.shape[1]).numpy(force=True))
        if self.kept is not None:
            matrix = sparse.diags(self.kept.flatten().double().numpy(force=True)) @ matrix
        return matrix.tocsr()

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        rows = super().mapped(function)
        rows.scaled = True
        return rows

    def power(self, exponent: int) -> Self:
        rows = super().power(exponent)
        rows.operator, rows.learned = self.operator.power(exponent), None
        return rows

    def among(self, chosen: Tensor) -> Self:
        rows = super().among(chosen)
        rows.kept = None if self.kept is None else subset(self.kept, chosen)
        return rows

    def constant(self) -> Self:
        rows = super().constant()
        rows.learned = None
        return rows

    def largest(self) -> float:
        return super().largest() * self.operator.largest()

    def surroundings(self, size: Tensor) -> Tensor:
        if not self.shares_rounding:
            return super().surroundings(size)
        return self.operator.surroundings(size.unflatten(-1, (self.runs, -1))).flatten(-2)

    def tensors(self) -> list[Tensor]:
        return [self.tensor, *(self.learned or ())]

    def key(self) -> list:
        return [*super().key(), self.operator.identity, self.kept]

    def _times(self, x: Tensor, transposed: bool) -> Tensor:
        x = x if self.runs == 1 else x.unflatten(-1, (self.runs, -1))
        y = self.operator.times(x, transposed=transposed)
        if self.learned is not None and is_differentiated(values := self.learned[1]):
            y = y + gathered_product(
                self.learned[0].long(), values - values.detach(), self.operator.shape, x, transposed
            )
        return y if self.runs == 1 else y.flatten(-2)
