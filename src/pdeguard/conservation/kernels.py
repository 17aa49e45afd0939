"""Loops compiled by Numba. Importing this module is slow, so it is imported where it is first needed.

Numba's cache watches a loop's own file only. After changing one that others call, delete `__pycache__`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "nsz"}}
BLOCK = 4096  # cells summed at a time, which keeps the rounding of a long sum small


def compiled(loop: Callable, options: dict[str, Any] = _OPTIONS) -> Callable:
    try:
        return njit(cache=True, **options)(loop)
    except RuntimeError:  # neither the package nor the home folder can be written to
        return njit(**options)(loop)


def _compiled_exactly(loop: Callable) -> Callable:
    return compiled(loop, {"nogil": True})


inlined = njit(inline="always", **_OPTIONS)


@inlined
def _gain(mu: float, v: float, w: float, lower: float, plain: bool, dry: bool) -> float:
    """v w. A plain array's v is 1 / |w|, times its height above any lower bound, unless the row is dry."""
    height = max(mu - lower, 0.0) if lower > -np.inf and not dry else 1.0
    return (height if w > 0 else -height if w < 0 else 0.0) if plain else v * w


@inlined
def _is_dry(mean: np.ndarray, row: int, floor: Any) -> bool:
    """Whether no cell is above its lower bound."""
    for i in range(mean.shape[1]):  # noqa: SIM110 (Numba has no generators here)
        if mean[row, i] > of_cell(floor, i):
            return False
    return True


@inlined
def clip(y: float, lower: float, upper: float) -> float:
    return lower if y < lower else upper if y > upper else y


# Bounds are None, one for each row or one for each cell. These two choose by type when a loop is compiled, so
# that it pays nothing for the kinds that it does not have.


def of_row(bound: np.ndarray | None, row: int, otherwise: float) -> Any:
    return otherwise if bound is None else bound[min(row, len(bound) - 1)]


def of_cell(bound: Any, i: int | np.uint64) -> float:
    return bound[i] if np.ndim(bound) else bound


@overload(of_row, strict=False)
def _of_row(bound: Any, row: Any, otherwise: Any) -> Callable:
    if isinstance(bound, types.Array):
        return lambda bound, row, otherwise: bound[min(row, len(bound) - 1)]
    return lambda bound, row, otherwise: otherwise


@overload(of_cell, inline="always", strict=False)
def _of_cell(bound: Any, i: Any) -> Callable:
    return (lambda bound, i: bound[i]) if isinstance(bound, types.Array) else (lambda bound, i: bound)


@compiled
def correct_rows(
    mean: np.ndarray,
    v: np.ndarray,
    default: bool | None,
    weights: np.ndarray,
    total: np.ndarray,
    noise_std: np.ndarray,
    lowers: np.ndarray | None,
    uppers: np.ndarray | None,
    out: np.ndarray,
    multipliers: np.ndarray,
) -> bool:
    """Writes clip(μ - λ v w) for each row, with λ from Newton's method. False if any row needs more care.

    An argument with one row serves them all. Unless `default` is None, v is that of a plain array, and the
    argument is not used. Numba compiles a version of its own for an argument that is None, without the
    branches that it decides.
    """
    plain = default is not None
    aim = 1e-13 if out.itemsize == 8 else 1e-8
    n = mean.shape[1]
    for row in range(len(mean)):
        v_row, w_row = min(row, len(v) - 1), min(row, len(weights) - 1)
        b, std = total[min(row, len(total) - 1), 0], noise_std[min(row, len(noise_std) - 1), 0]
        floor, ceiling = of_row(lowers, row, -np.inf), of_row(uppers, row, np.inf)
        multiplier, low, high, dry = 0.0, -np.inf, np.inf, plain and _is_dry(mean, row, floor)
        for _ in range(40):
            value, size, slope, poison = 0.0, 0.0, std * std, 0.0
            for start in range(0, n, BLOCK):
                part = 0.0
                for i in range(np.uint64(start), np.uint64(min(start + BLOCK, n))):
                    mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
                    lower, upper = of_cell(floor, i), of_cell(ceiling, i)
                    gain = _gain(mu, v[v_row, i], w, lower, plain, dry)
                    y = mu - multiplier * gain
                    u = clip(y, lower, upper)
                    term = w * u if w != 0 else 0.0  # a cell without weight may hold NaN
                    part += term
                    size += abs(term)
                    slope += gain * w if u == y else 0.0
                    poison += 0.0 if abs(y) < np.inf or (w == 0 and mu != mu) else 1.0
                value += part
            left = value - b - std * std * multiplier
            usable = std == 0 if plain else std >= 0  # with noise, the scale of the default v would matter
            if poison != 0 or not (usable and np.isfinite(left + slope + size)):
                return False
            if abs(left) <= aim * size:
                break
            low, high = (multiplier, high) if left > 0 else (low, multiplier)
            if slope > 0:
                multiplier += left / slope
            else:  # every cell is held, so the step is the one with none held, or else a doubling
                for i in range(n):
                    mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
                    slope += w * _gain(mu, v[v_row, i], w, of_cell(floor, i), plain, dry) if w != 0 else 0.0
                multiplier += np.sign(left) * max(abs(left) / slope, abs(multiplier))
            if not low < multiplier < high:
                multiplier = (low + high) / 2
            if not np.isfinite(multiplier):
                return False
            if lowers is None and 1e-14 * (size + abs(left)) < aim * abs(b):
                break  # the step is exact, and too little cancels for its rounding to matter
        else:
            return False
        unusable = False
        for i in range(n):
            mu, lower, upper = np.float64(mean[row, i]), of_cell(floor, i), of_cell(ceiling, i)
            gain = _gain(mu, v[v_row, i], np.float64(weights[w_row, i]), lower, plain, dry)
            out[row, i] = clip(mu - multiplier * gain, lower, upper)
            unusable |= (abs(out[row, i]) == np.inf) | (not lower <= upper)
        if unusable:
            return False
        multipliers[row] = multiplier
    return True


