"""Several sums at once, under a diagonal prior."""

from typing import Any

import numpy as np

from .common import BLOCK, aim_for, clip, compiled, inlined, of_cell, of_row


@compiled
def correct_rows_jointly(
    mean: np.ndarray,
    v: np.ndarray,
    weights: np.ndarray,
    total: np.ndarray,
    noise_std: np.ndarray,
    lowers: np.ndarray | None,
    uppers: np.ndarray | None,
    out: np.ndarray,
    multipliers: np.ndarray,
    curvatures: np.ndarray,
) -> bool:
    """Projects each row. False if any needs more care. `weights` is G, of shape (rows or 1, m, n)."""
    for row in range(len(mean)):
        laws = laws_of_row(weights, total, noise_std, lowers, uppers, row)
        if not project_row(
            mean[row], v[min(row, len(v) - 1)], laws, out[row], multipliers[row], curvatures[row]
        ):
            return False
    return True


@inlined
def laws_of_row(
    weights: np.ndarray, total: np.ndarray, noise_std: np.ndarray, lowers: Any, uppers: Any, row: int
) -> tuple:
    """G, b, σ_G and the two bounds."""
    g, b, std = (
        weights[min(row, len(weights) - 1)],
        total[min(row, len(total) - 1)],
        noise_std[min(row, len(noise_std) - 1)],
    )
    return g, b, std, of_row(lowers, row, -np.inf), of_row(uppers, row, np.inf)


@compiled
def project_row(
    mean: np.ndarray, v: np.ndarray, laws: tuple, out: np.ndarray, multiplier: np.ndarray, h: np.ndarray
) -> bool:
    """Writes clip(μ - v Gᵀλ), by damped Newton steps in λ, and h = G diag(v) Gᵀ + σ_G² over free cells."""
    g, b, std, floor, ceiling = laws
    m, n = g.shape
    aim = aim_for(out)
    u, free = np.empty(min(n, BLOCK)), np.empty(min(n, BLOCK))
    left, size, step = np.empty(m), np.empty(m), np.empty(m)
    scratch, promised, poison = np.empty((m, m)), 0.0, 0.0
    for _ in range(60):
        for j in range(m):
            left[j], size[j] = -b[j] - std[j] ** 2 * multiplier[j], 0.0
            poison += not std[j] >= 0
            for k in range(m):
                h[j, k] = std[j] ** 2 if j == k else 0.0
        for start in range(0, n, BLOCK):
            first, count = np.uint64(start), np.uint64(min(BLOCK, n - start))
            for i in range(count):
                u[i] = mean[first + i]
            for j in range(m):
                for i in range(count):
                    u[i] -= multiplier[j] * g[j, first + i] * v[first + i]
            for i in range(count):
                y, lower, upper = u[i], of_cell(floor, first + i), of_cell(ceiling, first + i)
                u[i] = out[first + i] = clip(y, lower, upper)
                free[i] = v[first + i] if u[i] == y else 0.0
                poison += 0.0 if (abs(y) + abs(out[first + i]) < np.inf) & (lower <= upper) else 1.0
            for j in range(m):
                value, magnitude = 0.0, 0.0
                for i in range(count):
                    value += g[j, first + i] * u[i]
                    magnitude += abs(g[j, first + i] * u[i])
                left[j], size[j] = left[j] + value, size[j] + magnitude
                for k in range(j + 1):
                    value = 0.0
                    for i in range(count):
                        value += g[j, first + i] * free[i] * g[k, first + i]
                    h[j, k] = h[k, j] = h[j, k] + value
        met, rate = True, 0.0
        for j in range(m):
            met &= abs(left[j]) <= aim * size[j]
            rate += step[j] * left[j] if promised else 0.0
        overshot = rate < -0.5 * promised and not met
        if poison != 0 or not (overshot or solve(h, left, scratch, step)):
            return False
        if met:
            return True
        promised = promised / 2 if overshot else 0.0
        for j in range(m):
            step[j] *= 0.5 if overshot else 1.0
            multiplier[j] += -step[j] if overshot else step[j]
            promised += 0.0 if overshot else step[j] * left[j]
    return False


@compiled
def solve(matrix: np.ndarray, r: np.ndarray, a: np.ndarray, x: np.ndarray) -> bool:
    """x = matrix⁻¹ r by elimination in `a`. False if a law all but follows from those before it."""
    m = len(r)
    for j in range(m):
        x[j] = r[j]
        for k in range(m):
            a[j, k] = matrix[j, k]
    for j in range(m):
        if not a[j, j] > 1e-9 * matrix[j, j]:
            return False
        for k in range(m):
            share = 0.0 if k == j else a[k, j] / a[j, j]
            x[k] -= share * x[j]
            for i in range(j, m):
                a[k, i] -= share * a[j, i]
    for j in range(m):
        x[j] /= a[j, j]
    return True
