"""The linear laws of one problem, stacked as G u = b + noise, with G kept in each law's own structure.

Fields have shape (..., *batch, n) and multipliers (..., *batch, m).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from pdeguard.errors import InputError

from .layout import subset

Entrywise = Callable[[Tensor], Tensor]

MAX_ROWS = 8192  # for anything that needs the m × m matrix
_SHORT = 1 << 14  # cells up to which a dot product rounds as little as a sum in pairs, with no temporary
_CHUNK = 1 << 22  # values of G that a Gram matrix spells out at a time


class Rows(Protocol):
    """One law's part of G."""

    m: int
    axes: int  # of `tensor`, behind those of the batch
    tensor: Tensor  # its entries

    def apply(self, u: Tensor) -> Tensor: ...
    def adjoint(self, y: Tensor) -> Tensor: ...
    def mapped(self, function: Entrywise) -> "Rows": ...


class Sums:
    """Weighted sums over m equal runs of consecutive cells, which take O(n) memory whatever m is."""

    axes = 1

    def __init__(self, weights: Tensor, m: int) -> None:
        self.tensor, self.m = weights, m

    def apply(self, u: Tensor) -> Tensor:
        if self.m == 1 and self.tensor.numel() == u.shape[-1] <= _SHORT and u.ndim >= self.tensor.ndim:
            return (u @ self.tensor.flatten())[..., None]
        return (self.tensor * u).unflatten(-1, (self.m, -1)).sum(-1)

    def adjoint(self, y: Tensor) -> Tensor:
        return (self.tensor.unflatten(-1, (self.m, -1)) * y[..., None]).flatten(-2)

    def mapped(self, function: Entrywise) -> "Sums":
        return Sums(function(self.tensor), self.m)

    def cross(self, other: "Sums", variance: Tensor) -> Tensor:
        """G diag(variance) G_otherᵀ. Each run of the finer law lies within one run of the coarser."""
        if self.m < other.m:
            return other.cross(self, variance).mT
        owner = torch.eye(other.m, dtype=variance.dtype, device=variance.device)
        return self.apply(variance * other.tensor)[..., None] * owner.repeat_interleave(self.m // other.m, 0)


class DenseRows:
    """A matrix of shape (*batch, runs, r, cells), applied to each run of consecutive cells."""

    axes = 3

    def __init__(self, matrix: Tensor) -> None:
        self.tensor, self.m = matrix, matrix.shape[-3] * matrix.shape[-2]

    def apply(self, u: Tensor) -> Tensor:
        runs = u.unflatten(-1, (-1, self.tensor.shape[-1]))
        return torch.einsum("...grc,...gc->...gr", self.tensor, runs).flatten(-2)

    def adjoint(self, y: Tensor) -> Tensor:
        runs = y.unflatten(-1, (-1, self.tensor.shape[-2]))
        return torch.einsum("...grc,...gr->...gc", self.tensor, runs).flatten(-2)

    def mapped(self, function: Entrywise) -> "DenseRows":
        return DenseRows(function(self.tensor))


class SparseRows:
    """A matrix in coordinate form, applied to each run of consecutive cells."""

    axes = 1

    def __init__(self, indices: Tensor, values: Tensor, shape: Sequence[int], runs: int) -> None:
        self.indices, self.tensor, self.shape, self.runs = indices, values, shape, runs
        self.m = runs * shape[0]

    def apply(self, u: Tensor) -> Tensor:
        return self._product(u, 1, 0)

    def adjoint(self, y: Tensor) -> Tensor:
        return self._product(y, 0, 1)

    def mapped(self, function: Entrywise) -> "SparseRows":
        return SparseRows(self.indices, function(self.tensor), self.shape, self.runs)

    def _product(self, x: Tensor, source: int, target: int) -> Tensor:
        terms = x.unflatten(-1, (self.runs, -1)).index_select(-1, self.indices[source]) * self.tensor
        result = terms.new_zeros(*terms.shape[:-1], self.shape[target])
        return result.index_add(-1, self.indices[target], terms).flatten(-2)


class Equations:
    """G, the totals b of shape (*batch, m), and the variances σ_G² of their noise."""

    def __init__(self, parts: Sequence[Rows], total: Tensor, noise: Tensor, n: int) -> None:
        self.parts, self.total, self.noise, self.n = list(parts), total, noise, n
        self.sizes = [part.m for part in parts]
        self.m = sum(self.sizes)

    def __add__(self, other: "Equations") -> "Equations":
        total, noise = _join(self.total, other.total), _join(self.noise, other.noise)
        return Equations([*self.parts, *other.parts], total, noise, self.n)

    def aiming_at(self, total: Tensor) -> "Equations":
        return Equations(self.parts, total, self.noise, self.n)

    def mapped(self, function: Entrywise) -> "Equations":
        return Equations([part.mapped(function) for part in self.parts], self.total, self.noise, self.n)

    def among(self, chosen: Tensor) -> "Equations":
        """The equations of the chosen problems, along one axis."""
        parts = [part.mapped(partial(subset, chosen=chosen, axes=part.axes)) for part in self.parts]
        total = subset(self.total, chosen).expand(int(chosen.sum()), -1)
        return Equations(parts, total, subset(self.noise, chosen), self.n)

    def absolute(self) -> "Equations":
        return self.mapped(torch.abs)

    def apply(self, u: Tensor) -> Tensor:
        """G u."""
        return _join(*[part.apply(u) for part in self.parts])

    def adjoint(self, y: Tensor) -> Tensor:
        """Gᵀ y."""
        terms = [part.adjoint(piece) for part, piece in zip(self.parts, y.split(self.sizes, -1), strict=True)]
        return sum(terms[1:], terms[0])

    def rows(self, start: int = 0, stop: int = MAX_ROWS) -> Tensor:
        """Rows of G spelt out, along a new first axis."""
        self._require_few()
        index = torch.arange(self.m, device=self.total.device)
        picks = (index[start:stop, None] == index).to(self.total.dtype)
        return self.adjoint(picks.reshape(-1, *[1] * (self.total.ndim - 1), self.m))

    def sandwich(self, times: Callable[[Tensor], Tensor]) -> Tensor:
        """G M Gᵀ, where `times` multiplies by M."""
        step = max(1, _CHUNK // (self.n * max(1, self.total.numel() // self.m)))
        chunks = [self.apply(times(self.rows(start, start + step))) for start in range(0, self.m, step)]
        return torch.cat(chunks).movedim(0, -1)

    def gram(self, variance: Tensor) -> Tensor:
        """G diag(variance) Gᵀ."""
        self._require_few()
        sums = [part for part in self.parts if isinstance(part, Sums)]
        if len(sums) < len(self.parts):
            rank = max(variance.ndim, self.total.ndim)
            return self.with_rank(rank).sandwich(lambda rows: variance * rows)
        return _join(*[_join(*[row.cross(column, variance) for column in sums]).mT for row in sums])

    def with_rank(self, ndim: int) -> "Equations":
        """The same equations, for fields that have `ndim` axes, such as a stack of samples."""
        return self.aiming_at(self.total[(None,) * (ndim - self.total.ndim)])

    def _require_few(self) -> None:
        if self.m > MAX_ROWS:
            raise InputError(
                f"These laws tie {self.m} equations together, and the limit is {MAX_ROWS}. More are possible "
                "only for the mean and samples under a diagonal prior, with no Bounds or Monotone."
            )


def _join(*pieces: Tensor) -> Tensor:
    """Concatenates along the last axis, broadcasting the others."""
    if len(pieces) == 1:
        return pieces[0]
    batch = torch.broadcast_tensors(*[piece[..., 0] for piece in pieces])[0].shape
    return torch.cat([piece.expand(*batch, -1) for piece in pieces], -1)
