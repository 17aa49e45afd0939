"""The smoke simulator: overwrite the ring's velocity, project, advect, absorb.

Velocity is not advected, so this is not Navier–Stokes, and the advection does not conserve mass.
Sixteen runs lie side by side in the velocity and the pressure. Each has three copies of the density:
ρ is observed, A is absorbed by the buckets, and B by the buckets and the hazard.
"""

import math
from functools import cache

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from pdeguard.jit import compiled
from pdeguard.problems.smoke.room import BLOCKED, BUCKETS, CELLS, FLUID, HAZARD, RING, SIDE, SOLID

LANES, COPIES = 16, 3
TERMS = 8  # in one update of the pressure
RHO, A, B = range(3)
HOLD = 8  # steps in a frame
EMPTY = SIDE * SIDE  # a cell past the grid that stays zero, as its neighbours do
TINY = np.float32(1e-24)

_compiled = compiled(error_model="numpy", fastmath={"contract"})

_REGIONS = np.array([*BUCKETS, HAZARD])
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
        velocity = self.velocity.reshape(-1, LANES)
        _overwrite(velocity, control)
        _diverge(velocity, self._pressure)
        _substitute(self._pressure, *_factors())
        _correct(velocity, self._pressure)
        _advect(velocity, self.density, self._spare)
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

    # A long row becomes several updates. Spare terms take nothing from a cell that no update writes.
    lengths = np.diff(rows.indptr)
    updates = np.maximum(1, -(-lengths // TERMS))
    first = updates.cumsum() - updates
    place = np.arange(rows.nnz) + np.repeat(TERMS * first - rows.indptr[:-1], lengths)
    a = np.zeros((updates.sum(), TERMS), np.float32)
    other = np.full(a.shape, EMPTY - 1, np.uint16)
    other.flat[place], a.flat[place] = cells[rows.indices], rows.data
    scales = np.ones(updates.sum(), np.float32)
    scales[first[len(cells) :]] = 1 / lu.U.diagonal()[::-1]
    return np.r_[cells, cells[::-1]].repeat(updates).astype(np.uint16), scales, other, a


@_compiled
def _overwrite(velocity: np.ndarray, control: np.ndarray) -> None:
    for k, face in enumerate(RING):
        for lane in range(LANES):
            velocity[face, lane] = _OPEN[face] * control[k, lane]


@_compiled
def _diverge(velocity: np.ndarray, out: np.ndarray) -> None:
    for cell in range(CELLS * SIDE):
        u, v = 2 * cell, 2 * cell + 1
        for lane in range(out.shape[1]):
            across = velocity[u + 2, lane] - velocity[u, lane]
            out[cell, lane] = across + (velocity[v + 2 * SIDE, lane] - velocity[v, lane])


@_compiled
def _substitute(
    p: np.ndarray, cells: np.ndarray, scales: np.ndarray, other: np.ndarray, a: np.ndarray
) -> None:
    """Forward and back substitution, as the updates of `_factors`."""
    flat, width = p.reshape(-1), np.uint64(LANES)
    for k in range(len(cells)):
        first = cells[k] * width
        scale, weights, sources = scales[k], _terms(a, k), _terms(other, k)
        for lane in range(width):
            total = np.float32(0)
            for term in range(TERMS):
                total += weights[term] * flat[sources[term] * width + lane]
            flat[first + lane] = scale * flat[first + lane] - total


@compiled(inline="always")
def _terms(array: np.ndarray, k: int) -> tuple:
    """A row of `TERMS` as a tuple, which stays in registers whatever a loop writes."""
    row = array[k]
    return row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7]


@_compiled
def _correct(velocity: np.ndarray, p: np.ndarray) -> None:
    for y in range(CELLS):
        for x in range(CELLS):
            cell = y * SIDE + x
            for axis, before in enumerate((cell - 1, cell - SIDE)):
                if _CORRECTED[y, x, axis]:
                    for lane in range(p.shape[1]):
                        velocity[2 * cell + axis, lane] -= p[cell, lane] - p[before, lane]


@_compiled
def _advect(velocity: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
    """Row by row, find where each cell's content came from in all lanes, then fetch it run by run."""
    size = CELLS * LANES
    source, right, up = np.empty(size, np.uint32), np.empty(size, np.float32), np.empty(size, np.float32)
    zero, half, last = np.float32(0), np.float32(0.5), np.float32(CELLS - 1)
    columns = (np.arange(size) // LANES).astype(np.float32)
    beside, over = np.uint64(COPIES), np.uint64(SIDE * COPIES)  # unsigned indices are faster
    for y in range(CELLS):
        for x in range(CELLS):
            u = 2 * (y * SIDE + x)
            for lane in range(velocity.shape[1]):
                right[x * LANES + lane] = half * (velocity[u, lane] + velocity[u + 2, lane])
                up[x * LANES + lane] = half * (velocity[u + 1, lane] + velocity[u + 1 + 2 * SIDE, lane])
        for k in range(size):
            sx, sy = columns[k] - right[k], np.float32(y) - up[k]
            inside = (sx <= last) & (sy <= last)  # false for NaN too
            sx, sy = sx if inside & (sx > zero) else zero, sy if inside & (sy > zero) else zero
            x0, y0 = np.floor(sx), np.floor(sy)
            source[k] = np.int32(y0 * np.float32(SIDE) + x0 if inside else np.float32(EMPTY))
            right[k], up[k] = sx - x0, sy - y0
        for run in range(len(old)):
            before, after = old[run].reshape(-1), new[run, y]
            for x in range(CELLS):
                at = np.uint64(x * LANES + run)
                across, upward, rho = right[at], up[at], source[at] * beside
                if not (
                    before[rho] or before[rho + beside] or before[rho + over] or before[rho + over + beside]
                ):
                    after[x, RHO] = after[x, A] = after[x, B] = 0  # where there is no ρ, there is no A or B
                    continue
                for copy in range(np.uint64(COPIES)):
                    cell = rho + copy
                    below, above = before[cell], before[cell + over]
                    below += across * (before[cell + beside] - below)
                    above += across * (before[cell + over + beside] - above)
                    after[x, copy] = (below + upward * (above - below) + TINY) - TINY  # subnormals are slow


@_compiled
def _absorb(density: np.ndarray, absorbed: np.ndarray, runs: np.ndarray) -> None:
    for run in runs:
        for region, (bottom, top, left, right) in enumerate(_REGIONS):
            for copy in range(A if region < len(BUCKETS) else B, COPIES):
                total = np.float32(0)
                for y in range(bottom, top):
                    for x in range(left, right):
                        total += density[run, y, x, copy]
                        density[run, y, x, copy] = 0
                absorbed[run, region, copy] += total
