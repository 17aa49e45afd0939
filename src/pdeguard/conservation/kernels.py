"""Loops compiled by Numba. Importing this module is slow, so it is imported where it is first needed."""

import numpy as np
from numba import njit

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "nsz", "arcp"})
_BLOCK = 4096  # cells summed at a time, which keeps the rounding of a long sum small


@_compiled
def correct_rows(
    mean: np.ndarray,
    variance: np.ndarray | None,
    weights: np.ndarray,
    total: np.ndarray,
    noise_std: np.ndarray,
    lower: float,
    upper: float,
    out: np.ndarray,
) -> bool:
    """Writes clip(μ - λ v w) for each row, with λ from Newton's method. False if any row needs more care."""
    if not lower < upper:
        return False
    bounded = np.isfinite(lower) or np.isfinite(upper)
    aim = 1e-13 if out.itemsize == 8 else 1e-8
    for row in range(len(mean)):
        mu, w, u = mean[row], weights[row % len(weights)], out[row]
        b, std = total[row % len(total)], noise_std[row % len(noise_std)]
        if not (std >= 0 and np.isfinite(std) and np.isfinite(b)):
            return False
        multiplier, low, high = 0.0, -np.inf, np.inf
        for attempt in range(40):
            value, size, slope, poison = 0.0, 0.0, std * std, 0.0
            for start in range(0, len(mu), _BLOCK):
                cut = slice(start, start + _BLOCK)
                if variance is None:
                    sums = _sweep(mu[cut], None, w[cut], multiplier, lower, upper, u[cut])
                else:
                    v = variance[row % len(variance)]
                    sums = _sweep(mu[cut], v[cut], w[cut], multiplier, lower, upper, u[cut])
                value, size, slope, poison = (
                    value + sums[0],
                    size + sums[1],
                    slope + sums[2],
                    poison + sums[3],
                )
            left = value - b - std * std * multiplier
            if poison != 0 or not np.isfinite(left + slope):
                return False
            if abs(left) <= aim * size and (attempt or left == 0 or out.itemsize == 4):
                break
            low, high = (multiplier, high) if left > 0 else (low, multiplier)
            multiplier += left / slope
            if not low < multiplier < high:
                multiplier = (low + high) / 2
            if not np.isfinite(multiplier) or (attempt > 2 and not bounded):
                return False
        else:
            return False
    return True


@_compiled
def _sweep(
    mean: np.ndarray,
    variance: np.ndarray | None,
    weights: np.ndarray,
    multiplier: float,
    lower: float,
    upper: float,
    out: np.ndarray,
) -> tuple[float, float, float, float]:
    """Writes u = clip(μ - λ v w). Gives Σ w u, Σ |w u|, Σ v w² over free cells, and the count of bad cells."""
    value = size = slope = poison = 0.0
    proportional = np.isfinite(lower)
    for i in range(len(mean)):
        mu, w = np.float64(mean[i]), np.float64(weights[i])
        if variance is None:  # v is 1 / |w|, times the height above a lower bound
            height = max(mu - lower, 0.0) if proportional else 1.0
            gain = height if w > 0 else (-height if w < 0 else 0.0)
        else:
            gain = variance[i] * w
        y = mu - multiplier * gain
        u = lower if y < lower else (upper if y > upper else y)
        out[i] = u
        term = w * u if w != 0 else 0.0  # a cell without weight may hold NaN
        value += term
        size += abs(term)
        slope += gain * w if u == y else 0.0
        poison += 0.0 if abs(y) < np.inf or (w == 0 and mu != mu) else 1.0
    return value, size, slope, poison


@njit(cache=True, nogil=True)
def pool_adjacent(
    y: np.ndarray, weight: np.ndarray, lower: np.ndarray, upper: np.ndarray, chains: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weighted isotonic regression within bounds that rise along the chains, by pooling adjacent violators.

    Gives each cell its value, the first cell of its pool, and whether the pool is clear of the bounds.
    """
    point, labels, free = np.empty_like(y), np.empty(y.shape, np.int64), np.empty(y.shape, np.bool_)
    length = chains.shape[1]
    first = np.empty(length + 1, np.int64)
    mass, average, level = np.empty(length), np.empty(length), np.empty(length)
    for row in range(len(y)):
        for chain in chains:
            top = -1
            for position, cell in enumerate(chain):
                top += 1
                first[top], mass[top], average[top] = position, weight[row, cell], y[row, cell]
                while True:
                    level[top] = min(max(average[top], lower[row, cell]), upper[row, chain[first[top]]])
                    if top == 0 or level[top - 1] <= level[top]:
                        break
                    top -= 1
                    joint = mass[top] + mass[top + 1]
                    average[top] = mass[top] / joint * average[top] + mass[top + 1] / joint * average[top + 1]
                    mass[top] = joint
            first[top + 1] = length
            for pool in range(top + 1):
                cells = chain[first[pool] : first[pool + 1]]
                clear = lower[row, cells[-1]] < average[pool] < upper[row, cells[0]]
                for cell in cells:
                    point[row, cell], labels[row, cell], free[row, cell] = level[pool], cells[0], clear
    return point, labels, free
