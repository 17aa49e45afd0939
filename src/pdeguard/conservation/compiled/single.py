"""One total under a diagonal prior, and its gradient: u = clip(μ - λ v w), with Σ w u = b + σ_G² λ.

An argument with one row serves them all. The loops take a `prior` of six: μ, v, `default`, w and two bounds.
Unless `default` is None, v is that of a plain array, and the argument is not read. For an argument that is
None, Numba compiles a version without its branches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .common import BLOCK, clip, inlined, of_cell, of_row, summing
from .threads import segments, side_by_side


@inlined
def _row(prior: tuple, row: int) -> tuple:
    """The `prior` of one row, and `even`: 1 for a plain row with no cell above its bound."""
    mean, v, default, weights, lowers, uppers = prior
    mu, floor, dry = mean[row], of_row(lowers, row, -np.inf), default is not None
    for i in range(len(mu) * dry):
        if mu[i] > of_cell(floor, i):
            dry = False
            break
    return mu, of_row(v, row), default, of_row(weights, row), floor, of_row(uppers, row, np.inf), 1.0 * dry


@inlined
def _cell(cells: tuple, multiplier: float, i: int | np.uint64) -> tuple:
    """μ, w, the gain v w, y = μ - λ v w and the two bounds, where v has `even` / |w| added to it.

    A plain array's v is its height above any lower bound, over |w|.
    """
    mean, v, default, weights, floor, ceiling, even = cells
    # All is read before any branch, or the loops that call this are not vectorised.
    mu, w, own, plain = np.float64(mean[i]), np.float64(weights[i]), v[i], default is not None
    lower, upper = of_cell(floor, i), of_cell(ceiling, i)
    step = even + ((max(mu - lower, 0.0) if lower > -np.inf else 1.0) if plain else 0.0)
    step = step if w > 0 else -step if w < 0 else 0.0
    gain = step if plain else own * w + step
    return mu, w, gain, mu - multiplier * gain, lower, upper


@inlined
def _tally(cells: tuple, multiplier: float, first: int, last: int) -> tuple[float, float, float, float]:
    """Σ w u, Σ |w u|, and the former's slope in -λ: as it is, and with no cell held."""
    value, size, slope, steepest = 0.0, 0.0, 0.0, 0.0
    for start in range(first, last, BLOCK):
        part = 0.0
        for i in range(np.uint64(start), np.uint64(min(start + BLOCK, last))):
            _, w, gain, y, lower, upper = _cell(cells, multiplier, i)
            u = clip(y, lower, upper)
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
    usable = True
    for i in range(np.uint64(first), np.uint64(last)):
        mu, w, _, y, lower, upper = _cell(cells, multiplier, i)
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
def aim_for(itemsize: int) -> float:
    """The residual at which Newton's method stops, relative to Σ|wᵢuᵢ|."""
    return 1e-13 if itemsize == 8 else 1e-8


@inlined
def one_step_serves(size: Any, left: Any, b: Any, aim: float) -> Any:
    """With no bounds the first step is exact, unless so much cancels that its rounding matters."""
    return 1e-14 * (size + np.abs(left)) < aim * np.abs(b)


@inlined
def _correct(tally: Callable, write: Callable, given: tuple) -> bool:
    """Writes clip(μ - λ v w) and λ for each row. False if any row needs more care."""
    prior, (total, noise_std, out, multipliers) = given[:6], given[6:]
    n, aim, plain, linear = out.shape[1], aim_for(out.itemsize), prior[2] is not None, prior[4] is None
    for row in range(len(out)):
        cells, b, std = _row(prior, row), of_row(total, row)[0], of_row(noise_std, row)[0]
        multiplier, low, high, found = 0.0, -np.inf, np.inf, False
        usable = std == 0 if plain else std >= 0  # with noise, the scale of the default v would matter
        for taken in range(40 * usable):
            value, size, slope, steepest = tally(cells, multiplier, 0, n)
            left, slope = value - b - std * std * multiplier, slope + std * std
            if not np.isfinite(left + slope + size) or 0 < slope < 1e-290:
                break
            if abs(left) <= aim * size:
                found = size != 0 or multiplier == 0  # rounding would spoil a field of zeros
                break
            multiplier, low, high = _step(multiplier, low, high, left, slope, steepest)
            if not np.isfinite(multiplier):
                break
            if linear and taken == 0 and one_step_serves(size, left, b, aim):
                found = True
                break
        multipliers[row] = multiplier
        if not found or not write(cells, multiplier, out[row], 0, n):
            return False
    return True