@compiled
def pull_back_rows(
    mean: np.ndarray,
    v: np.ndarray,
    default: bool | None,
    weights: np.ndarray,
    noise_std: np.ndarray,
    lowers: np.ndarray | None,
    uppers: np.ndarray | None,
    multipliers: np.ndarray,
    c: np.ndarray,
    d_mean: np.ndarray,
    d_v: np.ndarray | None,
    d_weights: np.ndarray | None,
    d_total: np.ndarray,
) -> None:
    """The gradients of Σ c u, for the u of `correct_rows`, by the implicit function theorem.

    Over the cells that no bound holds, ν = Σ c v w / (Σ v w² + σ_G²) and r = c - ν w. Then the gradient
    is r for μ, -λ w r for v, -λ v r - ν u for w, and ν for the total.
    """
    plain = default is not None
    for row in range(len(mean)):
        v_row, w_row, multiplier = min(row, len(v) - 1), min(row, len(weights) - 1), multipliers[row]
        floor, ceiling = of_row(lowers, row, -np.inf), of_row(uppers, row, np.inf)
        dry = plain and _is_dry(mean, row, floor)
        seen, slope = 0.0, noise_std[min(row, len(noise_std) - 1), 0] ** 2
        for i in range(mean.shape[1]):
            mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
            lower, upper = of_cell(floor, i), of_cell(ceiling, i)
            gain = _gain(mu, v[v_row, i], w, lower, plain, dry)
            y = mu - multiplier * gain
            gain = gain if (lower < y) & (y < upper) else 0.0
            seen += gain * c[row, i]
            slope += gain * w
        nu = d_total[row] = seen / slope if slope > 0 else 0.0
        for i in range(mean.shape[1]):
            mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
            lower, upper = of_cell(floor, i), of_cell(ceiling, i)
            y = mu - multiplier * _gain(mu, v[v_row, i], w, lower, plain, dry)
            r = 0.0 if (y <= lower) | (y >= upper) else c[row, i] - nu * w
            rescaled = plain and mu > lower > -np.inf  # the default v then grows with μ
            d_mean[row, i] = r * (1 - multiplier * np.sign(w)) if rescaled else r
            if d_v is not None:
                d_v[v_row, i] -= multiplier * w * r
            if d_weights is not None and y == y:
                own = 0.0 if plain else multiplier * v[v_row, i] * r
                d_weights[w_row, i] -= own + nu * clip(y, lower, upper)


@compiled
def tally_rows(values: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Adds Σ w u, Σ |w u| and the number of cells that are not NaN to each row of `out`."""
    n = values.shape[1]
    for row in range(len(values)):
        w_row = min(row, len(weights) - 1)
        for start in range(0, n, BLOCK):
            total, size, count = 0.0, 0.0, 0.0
            for i in range(np.uint64(start), np.uint64(min(start + BLOCK, n))):
                u = np.float64(values[row, i])
                term = weights[w_row, i] * u
                total += term if u == u else 0.0
                size += abs(term) if u == u else 0.0
                count += 1.0 if u == u else 0.0
            out[row, 0] += total
            out[row, 1] += size
            out[row, 2] += count


@_compiled_exactly
def share_gaps(x: np.ndarray, out: np.ndarray) -> bool:
    """Writes the trapezoid weights of two or more nodes. False unless those are finite and in order."""
    half = 0.5 if x[1] > x[0] else -0.5
    out[0], out[-1] = (np.float64(x[1]) - x[0]) * half, (np.float64(x[-1]) - x[-2]) * half
    ordered = 0 < out[0] < np.inf and out[-1] < np.inf
    for i in range(len(x) - 2):
        before, after = np.float64(x[i + 1]) - x[i], np.float64(x[i + 2]) - x[i + 1]
        out[i + 1] = (before + after) * half
        ordered &= after * half > 0
    return ordered


@_compiled_exactly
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
                head, tail = chain[first[pool]], chain[first[pool + 1] - 1]
                clear = lower[row, tail] < average[pool] < upper[row, head]
                for position in range(first[pool], first[pool + 1]):
                    cell = chain[position]
                    point[row, cell], labels[row, cell], free[row, cell] = level[pool], head, clear
    return point, labels, free
