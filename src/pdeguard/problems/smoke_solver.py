"""The smoke simulator: overwrite the ring's velocity, project, advect, absorb.

Velocity is not advected, so this is not Navier–Stokes, and the advection does not conserve mass.
Sixteen runs share each vector of velocity and pressure. A run's three copies of the density share another:
ρ is observed, A is absorbed by the buckets, and B by the buckets and the hazard.
"""

import math
from functools import cache

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from pdeguard.problems.smoke_room import BLOCKED, BUCKETS, CELLS, FLUID, HAZARD, RING, SIDE, SOLID
from pdeguard.problems.vectors import loader, store

LANES, COPIES = 16, 4  # the fourth copy only fills the vector
RHO, A, B = range(3)
HOLD = 8  # steps in a frame
EMPTY = SIDE * SIDE  # a cell past the grid that stays zero, as its neighbours do
TINY = np.float32(1e-24)

lanes, _copies = loader(LANES), loader(COPIES)
_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")

_REGIONS = np.array([*BUCKETS, HAZARD])
_SPARED = np.array([[1, 0, 0, 0]] * len(BUCKETS) + [[1, 1, 0, 0]], np.float32)  # by region and copy
_OPEN = (~BLOCKED).astype(np.float32).ravel()
_CORRECTED = ~BLOCKED  # the outermost faces keep their values
_CORRECTED[:, [0, CELLS], 0] = _CORRECTED[[0, CELLS], :, 1] = False
_CORRECTED[CELLS] = _CORRECTED[:, CELLS] = False