@summing
def correct_rows(*given: Any) -> bool:
    """Takes the `prior`, b and σ_G, and writes u and λ to its last two arguments."""
    return _correct(_tally, _write, given)


def correct_long_rows(*given: Any) -> bool:
    """`correct_rows`, with threads that share each row. Its segments, and so its rounding, are fixed."""
    onward = segments(given[0].shape[1])

    def tally(cells: tuple, multiplier: float, *_: int) -> np.ndarray:
        return np.sum(side_by_side(partial(_tally, cells, multiplier), onward), 0)

    def write(cells: tuple, multiplier: float, out: np.ndarray, *_: int) -> bool:
        back = onward[::-1]  # so as to start with what is still in the cache
        return all(side_by_side(partial(_write, cells, multiplier, out), back))

    with np.errstate(all="ignore"):
        return _correct.py_func(tally, write, given)


@summing
def pass_over_pieces(
    prior: tuple, steps: np.ndarray, sums: np.ndarray | None, out: np.ndarray | None
) -> None:
    """For parts of longer rows: their tallies, or their correction, at `steps` of λ and `even`."""
    n = prior[0].shape[1]
    for row in range(len(steps)):
        cells = (*_row(prior, row)[:6], steps[row, 1])
        if sums is not None:
            sums[row, 0], sums[row, 1], sums[row, 2], sums[row, 3] = _tally(cells, steps[row, 0], 0, n)
        if out is not None:
            _write(cells, steps[row, 0], out[row], 0, n)


@summing
def step_rows(state: np.ndarray, sums: np.ndarray) -> None:
    """Advances each row's λ and bracket, from its residual and its two slopes."""
    for row in range(len(state)):
        now, known = state[row], sums[row]
        now[0], now[1], now[2] = _step(now[0], now[1], now[2], known[0], known[1], known[2])


@summing
def pull_back_rows(
    prior: tuple,
    noise_std: np.ndarray,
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
    plain = prior[2] is not None
    for row, multiplier in enumerate(multipliers):
        cells, seen, slope = _row(prior, row), 0.0, of_row(noise_std, row)[0] ** 2
        for i in range(c.shape[1]):
            _, w, gain, y, lower, upper = _cell(cells, multiplier, i)
            gain = gain if (lower < y) & (y < upper) else 0.0
            seen += gain * c[row, i] if gain != 0 else 0.0  # a loss that skips land may still send it NaN
            slope += gain * w
        nu = d_total[row] = seen / slope if slope > 0 else 0.0
        of_v, of_weights = of_row(d_v, row), of_row(d_weights, row)
        for i in range(c.shape[1]):
            mu, w, gain, y, lower, upper = _cell(cells, multiplier, i)
            held = (y <= lower) | (y >= upper) | ((slope == 0) & (abs(gain) > 0))  # however y is rounded
            r = 0.0 if held else c[row, i] - nu * w
            rescaled = plain and mu > lower > -np.inf  # the default v then grows with μ
            d_mean[row, i] = r * (1 - multiplier * np.sign(w)) if rescaled else r
            if d_v is not None:
                of_v[i] -= multiplier * w * r if w != 0 else 0.0
            if d_weights is not None and y == y:
                own = 0.0 if plain else multiplier * cells[1][i] * r
                of_weights[i] -= own + nu * clip(y, lower, upper)
