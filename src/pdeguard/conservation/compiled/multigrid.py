"""S x = r on a grid, by conjugate gradients under a V-cycle of aggregation multigrid.

P copies the value of each block of cells to its cells, and the next level's matrix is Pᵀ S P / ω. With a
smoother K, and C for the cycle of that level, a cycle is

    x = K r,    x ← x + P C Pᵀ (r - S x),    x ← x + K (r - S x).

K is incomplete Cholesky with no fill: S = D + L + Lᵀ ≈ (E + L) E⁻¹ (E + L)ᵀ, where Eᵢ = Dᵢ - Σⱼ Lᵢⱼ² / Eⱼ.
That is exact along a chain of rows, which is what bounds leave where they hold one component of a flow.

The values of a level are D, then the `near` entries L[i, i - 1], and then the `far` ones by rows. With the
near ones apart, a sweep keeps its last result in a register, which halves its time.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pdeguard.jit import compiled

from .common import summing

_loop = compiled(error_model="numpy", fastmath={"contract"})
_OVERSHOOT = 1.85  # ω: a step between blocks has twice the energy of the ramp that it stands for
_ROUNDING = 1e-12  # of a pivot or a block's diagonal, relative to the terms that cancel in it
_ONE = np.uint64(1)  # an unsigned index needs no test for counting from the end


class Levels(NamedTuple):
    """What every S on one grid shares. The levels follow one another in each array."""

    starts: np.ndarray  # of each level and of the end: among the rows, and among the far entries
    rows: np.ndarray  # of each far entry
    columns: np.ndarray
    parents: np.ndarray  # the block of each row
    targets: np.ndarray  # the value of the next level to which each value is added


def prepare(matrix: Any, blocks: Iterable[np.ndarray]) -> tuple[Levels, Any]:
    """The levels of S = A diag(v) Aᵀ, from each one's `blocks`, and the map from v to the values of S."""
    from scipy.sparse import tril

    below = tril(abs(matrix) @ abs(matrix).T, -1, "coo")
    m, each = matrix.shape[0], np.arange(matrix.shape[0])
    far, places = _arranged(i := below.row.astype(int), j := below.col.astype(int), m)
    pairs = matrix[np.r_[each, each, far[0]]].multiply(matrix[np.r_[each, each - 1, far[1]]])
    counts, fars = [(0, 0), (m, far.shape[1])], [far]
    parents: list[np.ndarray] = []
    targets: list[np.ndarray] = []
    for parent in blocks:
        i, j, m = np.maximum(parent[i], parent[j]), np.minimum(parent[i], parent[j]), parent.max() + 1
        target = np.r_[parent, np.zeros(len(parent) + far.shape[1], int)]
        far, target[places] = _arranged(i, j, m)
        places, first = np.unique(target[places], return_index=True)
        places, i, j = (x[places >= m] for x in (places, i[first], j[first]))
        counts, fars = [*counts, (m, far.shape[1])], [*fars, far]
        parents, targets = [*parents, parent], [*targets, target]
    joined = (np.concatenate([[], *x]) for x in (parents, targets))
    arrays = (x.astype(np.uint32) for x in (*np.hstack(fars), *joined))
    return Levels(np.cumsum(counts, 0), *arrays), pairs