def aligned(*shape: int) -> np.ndarray:
    """Float32 zeros that start on a cache line, which NumPy's need not."""
    size = math.prod(shape)
    spare = np.zeros(size + LANES, np.float32)
    return spare[-spare.ctypes.data % 64 // spare.itemsize :][:size].reshape(shape)


class Flow:
    """Up to sixteen runs, from densities (runs, 64, 64) in a uniform upward `draught`."""

    def __init__(self, initial: np.ndarray, draught: float) -> None:
        self.runs = len(initial)
        self.velocity = aligned(SIDE, SIDE, 2, LANES)
        self.velocity[:, :, 1] = draught
        self.velocity.reshape(-1, LANES)[BLOCKED.ravel()] = 0
        self._pressure = aligned(SIDE * SIDE, LANES)
        self.density, self._spare = (aligned(self.runs, SIDE + 2, SIDE, COPIES) for _ in range(2))
        self.density[:, :CELLS, :CELLS] = initial.repeat(2, 1).repeat(2, 2)[:, :CELLS, :CELLS, None]
        self._absorbed = np.zeros((self.runs, len(_REGIONS), COPIES))
        self.absorb()

    def advance(self, control: np.ndarray) -> None:
        """Set the ring's velocity to `control` (ring entries, 16), project, and carry the smoke one step."""
        _overwrite(self.velocity, control)
        _diverge(self.velocity, self._pressure)
        _substitute(self._pressure, *_factors())
        _correct(self.velocity, self._pressure)
        _advect(self.velocity, self.density, self._spare)
        self.density, self._spare = self._spare, self.density

    def absorb(self, skip: np.ndarray | None = None) -> None:
        """Move the smoke in each absorbing region to its tally, in all runs but those marked in `skip`."""
        runs = np.arange(self.runs) if skip is None else np.flatnonzero(~skip)
        _absorb(self.density, self._absorbed, runs)

    def tallies(self) -> tuple[np.ndarray, np.ndarray]:
        """Where A is, (runs, 8): in each bucket, or still free. And B, (runs, 9): first in the hazard."""
        free = self.density.sum(1).sum(1, dtype=float)
        buckets, hazard = self._absorbed[:, :-1], self._absorbed[:, -1]
        return (
            np.column_stack([buckets[..., A], free[:, A]]),
            np.column_stack([hazard[:, B], buckets[..., B], free[:, B]]),
        )


@cache
def _factors() -> tuple[np.ndarray, ...]:
    """The pressure's Laplacian as L D Lᵀ, and that as a list of updates: p[cell] ← scale p[cell] − a · p."""
    line = sparse.diags([1.0, 1.0], [-1, 1], shape=(SIDE, SIDE))
    neighbours = sparse.kronsum(line, line, format="csr")
    cells = np.flatnonzero(FLUID)
    laplacian = neighbours - sparse.diags(4 - neighbours @ SOLID.ravel())
    lu = splu(laplacian[cells][:, cells].tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    cells = cells[np.argsort(lu.perm_c)]
    lower = sparse.tril(lu.L, -1, format="csr")
    lower.eliminate_zeros()
    rows = sparse.vstack([lower, lower.T.tocsr()[::-1]], format="csr")
    return (
        np.r_[cells, cells[::-1]].astype(np.uint16),
        np.r_[np.ones(len(cells)), 1 / lu.U.diagonal()[::-1]].astype(np.float32),
        rows.indptr.astype(np.uint32),
        cells[rows.indices].astype(np.uint16),
        rows.data.astype(np.float32),
    )


@_compiled
def _overwrite(velocity: np.ndarray, control: np.ndarray) -> None:
    for k, face in enumerate(RING):
        store(velocity, face, _OPEN[face] * lanes(control, k))


@_compiled
def _diverge(velocity: np.ndarray, out: np.ndarray) -> None:
    for cell in range(CELLS * SIDE):
        u, v = 2 * cell, 2 * cell + 1
        across = lanes(velocity, u + 2) - lanes(velocity, u)
        store(out, cell, across + (lanes(velocity, v + 2 * SIDE) - lanes(velocity, v)))


@_compiled
def _substitute(
    p: np.ndarray, cells: np.ndarray, scales: np.ndarray, starts: np.ndarray, other: np.ndarray, a: np.ndarray
) -> None:
    """Forward and back substitution. Four terms at a time, so that each need not wait for the last."""
    # Unsigned indices are faster.
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    for row, cell in enumerate(cells):
        value = scales[row] * lanes(p, cell)
        k, end = np.uint64(starts[row]), np.uint64(starts[row + 1])
        while k + four <= end:
            value = value - (
                a[k] * lanes(p, other[k])
                + a[k + one] * lanes(p, other[k + one])
                + a[k + two] * lanes(p, other[k + two])
                + a[k + three] * lanes(p, other[k + three])
            )
            k += four
        while k < end:
            value = value - a[k] * lanes(p, other[k])
            k += one
        store(p, cell, value)


@_compiled
def _correct(velocity: np.ndarray, p: np.ndarray) -> None:
    for y in range(CELLS):
        for x in range(CELLS):
            cell = y * SIDE + x
            for axis, before in enumerate((cell - 1, cell - SIDE)):
                if _CORRECTED[y, x, axis]:
                    face = 2 * cell + axis
                    store(velocity, face, lanes(velocity, face) - (lanes(p, cell) - lanes(p, before)))


@_compiled
def _advect(velocity: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
    """Row by row, find where each cell's content came from in all lanes, then fetch it run by run."""
    size = CELLS * LANES
    source, right, up = np.empty(size, np.uint32), np.empty(size, np.float32), np.empty(size, np.float32)
    zero, half, last = np.float32(0), np.float32(0.5), np.float32(CELLS - 1)
    columns = (np.arange(size) // LANES).astype(np.float32)
    for y in range(CELLS):
        for x in range(CELLS):
            u = 2 * (y * SIDE + x)
            store(right, x, half * (lanes(velocity, u) + lanes(velocity, u + 2)))
            store(up, x, half * (lanes(velocity, u + 1) + lanes(velocity, u + 1 + 2 * SIDE)))
        for k in range(size):
            sx, sy = columns[k] - right[k], np.float32(y) - up[k]
            inside = (sx <= last) & (sy <= last)  # false for NaN too
            sx, sy = sx if inside & (sx > zero) else zero, sy if inside & (sy > zero) else zero
            x0, y0 = np.floor(sx), np.floor(sy)
            source[k] = np.int32(y0 * np.float32(SIDE) + x0 if inside else np.float32(EMPTY))
            right[k], up[k] = sx - x0, sy - y0
        for run in range(len(old)):
            base = run * (SIDE + 2) * SIDE
            for x in range(CELLS):
                at = np.uint64(x * LANES + run)
                cell = base + np.int64(source[at])
                below, above = _copies(old, cell), _copies(old, cell + SIDE)
                below = below + right[at] * (_copies(old, cell + 1) - below)
                above = above + right[at] * (_copies(old, cell + SIDE + 1) - above)
                value = below + up[at] * (above - below)
                store(new, base + y * SIDE + x, (value + TINY) - TINY)  # subnormal numbers are slow


@_compiled
def _absorb(density: np.ndarray, absorbed: np.ndarray, runs: np.ndarray) -> None:
    taken = np.empty(COPIES, np.float32)
    for run in runs:
        for region, (bottom, top, left, right) in enumerate(_REGIONS):
            spared, taken[:] = _copies(_SPARED, region), 0
            total = _copies(taken, 0)
            for y in range(bottom, top):
                row = (run * (SIDE + 2) + y) * SIDE
                for cell in range(row + left, row + right):
                    total = total + _copies(density, cell)
                    store(density, cell, spared * _copies(density, cell))
            store(taken, 0, total)
            for copy in range(COPIES):
                absorbed[run, region, copy] += taken[copy]
