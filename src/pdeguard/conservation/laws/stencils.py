"""The divergence Σₐ ∂ₐ uₐ on a rectangular grid, for fields of shape (component, *grid).

Along an axis with cell widths h, and with its symbol s(θ) for a wave of θ radians to the cell:

    staggered   (u[i+1] - u[i]) / h[i]          s = (exp(iθ) - 1) / h    u[i] lies on the face before cell i
    central     (u[i+1] - u[i-1]) / (2 h[i])    s = i sin(θ) / h
    spectral    by the FFT                      s = iθ / h, and 0 at θ = π

Nothing flows through a wall, which lies half a cell beyond the last centre. Past the end of the array the
staggered stencil reads 0, and the central one reads -u of the last cell.

On an even grid the Laplacian Σₐ ∂ₐ ∂ₐᵀ has the eigenvalues
Σₐ |sₐ|², for the waves of the FFT along a periodic axis and of the DCT-II between walls.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .operators import Operator, SparseMatrix

STENCILS = ("spectral", "central", "staggered")


class StencilGrid:
    """`gaps` holds, for each axis of n cells, the n + 1 signed steps from the centre before the first."""

    def __init__(self, gaps: Sequence[np.ndarray], periodic: Sequence[bool], stencil: str) -> None:
        self.periodic, self.stencil = periodic, stencil
        self.widths = [(gap[:-1] + gap[1:]) / 2 for gap in gaps]
        self._faces = [gap[:-1] for gap in gaps] if stencil == "staggered" else self.widths
        self.shape = tuple(map(len, self.widths))
        evenness = [bool((gap == gap[0]).all()) for gap in gaps]
        self.even = all(evenness)
        self.transforms = [
            ("fft" if wraps else "dct") if even else None
            for even, wraps in zip(evenness, periodic, strict=True)
        ]

    def operator(self) -> Operator:
        if self.stencil == "spectral":
            return Convolution(self, stacked_symbols(self))
        from scipy import sparse

        blocks = []
        for axis in range(len(self.shape)):
            factors = [
                self._derivative(axis) if a == axis else sparse.identity(n) for a, n in enumerate(self.shape)
            ]
            blocks.append(reduce(partial(sparse.kron, format="csr"), factors))
        matrix = sparse.hstack(blocks, format="csr")
        matrix.eliminate_zeros()
        return Differences(matrix, self) if self.even else SparseMatrix(matrix, self)

    def symbols(self) -> list[np.ndarray]:
        """s for each axis, shaped to broadcast over a spectrum. The FFT's last axis has half its waves."""
        halved = max((axis for axis, kind in enumerate(self.transforms) if kind == "fft"), default=None)
        found = []
        for axis, (n, wraps, width) in enumerate(zip(self.shape, self.periodic, self.widths, strict=True)):
            waves = (
                np.fft.rfftfreq(n)
                if axis == halved
                else np.fft.fftfreq(n)
                if wraps
                else np.arange(n) / (2 * n)
            )
            theta = 2 * np.pi * waves
            if self.stencil == "staggered":
                symbol = np.expm1(1j * theta)
            else:
                symbol = (
                    1j
                    * (np.sin(theta) if self.stencil == "central" else theta)
                    * ~np.isclose(abs(waves), 0.5, 0, 0.1 / n)
                )
            found.append(self.along(axis, symbol / width.mean()))
        return found

    @cached_property
    def modes(self) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """The eigenvalues of each axis's part of the Laplacian, with its eigenvectors if the axis is uneven.

        That part is H^½ ∂ F⁻¹ ∂ᵀ H^½, where H holds the widths of the cells and F those of the values.
        """
        found: list[tuple[np.ndarray, np.ndarray | None]] = []
        for axis, (kind, symbol) in enumerate(zip(self.transforms, self.symbols(), strict=True)):
            if kind is not None:
                found.append((abs(symbol) ** 2, None))
                continue
            half = self._derivative(axis).toarray() * np.sqrt(self.widths[axis][:, None] / self._faces[axis])
            half[:, 0] *= self.periodic[axis] or self.stencil != "staggered"
            vectors, values, _ = np.linalg.svd(half)
            found.append((self.along(axis, values**2 * (values > 1e-13 * values[0])), vectors))
        return found

    @cached_property
    def walls(self) -> np.ndarray:
        """The values of a field that lie on a boundary."""
        found = np.zeros((len(self.shape), *self.shape), bool)
        for axis, wraps in enumerate(self.periodic):
            found[axis].swapaxes(0, axis)[0] = self.stencil == "staggered" and not wraps
        return found

    @cached_property
    def volumes(self) -> np.ndarray:
        """The volume that each value of a field stands for."""
        sizes = [
            math.prod(
                self.along(a, self._faces[a] if a == axis else width) for a, width in enumerate(self.widths)
            )
            for axis in range(len(self.shape))
        ]
        return np.abs(np.stack(sizes))

    def blocks(self) -> Iterator[list[np.ndarray]]:
        """For ever coarser copies of an even grid, the block of the next in which a cell lies, by axis.

        A block joins two cells that the Laplacian links along each axis, but for axes whose cells are long.
        """
        shape, widths = np.array(self.shape), np.abs([width[0] for width in self.widths])
        reach = 2 if self.stencil == "central" else 1
        while (shape > reach).any():
            halved = (shape > reach) & (widths < 2 * widths[shape > reach].min())
            cells = [np.arange(n) for n in shape]
            places = [
                i // (2 * reach) * reach + i % reach if cut else i
                for i, cut in zip(cells, halved, strict=True)
            ]
            shape, widths = np.array([place.max() + 1 for place in places]), widths * (1 + halved)
            yield places

    def along(self, axis: int, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (len(self.shape) - axis - 1))

    def _derivative(self, axis: int) -> Any:
        from scipy import sparse

        n, wraps = self.shape[axis], self.periodic[axis]
        ahead = sparse.eye(n, k=1) + wraps * sparse.eye(n, k=1 - n)
        inner = sparse.diags(1.0 * (wraps | (np.arange(n) > 0)))  # the faces before the cells, less a wall
        flux = sparse.identity(n) if self.stencil == "staggered" else (inner + ahead.T) / 2
        return sparse.diags(1 / self.widths[axis]) @ (ahead - sparse.identity(n)) @ flux


