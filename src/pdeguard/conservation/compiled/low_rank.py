"""Sums and bounds under diag(v) + U Uᵀ, by the method that `conservation.bounded` describes.

Array expressions would be shorter than these loops, and take Numba several times as long to compile.
"""

import numpy as np

from ..covariance import NEGLIGIBLE, STIFF, STIFFENING
from .common import compiled, of_cell
from .joint import laws_of_row, project_row, solve


@compiled
def correct_correlated_rows(
    mean: np.ndarray,
    v: np.ndarray,
    factor: np.ndarray,
    weights: np.ndarray,
    total: np.ndarray,
    noise_std: np.ndarray,
    lowers: np.ndarray,
    uppers: np.ndarray,
    thin: float,
    out: np.ndarray,
    multipliers: np.ndarray,
    curvatures: np.ndarray,
    shifts: np.ndarray,
    hessians: np.ndarray,
) -> bool:
    """Writes the projection of μ + U z for each row, at the best z. False if any row needs more care.

    So does one in which v is no more than the share `thin` of the whole variance, or negligible in some cell.
    """
    n = mean.shape[1]
    soft = np.empty(n)
    for row in range(len(mean)):
        laws = laws_of_row(weights, total, noise_std, lowers, uppers, row)
        found = out[row], multipliers[row], curvatures[row], shifts[row], hessians[row]
        own, patterns = v[min(row, len(v) - 1)], factor[min(row, len(factor) - 1)]
        softness, spare = 0.0, 0.0
        for i in range(n):
            shared = _dot(patterns[i], patterns[i])
            if shared > 0 and not own[i] > NEGLIGIBLE * (own[i] + shared):
                return False
            softness += shared / own[i] / (STIFF * n) if shared > 0 else 0.0
            spare += own[i] - thin * (own[i] + shared)
        if not spare > 0:
            return False
        while softness > 1:
            for i in range(n):
                soft[i] = softness * own[i]
            if not _shift(mean[row], soft, patterns, laws, found, 1e-3):
                return False
            softness /= STIFFENING
        if not _shift(mean[row], own, patterns, laws, found, 1e-10):
            return False
    return True


@compiled
def _shift(
    mean: np.ndarray, v: np.ndarray, factor: np.ndarray, laws: tuple, found: tuple, aim: float
) -> bool:
    """Minimises |z|² + (distance from μ + U z to the feasible set)², by damped Newton steps."""
    std, (n, k) = laws[2], factor.shape
    u, multiplier, h, z, _ = found
    centre, step, known = np.empty(n), np.zeros(k), np.zeros(len(std))
    share, least, promised = 0.0, np.inf, 0.0
    for _ in range(400):
        for i in range(n):
            centre[i] = mean[i] + _dot(factor[i], z)
        for j in range(len(std)):
            multiplier[j] = known[j]
        value = _dot(z, z) if project_row(centre, v, laws, u, multiplier, h) else np.nan
        for i in range(n):
            value += (centre[i] - u[i]) ** 2 / v[i] if v[i] > 0 else 0.0
        for j in range(len(std)):
            value += (std[j] * multiplier[j]) ** 2
        if value <= least * (1 + 1e-11) - 0.1 * share * promised:
            for j in range(len(std)):
                known[j] = multiplier[j]
            least, promised, share = value, _newton(centre, v, factor, laws, found, step), 1.0
            size, reach = 0.0, 0.0
            for i in range(n):
                size = max(size, abs(_dot(factor[i], step)))
                reach = max(reach, aim * abs(centre[i] - mean[i]) + 1e-14 * abs(mean[i]))
            if not promised >= 0 or size <= reach:
                return promised >= 0
            move = -1.0
        elif share > 1e-9:
            move = share = share / 2
        else:
            return False
        for j in range(k):
            z[j] += move * step[j]
    return False


@compiled
def _newton(
    centre: np.ndarray, v: np.ndarray, factor: np.ndarray, laws: tuple, found: tuple, step: np.ndarray
) -> float:
    """Writes the Newton step, and gives its product with the gradient, or NaN.

    The Hessian is I + Uᵀ diag(v)⁻¹ U over the held cells, plus Bᵀ h⁻¹ B, where B = G U over the free ones.
    """
    g, _, _, floor, ceiling = laws
    m, (n, k) = len(g), factor.shape
    u, _, h, z, hessian = found
    gradient, seen, through = np.zeros(k), np.zeros((k, m)), np.empty(m)
    hessian.fill(0.0)
    for i in range(n):
        inverse = 1 / v[i] if v[i] > 0 else 0.0
        for a in range(k):
            gradient[a] += factor[i, a] * (centre[i] - u[i]) * inverse
        if of_cell(floor, i) < u[i] < of_cell(ceiling, i):
            for j in range(m):
                for a in range(k):
                    seen[a, j] += g[j, i] * factor[i, a]
        else:
            for a in range(k):
                own = factor[i, a] * inverse
                for b in range(k):
                    hessian[a, b] += own * factor[i, b]
    for a in range(k):
        solve(h, seen[a], np.empty((m, m)), through)
        gradient[a], hessian[a, a] = gradient[a] + z[a], hessian[a, a] + 1
        for b in range(k):
            hessian[a, b] += _dot(seen[b], through)
    return _dot(step, gradient) if solve(hessian, gradient, np.empty((k, k)), step) else np.nan


@compiled
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total
