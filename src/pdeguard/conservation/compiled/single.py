"""One sum under a diagonal or default prior, and its gradient.

An argument with one row serves them all. Unless `default` is None, v is that of a plain array, and the
argument `v` is not read. For an argument that is None, Numba compiles a version without its branches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .common import BLOCK, aim_for, clip, compiled, inlined, of_cell, of_row
from .threads import segments, side_by_side


@inlined
def _gain(mu: float, v: float, w: float, lower: float, plain: bool, dry: bool) -> float:
    """v w. A plain array's v is 1 / |w|, times its height above any lower bound, unless the row is dry."""
    height = max(mu - lower, 0.0) if lower > -np.inf and not dry else 1.0
    return (height if w > 0 else -height if w < 0 else 0.0) if plain else v * w


@inlined
def _row(mean: Any, v: Any, default: bool | None, weights: Any, lowers: Any, uppers: Any, row: int) -> tuple:
    """μ, v, w, the two bounds, `default`, and whether it is on a dry row, with no cell above its bound."""
    mu, floor, dry = mean[row], of_row(lowers, row, -np.inf), default is not None
    for i in range(len(mu) * dry):
        if mu[i] > of_cell(floor, i):
            dry = False
            break
    own, w = v[min(row, len(v) - 1)], weights[min(row, len(weights) - 1)]
    return mu, own, w, floor, of_row(uppers, row, np.inf), default, dry


@inlined
def _tally(cells: tuple, multiplier: float, first: int, last: int) -> tuple[float, float, float, float]:
    """Σ w u, Σ |w u|, and the former's slope in -λ: as it is, and with no cell held."""
    mean, v, weights, floor, ceiling, default, dry = cells
    value, size, slope, steepest = 0.0, 0.0, 0.0, 0.0
    for start in range(first, last, BLOCK):
        part = 0.0
        for i in range(np.uint64(start), np.uint64(min(start + BLOCK, last))):
            mu, w, lower = np.float64(mean[i]), np.float64(weights[i]), of_cell(floor, i)
            gain = _gain(mu, v[i], w, lower, default is not None, dry)
            y = mu - multiplier * gain
            u = clip(y, lower, of_cell(ceiling, i))
            term = w * u if w != 0 else 0.0  # a cell without weight may hold NaN
            part += term
            size += abs(term)
            slope += gain * w if u == y else 0.0
            steepest += gain * w if w != 0 else 0.0
        value += part
    return value, size, slope, steepest


@inlined
def _write(cells: tuple, multiplier: float, out: np.ndarray, first: int, last: int) -> bool:
    """Writes clip(μ - λ v w). False if a value is not finite before or after, or a cell has no room."""
    mean, v, weights, floor, ceiling, default, dry = cells
    usable = True
    for i in range(np.uint64(first), np.uint64(last)):
        mu, w, lower, upper = (
            np.float64(mean[i]),
            np.float64(weights[i]),
            of_cell(floor, i),
            of_cell(ceiling, i),
        )
        y = mu - multiplier * _gain(mu, v[i], w, lower, default is not None, dry)
        out[i] = clip(y, lower, upper)
        finite = (abs(y) < np.inf) & (abs(out[i]) < np.inf)
        usable &= (finite | ((w == 0) & (mu != mu))) & (lower <= upper)
    return usable


@inlined
def _multiplier(tally: Callable, cells: tuple, b: float, std: float, linear: bool) -> float:
    """λ, by Newton's method within a bracket. NaN if the row needs more care."""
    mean, default = cells[0], cells[5]
    aim = aim_for(mean)
    multiplier, low, high = 0.0, -np.inf, np.inf
    usable = std >= 0 if default is None else std == 0  # with noise, the scale of the default v would matter
    for _ in range(40 * usable):
        value, size, slope, steepest = tally(cells, multiplier, 0, len(mean))
        left, slope = value - b - std * std * multiplier, slope + std * std
        if not np.isfinite(left + slope + size):
            break
        if abs(left) <= aim * size:
            return multiplier if size or not multiplier else np.nan  # rounding would spoil a field of zeros
        low, high = (multiplier, high) if left > 0 else (low, multiplier)
        # Where every cell is held, the step is the one with none held, or else a doubling.
        multiplier += (
            left / slope if slope > 0 else np.sign(left) * max(abs(left) / steepest, abs(multiplier))
        )
        if not low < multiplier < high:
            multiplier = (low + high) / 2
        if not np.isfinite(multiplier):
            break
        if linear and 1e-14 * (size + abs(left)) < aim * abs(b):
            return multiplier  # the step is exact, and too little cancels for its rounding to matter
    return np.nan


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
    """Writes clip(μ - λ v w) and λ for each row. False if any row needs more care."""
    for row in range(len(mean)):
        cells = _row(mean, v, default, weights, lowers, uppers, row)
        b, std = total[min(row, len(total) - 1), 0], noise_std[min(row, len(noise_std) - 1), 0]
        multipliers[row] = found = _multiplier(_tally, cells, b, std, lowers is None)
        if np.isnan(found) or not _write(cells, found, out[row], 0, out.shape[1]):
            return False
    return True


def correct_long_rows(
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
    """`correct_rows`, with threads that share each row. Its segments, and so its rounding, are fixed."""
    onward = segments(mean.shape[1])
    back = onward[::-1]  # so as to start with what is still in the cache

    def tally(cells: tuple, multiplier: float, *_: int) -> np.ndarray:
        return np.sum(side_by_side(partial(_tally, cells, multiplier), onward), 0)

    for row in range(len(mean)):
        cells = _row(mean, v, default, weights, lowers, uppers, row)
        b, std = of_row(total, row, 0)[0], of_row(noise_std, row, 0)[0]
        with np.errstate(all="ignore"):
            multipliers[row] = found = _multiplier.py_func(tally, cells, b, std, lowers is None)
        if np.isnan(found) or not all(side_by_side(partial(_write, cells, found, out[row]), back)):
            return False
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
        floor, ceiling, _, dry = _row(mean, v, default, weights, lowers, uppers, row)[3:]
        seen, slope = 0.0, noise_std[min(row, len(noise_std) - 1), 0] ** 2
        for i in range(mean.shape[1]):
            mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
            lower, upper = of_cell(floor, i), of_cell(ceiling, i)
            gain = _gain(mu, v[v_row, i], w, lower, plain, dry)
            y = mu - multiplier * gain
            gain = gain if (lower < y) & (y < upper) else 0.0
            seen += gain * c[row, i] if gain != 0 else 0.0  # a loss that skips land may still send it NaN
            slope += gain * w
        nu = d_total[row] = seen / slope if slope > 0 else 0.0
        for i in range(mean.shape[1]):
            mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
            lower, upper = of_cell(floor, i), of_cell(ceiling, i)
            gain = _gain(mu, v[v_row, i], w, lower, plain, dry)
            y = mu - multiplier * gain
            held = (
                (y <= lower) | (y >= upper) | ((slope == 0) & (abs(gain) > 0))
            )  # whatever the rounding of y
            r = 0.0 if held else c[row, i] - nu * w
            rescaled = plain and mu > lower > -np.inf  # the default v then grows with μ
            d_mean[row, i] = r * (1 - multiplier * np.sign(w)) if rescaled else r
            if d_v is not None:
                d_v[v_row, i] -= multiplier * w * r if w != 0 else 0.0
            if d_weights is not None and y == y:
                own = 0.0 if plain else multiplier * v[v_row, i] * r
                d_weights[w_row, i] -= own + nu * clip(y, lower, upper)
