"""Any linear law G u = b + σ_G ε, given as its matrix G."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError

from ..arrays import Array, as_real, needs_gradient, summary
from ..layout import FieldLayout, align
from .base import LinearLaw, axes_holding
from .equations import DenseRows, Rows
from .operators import Memo, OperatorRows, SparseMatrix


class Linear(LinearLaw):
    """matrix @ u = total, where u is the field's trailing axes flattened in C order.

    A sparse law keeps its factorisation for as long as it and the prior's covariance stay the same, so build
    it once.

    Args:
        matrix: Shape (..., m, n), dense; or (m, n), as a SciPy or torch sparse matrix.
        total: Broadcasts to (..., m).
        noise_std: σ_G, which broadcasts like `total`.
    """

    def __init__(self, matrix: Array, total: Array = 0.0, *, noise_std: Array = 0.0) -> None:
        super().__init__(total, noise_std)
        self.indices: Tensor | None = None
        if hasattr(matrix, "tocoo"):
            entries = matrix.tocsr().tocoo()
            self.indices = torch.from_numpy(np.stack([entries.row, entries.col]))
            self.values, self.shape = as_real(entries.data, "matrix"), tuple(matrix.shape)
        elif isinstance(matrix, Tensor) and matrix.layout != torch.strided:
            entries = matrix.to_sparse_coo().coalesce()
            self.indices = entries.indices()
            self.values, self.shape = as_real(entries.values(), "matrix"), tuple(matrix.shape)
        else:
            self.values = torch.atleast_2d(as_real(matrix, "matrix"))
            self.shape = tuple(self.values.shape[-2:])
        if 0 in self.values.shape[:-2] + self.shape or len(self.shape) != 2:
            raise InputError(f"`matrix` must have shape (equations, cells), but has {self.shape}.")
        self.in_torch, self.memo = self.indices is None, Memo()

    def __repr__(self) -> str:
        return f"Linear(<shape {self.shape}>, total={summary(self.total)})"

    def span(self, field: Tensor) -> int:
        return axes_holding(self.shape[-1], field, "matrix")

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.shape[:1]

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        axes = field.ndim - self.span(field) + 2 if self.indices is None else None
        return {"indices": None, "values": axes, **self._state_of_totals(field)}, {"shape": self.shape}

    def rows(self, layout: FieldLayout, span: int) -> Rows:
        values, groups = self.values.to(layout.device, torch.float64), layout.event[:-span]
        if self.indices is not None:
            values = layout.finite(values[(None,) * len(layout.batch)], "matrix").flatten()
            build = partial(SparseMatrix.from_entries, self.indices, values, self.shape)
            matrix = self.memo.get("matrix", [self.indices, values], build)
            learned = (self.indices.to(layout.device), values) if needs_gradient(values) else None
            return OperatorRows(matrix, layout, learned=learned)
        values = align(values, (*layout.shape[:-span], *self.shape), "matrix", "the shape")
        batch = values.shape[: len(layout.batch)]
        values = layout.finite(values, "matrix").expand(*batch, *groups, -1, -1)
        return DenseRows(values.reshape(*batch, math.prod(groups), *self.shape))