class Differences(SparseMatrix):
    """A stencil on an even grid. Its products read no entries one by one, and so take a third of the time."""

    def __init__(self, matrix: Any, grid: StencilGrid | None, runs: np.ndarray | None = None) -> None:
        from ..compiled.stencils import add_product

        super().__init__(matrix, grid)
        self.loop = add_product
        if runs is None:
            entries = self.csr.tocoo()
            order = np.argsort(entries.col - entries.row, kind="stable")
            i, j, values = entries.row[order], entries.col[order], entries.data[order]
            breaks = (
                (np.diff(i, prepend=-2) != 1)
                | (np.diff(j, prepend=0) != 1)
                | (np.diff(values, prepend=0) != 0)
            )
            starts = np.flatnonzero(breaks)
            runs = np.stack([i[starts], j[starts], np.diff(starts, append=len(i))], -1).astype(np.uint64)
        first = tuple(runs[:, :2].T.astype(int))
        self.runs, self.values = runs, np.asarray(self.csr[first]).ravel() if len(runs) else np.empty(0)

    def power(self, exponent: int) -> "Differences":
        return self.memo.get(
            ("power", exponent), [], lambda: Differences(abs(self.csr).power(exponent), None, self.runs)
        )

    def _product(self, transposed: bool, x: Tensor) -> Tensor:
        given = np.ascontiguousarray(x.numpy()).reshape(-1, x.shape[-1])
        found = np.zeros((len(given), self.shape[transposed]))
        self.loop(self.runs, self.values, transposed, given, found)
        return torch.from_numpy(found.reshape(*x.shape[:-1], self.shape[transposed]))


class Convolution(Operator):
    """Σₐ kₐ * uₐ on a periodic grid, where `symbol` holds the spectrum of each kernel kₐ."""

    def __init__(self, grid: StencilGrid, symbol: Tensor) -> None:
        cells = math.prod(grid.shape)
        super().__init__((cells, len(grid.shape) * cells), grid)
        self.symbol, self.dims = symbol, tuple(range(-len(grid.shape), 0))

    def times(self, x: Tensor, *, transposed: bool = False) -> Tensor:
        if not x.numel():
            return x.new_zeros(*x.shape[:-1], self.shape[transposed])
        shape, axis = self.grid.shape, -1 - len(self.dims)
        symbol = self.memo.get(
            transposed,
            [x.device],
            lambda: (self.symbol.conj_physical() if transposed else self.symbol).to(x.device),
        )
        spectrum = symbol * torch.fft.rfftn(x.unflatten(-1, (-1, *shape)), dim=self.dims)
        return torch.fft.irfftn(
            spectrum if transposed else spectrum.sum(axis, keepdim=True), shape, self.dims
        ).flatten(axis)

    def power(self, exponent: int) -> "Convolution":
        return self.memo.get(
            ("power", exponent),
            [],
            lambda: Convolution(self.grid, torch.fft.rfftn(self._kernels() ** exponent, dim=self.dims)),
        )

    def largest(self) -> float:
        return self.memo.get("largest", [], lambda: self._kernels().max().item())

    def _kernels(self) -> Tensor:
        return torch.fft.irfftn(self.symbol, self.grid.shape, self.dims).abs()


def stacked_symbols(grid: StencilGrid) -> Tensor:
    """s, of shape (component, *spectrum)."""
    return torch.from_numpy(np.stack(np.broadcast_arrays(*grid.symbols())))
