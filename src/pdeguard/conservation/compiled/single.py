"""One sum under a diagonal or default prior, and its gradient."""

from typing import Any

import numpy as np

from .common import BLOCK, clip, compiled, inlined, of_cell, of_row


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
