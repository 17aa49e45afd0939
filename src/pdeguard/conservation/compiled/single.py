"""One total under a diagonal prior, and its gradient: u = clip(μ - λ v w), with Σ w u = b + σ_G² λ.

An argument with one row serves them all. Unless `default` is None, v is that of a plain array, and the
argument `v` is not read. For an argument that is None, Numba compiles a version without its branches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .common import BLOCK, aim_for, clip, inlined, of_cell, of_row, summing
from .threads import segments, side_by_side


@inlined
def _gain(mu: float, v: float, w: float, lower: float, plain: bool, even: float) -> float:
    """v w, with `even` / |w| added to v. A plain array's v is its height above any lower bound, over |w|."""
    step = even + ((max(mu - lower, 0.0) if lower > -np.inf else 1.0) if plain else 0.0)
    step = step if w > 0 else -step if w < 0 else 0.0
    return step if plain else v * w + step


@inlined
def _row(mean: Any, v: Any, default: bool | None, weights: Any, lowers: Any, uppers: Any, row: int) -> tuple:
    """μ, v, w, the two bounds, `default`, and `even`: 1 for a plain row with no cell above its bound."""
    mu, floor, dry = mean[row], of_row(lowers, row, -np.inf), default is not None
    for i in range(len(mu) * dry):
        if mu[i] > of_cell(floor, i):
            dry = False
            break
    own, w = v[min(row, len(v) - 1)], weights[min(row, len(weights) - 1)]
    return mu, own, w, floor, of_row(uppers, row, np.inf), default, 1.0 * dry


@inlined
def _tally(cells: tuple, multiplier: float, first: int, last: int) -> tuple[float, float, float, float]:
    """Σ w u, Σ |w u|, and the former's slope in -λ: as it is, and with no cell held."""
    mean, v, weights, floor, ceiling, default, even = cells
    value, size, slope, steepest = 0.0, 0.0, 0.0, 0.0
    for start in range(first, last, BLOCK):
        part = 0.0
        for i in range(np.uint64(start), np.uint64(min(start + BLOCK, last))):
            mu, w, lower = np.float64(mean[i]), np.float64(weights[i]), of_cell(floor, i)
            gain = _gain(mu, v[i], w, lower, default is not None, even)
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
    mean, v, weights, floor, ceiling, default, even = cells
    usable = True
    for i in range(np.uint64(first), np.uint64(last)):
        mu, w, lower, upper = (
            np.float64(mean[i]),
            np.float64(weights[i]),
            of_cell(floor, i),
            of_cell(ceiling, i),
        )
        y = mu - multiplier * _gain(mu, v[i], w, lower, default is not None, even)
        out[i] = clip(y, lower, upper)
        finite = (abs(y) < np.inf) & (abs(out[i]) < np.inf)
        usable &= (finite | ((w == 0) & (mu != mu))) & (lower <= upper)
    return usable


@inlined
def _step(multiplier: float, low: float, high: float, left: float, slope: float, steepest: float) -> tuple:
    """Newton's step within a bracket. If every cell is held, the step with none held, or else a doubling."""
    low, high = (multiplier, high) if left > 0 else (low, multiplier)
    multiplier += left / slope if slope > 0 else np.sign(left) * max(abs(left) / steepest, abs(multiplier))
    return multiplier if low < multiplier < high else (low + high) / 2, low, high


@inlined
def _multiplier(tally: Callable, cells: tuple, b: float, std: float, linear: bool) -> float:
    """λ, or NaN if the row needs more care."""
    mean, default = cells[0], cells[5]
    aim = aim_for(mean)
    multiplier, low, high = 0.0, -np.inf, np.inf
    usable = std >= 0 if default is None else std == 0  # with noise, the scale of the default v would matter
    for taken in range(40 * usable):
        value, size, slope, steepest = tally(cells, multiplier, 0, len(mean))
        left, slope = value - b - std * std * multiplier, slope + std * std
        if not np.isfinite(left + slope + size) or 0 < slope < 1e-290:
            break
        if abs(left) <= aim * size:
            return multiplier if size or not multiplier else np.nan  # rounding would spoil a field of zeros
        multiplier, low, high = _step(multiplier, low, high, left, slope, steepest)
        if not np.isfinite(multiplier):
            break
        if linear and taken == 0 and 1e-14 * (size + abs(left)) < aim * abs(b):
            return multiplier  # this step is exact, and too little cancels for its rounding to matter
    return np.nan


@summing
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


@summing
def pass_over_pieces(
    mean: np.ndarray,
    v: np.ndarray,
    default: bool | None,
    weights: np.ndarray,
    lowers: np.ndarray | None,
    uppers: np.ndarray | None,
    steps: np.ndarray,
    sums: np.ndarray | None,
    out: np.ndarray | None,
) -> bool:
    """For parts of longer rows: their tallies, or their correction, at `steps` of λ and `even`."""
    usable = True
    for row in range(len(mean)):
        own, w = v[min(row, len(v) - 1)], weights[min(row, len(weights) - 1)]
        cells = (
            mean[row],
            own,
            w,
            of_row(lowers, 0, -np.inf),
            of_row(uppers, 0, np.inf),
            default,
            steps[row, 1],
        )
        if sums is not None:
            sums[row, 0], sums[row, 1], sums[row, 2], sums[row, 3] = _tally(cells, steps[row, 0], 0, len(w))
        if out is not None:
            usable &= _write(cells, steps[row, 0], out[row], 0, len(w))
    return usable


@summing
def step_rows(state: np.ndarray, sums: np.ndarray) -> None:
    """Advances each row's λ and bracket, from its residual and its two slopes."""
    for row in range(len(state)):
        now, known = state[row], sums[row]
        now[0], now[1], now[2] = _step(now[0], now[1], now[2], known[0], known[1], known[2])


@summing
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
        floor, ceiling, _, even = _row(mean, v, default, weights, lowers, uppers, row)[3:]
        seen, slope = 0.0, noise_std[min(row, len(noise_std) - 1), 0] ** 2
        for i in range(mean.shape[1]):
            mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
            lower, upper = of_cell(floor, i), of_cell(ceiling, i)
            gain = _gain(mu, v[v_row, i], w, lower, plain, even)
            y = mu - multiplier * gain
            gain = gain if (lower < y) & (y < upper) else 0.0
            seen += gain * c[row, i] if gain != 0 else 0.0  # a loss that skips land may still send it NaN
            slope += gain * w
        nu = d_total[row] = seen / slope if slope > 0 else 0.0
        for i in range(mean.shape[1]):
            mu, w = np.float64(mean[row, i]), np.float64(weights[w_row, i])
            lower, upper = of_cell(floor, i), of_cell(ceiling, i)
            gain = _gain(mu, v[v_row, i], w, lower, plain, even)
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
