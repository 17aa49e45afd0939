"""The linear laws of one problem, stacked as G u = b + σ_G ε, with G kept in each law's own structure.

Fields have shape (..., *batch, n) and multipliers (..., *batch, m).
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from ..layout import subset

Entrywise = Callable[[Tensor], Tensor]

FEW = 64  # rows of one law, up to which they are best spelt out
_SHORT = 1 << 14  # cells up to which a dot product rounds as little as a sum in pairs, with no temporary
_CHUNK = 1 << 22  # values of G that a Gram matrix spells out at a time


class Rows:
    """One law's part of G."""

    m: int
    tensor: Tensor  # what may differ between the problems of a batch
    axes = 1  # of `tensor`, behind those of the batch
    disjoint = False  # whether no cell is in two rows
    shares_rounding = False  # whether `surroundings` is more than zero

    @property
    def local(self) -> bool:
        """Whether it has many rows of few cells each, so that a dense G Σ Gᵀ would be wasteful."""
        return self.m > FEW

    def apply(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    def adjoint(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def sparse(self) -> Any:
        """The rows of a single problem as a SciPy matrix, or None if they are not sparse."""
        raise NotImplementedError

    def mapped(self, function: Entrywise) -> Self:
        return self._with(function(self.tensor))

    def power(self, exponent: int) -> Self:
        """The absolute values of the entries, or their squares."""
        return self._with(self.tensor.abs() if exponent == 1 else self.tensor.square())

    def among(self, chosen: Tensor) -> Self:
        """The rows of the chosen problems, along one axis."""
        return self._with(subset(self.tensor, chosen, self.axes))

    def constant(self) -> Self:
        """A copy with no gradient, which later changes to the law's tensors do not reach."""
        return self._with(self.tensor.detach().clone())

    def _with(self, tensor: Tensor) -> Self:
        rows = object.__new__(type(self))
        vars(rows).update(vars(self), tensor=tensor)
        return rows

    def largest(self) -> float:
        return self.tensor.detach().abs().max().item() if self.tensor.numel() else 0.0

    def where_kept(self, y: Tensor) -> Tensor:
        """`y`, with zero for the rows that the law leaves out."""
        return y

    def surroundings(self, size: Tensor) -> Tensor:
        """What each row's Σ|wᵢuᵢ| would be at the mean level of the rows that it shares rounding with."""
        return torch.zeros_like(size)

    def tensors(self) -> list[Tensor]:
        """All that may need a gradient."""
        return [self.tensor]

    def key(self) -> list:
        """What decides the entries."""
        return [type(self), self.m, self.tensor]


class Sums(Rows):
    """Weighted sums over m equal runs of consecutive cells, which take O(n) memory whatever m is."""

    disjoint = True

    def __init__(self, weights: Tensor, m: int) -> None:
        self.tensor, self.m = weights, m

    def apply(self, u: Tensor) -> Tensor:
        if self.m == 1 and self.tensor.numel() == u.shape[-1] <= _SHORT and u.ndim >= self.tensor.ndim:
            return (u @ self.tensor.flatten())[..., None]
        return (self.tensor * u).unflatten(-1, (self.m, -1)).sum(-1)

    def adjoint(self, y: Tensor) -> Tensor:
        if self.m == 1:
            return self.tensor * y
        return (self.tensor.unflatten(-1, (self.m, -1)) * y[..., None]).flatten(-2)

    def sparse(self) -> Any:
        return _one_row_each(self.tensor, np.arange(self.m).repeat(self.tensor.numel() // self.m), self.m)

    def cross(self, other: "Sums", variance: Tensor) -> Tensor:
        """G diag(variance) G_otherᵀ. Each run of the finer law lies within one run of the coarser."""
        if self.m < other.m:
            return other.cross(self, variance).mT
        sums = self.apply(variance * other.tensor)[..., None]
        if other.m == 1:
            return sums
        owner = torch.eye(other.m, dtype=variance.dtype, device=variance.device)
        return sums * owner.repeat_interleave(self.m // other.m, 0)


class ChannelSums(Rows):
    """Weighted sums over the middle axis of cells that have the shape (runs, channels, places)."""

    disjoint = True

    def __init__(self, weights: Tensor, runs: int, places: int) -> None:
        self.tensor, self.shape, self.m = weights, (runs, -1, places), runs * places

    def apply(self, u: Tensor) -> Tensor:
        return (self.tensor * u).unflatten(-1, self.shape).sum(-2).flatten(-2)

    def adjoint(self, y: Tensor) -> Tensor:
        return (self.tensor.unflatten(-1, self.shape) * y.unflatten(-1, self.shape)).flatten(-3)

    def sparse(self) -> Any:
        rows = np.arange(self.m).reshape(self.shape).repeat(self.tensor.numel() // self.m, 1)
        return _one_row_each(self.tensor, rows.ravel(), self.m)

    def where_kept(self, y: Tensor) -> Tensor:
        return torch.where(self.tensor.unflatten(-1, self.shape).any(-2).flatten(-2).bool(), y, 0.0)

    def key(self) -> list:
        return [*super().key(), self.shape]


class DenseRows(Rows):
    """A matrix of shape (*batch, runs, r, cells), applied to each run of consecutive cells."""

    axes = 3

    def __init__(self, matrix: Tensor) -> None:
        self.tensor, self.m = matrix, matrix.shape[-3] * matrix.shape[-2]

    @property
    def local(self) -> bool:
        return self.tensor.shape[-3] > FEW

    def apply(self, u: Tensor) -> Tensor:
        runs = u.unflatten(-1, (-1, self.tensor.shape[-1]))
        return torch.einsum("...grc,...gc->...gr", self.tensor, runs).flatten(-2)

    def adjoint(self, y: Tensor) -> Tensor:
        runs = y.unflatten(-1, (-1, self.tensor.shape[-2]))
        return torch.einsum("...grc,...gr->...gc", self.tensor, runs).flatten(-2)

    def sparse(self) -> Any:
        from scipy.sparse import bsr_matrix

        blocks = self.tensor.flatten(0, -3).numpy(force=True)
        return bsr_matrix((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1))).tocsr()


class Equations:
    """G, the totals b of shape (*batch, m), and the variances σ_G² of their noise."""

    def __init__(self, parts: Sequence[Rows], total: Tensor, noise: Tensor, n: int) -> None:
        self.parts, self.total, self.noise, self.n = list(parts), total, noise, n
        self.sizes = [part.m for part in parts]
        self.m, self.local = sum(self.sizes), any(part.local for part in parts)

    @cached_property
    def stacked(self) -> Tensor | None:
        """G as one matrix, if it is a few totals whose weights the batch shares: one call for a product."""
        weights = [part.tensor for part in self.parts if isinstance(part, Sums) and part.m == 1]
        if not 1 < len(weights) == self.m <= FEW or not all(w.numel() == self.n <= _SHORT for w in weights):
            return None
        with torch.enable_grad():  # in whatever mode it is first asked for
            return torch.stack([w.flatten() for w in weights])

    @cached_property
    def _pairs(self) -> Tensor:
        """The product of each two rows of `stacked`."""
        assert self.stacked is not None
        with torch.enable_grad():
            return (self.stacked[:, None] * self.stacked).flatten(0, 1)

    def __add__(self, other: "Equations") -> "Equations":
        total, noise = join(self.total, other.total), join(self.noise, other.noise)
        return Equations([*self.parts, *other.parts], total, noise, self.n)

    def aiming_at(self, total: Tensor) -> "Equations":
        return Equations(self.parts, total, self.noise, self.n)

    def split(self, y: Tensor) -> Sequence[Tensor]:
        """The share of `y` that belongs to each law."""
        return y.split_with_sizes(self.sizes, -1) if len(self.parts) > 1 else [y]

    def only(self, chosen: Sequence[bool]) -> "Equations":
        """The equations of the chosen laws."""
        if all(chosen):
            return self
        parts, total, noise = (
            [one for one, kept in zip(each, chosen, strict=True) if kept]
            for each in (self.parts, self.split(self.total), self.split(self.noise))
        )
        return Equations(parts, join(*total), join(*noise), self.n)  # type: ignore[arg-type]

    def power(self, exponent: int) -> "Equations":
        return Equations([part.power(exponent) for part in self.parts], self.total, self.noise, self.n)

    def constant(self) -> "Equations":
        parts = [part.constant() for part in self.parts]
        return Equations(parts, self.total.detach(), self.noise.detach().clone(), self.n)

    def among(self, chosen: Tensor) -> "Equations":
        """The equations of the chosen problems, along one axis."""
        total = subset(self.total, chosen).expand(int(chosen.sum()), -1)
        return Equations(
            [part.among(chosen) for part in self.parts], total, subset(self.noise, chosen), self.n
        )

    def apply(self, u: Tensor) -> Tensor:
        """G u."""
        if self.stacked is not None and u.ndim >= self.total.ndim:
            return linear(u, self.stacked)
        return join(*[part.apply(u) for part in self.parts])

    def residual(self, u: Tensor, multiplier: Tensor) -> Tensor:
        """G u - b - σ_G² λ."""
        return (self.apply(u) - self.total).addcmul(self.noise, multiplier, value=-1)

    def adjoint(self, y: Tensor) -> Tensor:
        """Gᵀ y."""
        if self.stacked is not None and y.ndim >= self.total.ndim:
            return y @ self.stacked
        terms = [part.adjoint(piece) for part, piece in zip(self.parts, self.split(y), strict=True)]
        return sum(terms[1:], terms[0])

    def rows(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows of G spelt out, along a new first axis."""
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
        if self.stacked is not None and variance.ndim >= self.total.ndim and self.m**2 * self.n <= _CHUNK:
            return linear(variance, self._pairs).unflatten(-1, (self.m, self.m))
        sums = [part for part in self.parts if isinstance(part, Sums)]
        if len(sums) < len(self.parts):
            rank = max(variance.ndim, self.total.ndim)
            return self.with_rank(rank).sandwich(lambda rows: variance * rows)
        return join(*[join(*[row.cross(column, variance) for column in sums]).mT for row in sums])

    def gram_diagonal(self, variance: Tensor) -> Tensor:
        """The diagonal of G diag(variance) Gᵀ + σ_G²."""
        return self.power(2).apply(variance) + self.noise

    def with_rank(self, ndim: int) -> "Equations":
        """The same equations, for fields that have `ndim` axes, such as a stack of samples."""
        extra = ndim - self.total.ndim
        return self.aiming_at(self.total[(None,) * extra]) if extra > 0 else self

    def key(self) -> list:
        """What decides G and σ_G."""
        return [self.noise, *(item for part in self.parts for item in part.key())]


def join(*pieces: Tensor) -> Tensor:
    """Concatenates along the last axis, broadcasting the others."""
    if len(pieces) == 1:
        return pieces[0]
    if len({piece.shape[:-1] for piece in pieces}) > 1:
        batch = torch.broadcast_tensors(*[piece[..., 0] for piece in pieces])[0].shape
        pieces = tuple(piece.expand(*batch, -1) for piece in pieces)
    return torch.cat(pieces, -1)


def _one_row_each(weights: Tensor, rows: np.ndarray, m: int) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix((weights.flatten().numpy(force=True), (rows, np.arange(len(rows)))), (m, len(rows)))