def _arranged(i: np.ndarray, j: np.ndarray, m: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the far entries among these, and the place of each entry among the values."""
    keys = np.unique((i * m + j)[i - j > 1])
    places = np.where(i - j > 1, 2 * m + np.searchsorted(keys, i * m + j), i + m * (i - j))
    return np.stack(np.divmod(keys, m)), places


@_loop
def _matrix(levels: Levels, values: np.ndarray, inverses: np.ndarray, level: int) -> tuple:
    """D, the near and the far entries, the rows and columns of the latter, and 1 / E."""
    (a, p), (b, q) = levels.starts[level], levels.starts[level + 1]
    own, m = values[2 * a + p : 2 * b + q], b - a
    return own[:m], own[m : 2 * m], own[2 * m :], levels.rows[p:q], levels.columns[p:q], inverses[a:b]


@_loop
def factorise(levels: Levels, values: np.ndarray, inverses: np.ndarray) -> None:
    """From the first level's values, writes the others and 1 / E. A row with no diagonal is cleared."""
    for level in range(len(levels.starts) - 1):
        diagonal, near, far, rows, columns, inverse = _matrix(levels, values, inverses, level)
        k, last, linked = np.uint64(0), 0.0, False
        for i in range(len(diagonal)):
            pivot, alive = diagonal[i], diagonal[i] > 1e-290 + _ROUNDING * inverse[i]
            while k < len(rows) and rows[k] == i:
                far[k] *= alive and inverse[columns[k]] > 0
                pivot -= far[k] * inverse[columns[k]] * far[k]
                k += _ONE
            near[i], linked = near[i] if alive and linked else 0.0, alive
            pivot -= near[i] * last * near[i]
            pivot = pivot if pivot > _ROUNDING * diagonal[i] else diagonal[i]  # the row follows from others
            inverse[i] = last = 1 / pivot if alive else 0.0
        if level == len(levels.starts) - 2:
            break
        (a, p), (b, q), m = levels.starts[level], levels.starts[level + 1], len(diagonal)
        own, targets = values[2 * a + p : 2 * b + q], levels.targets[2 * a + p : 2 * b + q]
        coarse, blocks = values[2 * b + q :], levels.starts[level + 2, 0] - b
        for i in range(m):
            coarse[targets[i]] += own[i] * (1 / _OVERSHOOT)
        for i in range(blocks):
            inverses[b + i] = coarse[i]  # for now, the size of what will cancel
        for i in range(np.uint64(m), np.uint64(len(own))):
            coarse[targets[i]] += own[i] * ((2 / _OVERSHOOT) if targets[i] < blocks else (1 / _OVERSHOOT))


@_loop
def _smooth(matrix: tuple, r: np.ndarray, x: np.ndarray) -> None:
    """x = K r."""
    _, near, far, rows, columns, inverse = matrix
    k, last = np.uint64(0), 0.0
    for i in range(len(x)):
        value = r[i]
        while k < len(rows) and rows[k] == i:
            value -= far[k] * x[columns[k]]
            k += _ONE
        x[i] = last = value * inverse[i] - near[i] * inverse[i] * last
    row, link = np.uint64(len(x)), 0.0
    while row:
        row -= _ONE
        x[row] = last = x[row] - link * inverse[row] * last
        link = near[row]
        while k and rows[k - _ONE] == row:
            k -= _ONE
            x[columns[k]] -= far[k] * inverse[columns[k]] * last


@_loop
def _multiply(matrix: tuple, x: np.ndarray, y: np.ndarray) -> None:
    """y = S x."""
    diagonal, near, far, rows, columns, _ = matrix
    y[0] = diagonal[0] * x[0]
    for i in range(len(x) - 1):
        y[i + 1] = diagonal[i + 1] * x[i + 1] + near[i + 1] * x[i]
    for i in range(len(x) - 1):
        y[i] += near[i + 1] * x[i + 1]
    for k in range(len(rows)):
        entry, i, j = far[k], rows[k], columns[k]
        y[i] += entry * x[j]
        y[j] += entry * x[i]


@_loop
def cycle(levels: Levels, values: np.ndarray, inverses: np.ndarray, work: np.ndarray) -> None:
    """From r at the start of work[0], writes C r to work[1]. `work` is three vectors over all the levels."""
    count = len(levels.starts) - 1
    for turn in range(2 * count - 1):
        level = min(turn, 2 * count - 2 - turn)
        a, b, matrix = (
            levels.starts[level, 0],
            levels.starts[level + 1, 0],
            _matrix(levels, values, inverses, level),
        )
        r, x, t, parents, inverse = work[0, a:b], work[1, a:b], work[2, a:b], levels.parents[a:b], matrix[5]
        coarse_r, coarse_x = work[0, b:], work[1, b:]
        if turn < count:
            _smooth(matrix, r, x)
        if turn < count - 1:
            _multiply(matrix, x, t)
            coarse_r[: levels.starts[level + 2, 0] - b] = 0.0
            for i in range(len(x)):
                coarse_r[parents[i]] += r[i] - t[i] if inverse[i] > 0 else 0.0
        if turn >= count:
            for i in range(len(x)):
                x[i] += coarse_x[parents[i]] if inverse[i] > 0 else 0.0
            _multiply(matrix, x, t)
            for i in range(len(x)):
                t[i] = r[i] - t[i]
            _smooth(matrix, t, t)
            for i in range(len(x)):
                x[i] += t[i]


@summing
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_loop
def solve(
    levels: Levels,
    values: np.ndarray,
    inverses: np.ndarray,
    work: np.ndarray,
    gain: float,
    most: int,
    best: np.ndarray,
) -> bool:
    """Writes the `best` x for the r in `work`. False if `most` steps neither gain `gain` nor diverge."""
    matrix, m = _matrix(levels, values, inverses, 0), len(best)
    r, smooth, image, x, direction = work[0, :m], work[1, :m], work[2, :m], np.zeros(m), np.zeros(m)
    for i in range(m):
        r[i] = r[i] if matrix[5][i] > 0 else 0.0  # no step can mend a row that has been cleared
    least = norm = _dot(r, r)
    goal, before = gain * gain * norm, math.inf
    for _ in range(most):
        if not goal < norm < 1e8 * least:
            return True
        cycle(levels, values, inverses, work)
        energy = _dot(r, smooth)
        kept = energy / before
        for i in range(m):
            direction[i] = smooth[i] + kept * direction[i]
        _multiply(matrix, direction, image)
        step = energy / _dot(direction, image)
        before = energy
        for i in range(m):
            x[i] += step * direction[i]
            r[i] -= step * image[i]
        norm = _dot(r, r)
        if norm < least:
            least = norm
            for i in range(m):
                best[i] = x[i]
    return False
