"""Loops compiled by Numba. Importing this module is slow, so it is imported where it is first needed."""

from typing import Any

import numpy as np
from numba import njit

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "nsz"}}
_BLOCK = 4096  # cells summed at a time, which keeps the rounding of a long sum small


@njit(inline="always", **_OPTIONS)
def _gain(mu: float, v: float, w: float, lower: float, plain: bool) -> float:
    """v w. A plain array's v is 1 / |w|, times its height above any lower bound."""
    height = max(mu - lower, 0.0) if lower > -np.inf else 1.0
    return (height if w > 0 else -height if w < 0 else 0.0) if plain else v * w


@njit(inline="always", **_OPTIONS)
def _clip(y: float, lower: float, upper: float) -> float:
    return lower if y < lower else upper if y > upper else y


@njit(cache=True, **_OPTIONS)
def correct_rows(
    mean: np.ndarray,
    v: np.ndarray,
    default: bool | None,
    weights: np.ndarray,
    total: np.ndarray,
    noise_std: np.ndarray,
    bounds: tuple[float, float] | None,
    out: np.ndarray,
) -> bool:
    """Writes clip(μ - λ v w) for each row, with λ from Newton's method. False if any row needs more care.

    Unless `default` is None, v is that of a plain array, and the argument is not used. Numba compiles a
    version of its own for an argument that is None, without the branches that it decides.
    """
    lower, upper = (-np.inf, np.inf) if bounds is None else bounds
    plain = default is not None
    aim = 1e-13 if out.itemsize == 8 else 1e-8
    n = mean.shape[1]
    for row in range(len(mean)):
        v_row, w_row = min(row, len(v) - 1), min(row, len(weights) - 1)
        b, std = total[min(row, len(total) - 1)], noise_std[min(row, len(noise_std) - 1)]
        multiplier, low, high = 0.0, -np.inf, np.inf
        for _ in range(40):
            value, size, slope, poison = 0.0, 0.0, std * std, 0.0
            for start in range(0, n, _BLOCK):
                part = 0.0
                for i in range(np.uint64(start), np.uint64(min(start + _BLOCK, n))):
                    mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
                    gain = _gain(mu, v[v_row, i], w, lower, plain)
                    y = mu - multiplier * gain
                    u = _clip(y, lower, upper)
                    term = w * u if w != 0 else 0.0  # a cell without weight may hold NaN
                    part += term
                    size += abs(term)
                    slope += gain * w if u == y else 0.0
                    poison += 0.0 if abs(y) < np.inf or (w == 0 and mu != mu) else 1.0
                value += part
            left = value - b - std * std * multiplier
            usable = std == 0 if plain else std >= 0  # with noise, the scale of the default v would matter
            if poison != 0 or not (usable and np.isfinite(left + slope + size) and lower < upper):
                return False
            if abs(left) <= aim * size:
                break
            low, high = (multiplier, high) if left > 0 else (low, multiplier)
            multiplier += left / slope
            if not low < multiplier < high:
                multiplier = (low + high) / 2
            if not np.isfinite(multiplier):
                return False
            if bounds is None and 1e-14 * (size + abs(left)) < aim * abs(b):
                break  # the step is exact, and too little cancels for its rounding to matter
        else:
            return False
        for i in range(n):
            mu = np.float64(mean[row, i])
            gain = _gain(mu, v[v_row, i], np.float64(weights[w_row, i]), lower, plain)
            out[row, i] = _clip(mu - multiplier * gain, lower, upper)
    return True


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
