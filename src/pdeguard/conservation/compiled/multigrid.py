"""A V-cycle of aggregation multigrid, for S x = r on a grid.

P copies the value of each block of cells to its cells, and the next level's matrix is Pᵀ S P / ω. With a
smoother K, and C for the cycle of that level, a cycle is

    x = K r,    x ← x + P C Pᵀ (r - S x),    x ← x + K (r - S x).

K is incomplete Cholesky with no fill: S = D + L + Lᵀ ≈ (E + L) E⁻¹ (E + L)ᵀ, where Eᵢ = Dᵢ - Σⱼ Lᵢⱼ² / Eⱼ.
That is exact along a chain of rows, which is what bounds leave where they hold one component of a flow.

Cells are numbered by diagonal fronts, within which none is linked to another. L is then a list of long runs
of consecutive rows and columns, and even a triangular solve is vectorised. The `values` of a level are D and
then L by runs, and its `factors` are 1 / E and then L E⁻¹.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdeguard.jit import compiled

_loop = compiled(error_model="numpy", fastmath={"contract"})
_OVERSHOOT = 1.85  # ω: a step between blocks has twice the energy of the ramp that it stands for
_DAMPING = 0.9  # of K: on an island of three cells K S has the eigenvalue 2, where a cycle does nothing


class Levels(NamedTuple):
    """What every S on one grid shares. The levels follow one another in each array."""

    starts: np.ndarray  # of each level and of the end: among the rows, the values and the runs
    runs: np.ndarray  # the first row, column and value of each, and its length
    parents: np.ndarray  # the block of each row
    targets: np.ndarray  # the value of the next level to which each value is added


def prepare(
    matrix: Any, shape: Sequence[int], blocks: Iterable[Sequence[np.ndarray]]
) -> tuple[Levels, np.ndarray, Any]:
    """For S = A diag(v) Aᵀ: its levels, the cell of each of its rows, and the map from v to its values.

    For each level, `blocks` gives the block of each cell along each axis.
    """
    from scipy.sparse import tril

    cells = first = np.argsort(_by_fronts(shape), axis=None)
    matrix, each = matrix[cells], np.arange(len(cells))
    below = tril(abs(matrix) @ abs(matrix).T, -1, "coo")
    i, j, own, _ = _in_runs(below.row.astype(int), below.col.astype(int), shape)
    pairs = matrix[np.r_[each, i]].multiply(matrix[np.r_[each, j]])
    counts, runs, parents, targets = [(0, 0, 0), (len(each), len(each) + len(i), len(own))], [own], [], []
    for block in blocks:
        shape = [along.max() + 1 for along in block]
        rows = _by_fronts(shape)
        parent, cells = rows[np.ix_(*block)].ravel()[cells], np.argsort(rows, axis=None)
        target, column = np.maximum(parent[i], parent[j]), np.minimum(parent[i], parent[j])
        between = target > column
        i, j, own, target[between] = _in_runs(target[between], column[between], shape)
        counts.append((rows.size, rows.size + len(i), len(own)))
        runs.append(own)
        parents.append(parent)
        targets += [parent, target]
    joined = (np.concatenate([[], *x]).astype(np.uint32) for x in (parents, targets))
    return Levels(np.cumsum(counts, 0), np.vstack(runs).astype(np.uint64), *joined), first, pairs


def _by_fronts(shape: Sequence[int]) -> np.ndarray:
    """The row of each cell. Its front is the sum of its indices, modulo the length of the longest axis."""
    indices, longest = np.indices(shape), int(np.argmax(shape))
    indices[longest] = indices.sum(0) % shape[longest]
    axes = sorted(range(len(shape)), key=lambda axis: axis != longest)
    return np.ravel_multi_index(tuple(indices[axes]), [shape[axis] for axis in axes])


def _in_runs(i: np.ndarray, j: np.ndarray, shape: Sequence[int]) -> tuple[np.ndarray, ...]:
    """The distinct entries by front and then by diagonal, their runs, and the value of each given entry."""
    m = int(np.prod(shape))
    front, place = np.divmod(i, m // max(shape))
    keys, first, value = np.unique((front * m + i - j) * 2 * (m // max(shape)) + place, True, True)
    i, j, starts = i[first], j[first], np.flatnonzero(np.diff(keys, prepend=-2) != 1)
    return i, j, np.stack([i[starts], j[starts], m + starts, np.diff(starts, append=len(i))], -1), m + value


@_loop
def _level(levels: Levels, values: np.ndarray, factors: np.ndarray, level: int) -> tuple:
    """Its runs, values and factors."""
    (_, a, p), (_, b, q) = levels.starts[level], levels.starts[level + 1]
    return levels.runs[p:q], values[a:b], factors[a:b]


@_loop
def factorise(levels: Levels, values: np.ndarray, factors: np.ndarray, jitter: float) -> None:
    """From the first level's values, writes the others and the factors. Rows with no diagonal are cleared.

    D grows by the share `jitter`, which keeps every pivot positive. That part of S is not divided by ω.
    """
    sizes = levels.starts[1:, 0] - levels.starts[:-1, 0]
    for one in range(len(values)):
        added = jitter * values[one, : sizes[0]]
        for i in range(sizes[0]):
            values[one, i] += added[i]
        for level, m in enumerate(sizes):
            runs, own, found = _level(levels, values[one], factors[one], level)
            for i in range(m):
                found[i] = own[i] if own[i] > 1e-290 else np.inf
            for run in range(len(runs)):
                i, j, k = runs[run, 0], runs[run, 1], runs[run, 2]
                for s in range(runs[run, 3]):
                    own[k + s] *= (own[i + s] > 1e-290) & (own[j + s] > 1e-290)
                for s in range(runs[run, 3]):
                    found[k + s] = own[k + s] / found[j + s]
                for s in range(runs[run, 3]):
                    found[i + s] -= found[k + s] * own[k + s]
            for i in range(m):
                found[i] = 1 / found[i]
            if level < len(sizes) - 1:
                coarse, blocks = _level(levels, values[one], factors[one], level + 1)[1], sizes[level + 1]
                targets = levels.targets[levels.starts[level, 1] :]
                finer, added = added, np.zeros(blocks)
                for i in range(m):
                    coarse[targets[i]] += (own[i] - finer[i]) * (1 / _OVERSHOOT) + finer[i]
                    added[targets[i]] += finer[i]
                for k in range(np.uint64(m), np.uint64(len(own))):  # a link within a block counts twice
                    coarse[targets[k]] += own[k] * (2 / _OVERSHOOT if targets[k] < blocks else 1 / _OVERSHOOT)


@_loop
def _smooth(runs: np.ndarray, factors: np.ndarray, x: np.ndarray) -> None:
    """x ← K x."""
    for run in range(len(runs)):
        i, j, k = runs[run, 0], runs[run, 1], runs[run, 2]
        for s in range(runs[run, 3]):
            x[i + s] -= factors[k + s] * x[j + s]
    for i in range(len(x)):
        x[i] *= _DAMPING * factors[i]
    for run in range(len(runs) - 1, -1, -1):
        i, j, k = runs[run, 0], runs[run, 1], runs[run, 2]
        for s in range(runs[run, 3]):
            x[j + s] -= factors[k + s] * x[i + s]


@_loop
def _multiply(runs: np.ndarray, values: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """y = S x."""
    for i in range(len(x)):
        y[i] = values[i] * x[i]
    for run in range(len(runs)):
        i, j, k = runs[run, 0], runs[run, 1], runs[run, 2]
        for s in range(runs[run, 3]):
            y[i + s] += values[k + s] * x[j + s]
        for s in range(runs[run, 3]):
            y[j + s] += values[k + s] * x[i + s]


@_loop
def multiply(
    levels: Levels, values: np.ndarray, factors: np.ndarray, which: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    """y = S x for each row of x, where `which` numbers its S."""
    for one, matrix in enumerate(which):
        _multiply(levels.runs[: levels.starts[1, 2]], values[matrix], x[one], y[one])


@_loop
def cycle(
    levels: Levels,
    values: np.ndarray,
    factors: np.ndarray,
    which: np.ndarray,
    given: np.ndarray,
    y: np.ndarray,
) -> None:
    """y = C r for each row r that is `given`."""
    count, m = len(levels.starts) - 1, given.shape[1]
    scratch, coarse = np.empty(m), np.empty((2, levels.starts[-1, 0] - m))
    for one, matrix in enumerate(which):
        for turn in range(2 * count - 1):
            level = min(turn, 2 * count - 2 - turn)
            runs, own, inverse = _level(levels, values[matrix], factors[matrix], level)
            a, b = levels.starts[level, 0], levels.starts[level + 1, 0]
            r, x = (coarse[0, a - m : b - m], coarse[1, a - m : b - m]) if level else (given[one], y[one])
            t, parents = scratch[: b - a], levels.parents[a:b]
            next_r, next_x = coarse[0, b - m :], coarse[1, b - m :]
            if turn < count:
                for i in range(len(x)):
                    x[i] = r[i]
                _smooth(runs, inverse, x)
            if turn < count - 1:
                _multiply(runs, own, x, t)
                next_r[: levels.starts[level + 2, 0] - b] = 0.0
                for i in range(len(x)):
                    t[i] = (r[i] - t[i]) * (inverse[i] > 0)
                for i in range(len(x)):
                    next_r[parents[i]] += t[i]
            if turn >= count:
                for i in range(len(x)):
                    x[i] += next_x[parents[i]] * (inverse[i] > 0)
                _multiply(runs, own, x, t)
                for i in range(len(x)):
                    t[i] = r[i] - t[i]
                _smooth(runs, inverse, t)
                for i in range(len(x)):
                    x[i] += t[i]
