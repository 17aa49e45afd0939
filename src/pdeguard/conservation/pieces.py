"""One integral within constant bounds, over slices that are stored in pieces and never held whole.

The corrected field is clip(μ - λ v w), with one λ for each slice. `solve` finds it by Newton's method from
sums over the pieces, reading them once for each step, and `apply` then corrects each piece on its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError

from .region import Bounds

__all__ = ["Piece", "Reduction", "apply", "solve"]

_ROUNDS = 200
_IN_CACHE = 2**16  # values


@dataclass(frozen=True)
class Piece:
    """Some cells of some slices. `values` is (slices, cells), and the other arrays that or (1, cells).

    A NaN among the values is left out, and stays. With no variance, the prior is that of a plain array.
    """

    values: Tensor
    weights: Tensor
    variance: Tensor | None
    bounds: Bounds | None


# A step has shape (slices, 2): λ, and the even gain that frees cells which would otherwise stay.
Reduction = Callable[[Piece, np.ndarray], np.ndarray]
Summed = Callable[[Reduction, np.ndarray, np.ndarray], np.ndarray]


def _by_rows(function: Callable[[Piece, np.ndarray], Tensor]) -> Reduction:
    """On the CPU a few slices are taken at a time, so that their float64 copies stay in the cache."""

    @wraps(function)
    def joined(piece: Piece, step: np.ndarray) -> np.ndarray:
        count, found = max(1, _IN_CACHE // piece.values.shape[1]) if piece.values.is_cpu else len(step), []
        for start in range(0, len(step), count):
            rows, arrays = slice(start, start + count), (piece.values, piece.weights, piece.variance)
            part: list = [array if array is None or len(array) == 1 else array[rows] for array in arrays]
            found.append(
                function(Piece(part[0], part[1], part[2], piece.bounds), step[rows]).numpy(force=True)
            )
        return np.concatenate(found)

    return joined


def solve(total: np.ndarray, summed: Summed, dtype: np.dtype) -> np.ndarray:
    """The step, of shape (*total.shape, 2), that brings each slice to its total.

    `summed(reduction, step, wanted)` adds up `reduction(piece, its rows of step)` over the pieces, to give
    (*total.shape, k). It may skip the pieces in which no slice is `wanted`.
    """
    step, working = np.zeros((*total.shape, 2)), np.ones(total.shape, bool)
    multiplier, low, high = step[..., 0], np.full(total.shape, -np.inf), np.full(total.shape, np.inf)
    aim, leap, start = 1e-13 if dtype == np.float64 else 1e-8, None, None
    for _ in range(_ROUNDS):
        value, size, slope, present, bounded = np.moveaxis(summed(_sums, step, working), -1, 0)
        left = np.where(working & (present > 0), value - total, 0.0)
        if not np.isfinite(left + slope).all():
            raise InputError("A value, weight, variance or total is infinite or missing. Repair or mask it.")
        start = size + np.abs(left) if start is None else start
        working = np.abs(left) > np.maximum(aim * size, 1e-15 * start)
        if (working & (slope == 0)).any() and leap is None:  # no cell can move from here
            step[..., 1], leap = _widen(total, summed(_reach, step, np.ones_like(working)), working)
            freed = step[..., 1] > 0
            multiplier[freed], low[freed], high[freed] = 0.0, -np.inf, np.inf
            continue
        low = np.where(working & (left > 0), multiplier, low)
        high = np.where(working & (left < 0), multiplier, high)
        with np.errstate(all="ignore"):
            stride = np.maximum(np.abs(left) * (leap if leap is not None else 0), 2 * np.abs(multiplier))
            moved = multiplier + np.where(slope > 0, left / slope, np.sign(left) * stride)
            moved = np.where((low < moved) & (moved < high), moved, (low + high) / 2)
        multiplier[working] = moved[working]
        # With no bounds the step is exact, unless so much cancels that its rounding matters.
        working = working & ((bounded > 0) | (1e-14 * (size + np.abs(left)) >= aim * np.abs(total)))
        if not working.any():
            return step
    raise InputError(f"The total cannot be met in {working.sum()} slices. Check it against the bounds.")


@_by_rows
def apply(piece: Piece, step: np.ndarray) -> Tensor:
    """The piece once corrected, in its own precision."""
    mean, weights, gain = _parts(piece, step)
    u = mean.addcmul_(gain, _column(step, 0, mean), value=-1).clamp_(*_limits(piece)).to(piece.values.dtype)
    if not u.sum().isfinite() and ((weights != 0) & u.isinf()).any():
        raise InputError(f"The total needs values that {u.dtype} cannot hold. Check its units.")
    return torch.where(piece.values.isnan(), math.nan, u) if piece.values.sum().isnan() else u


@_by_rows
def _sums(piece: Piece, step: np.ndarray) -> Tensor:
    """Σ w u, Σ |w u|, the slope of the former in -λ, and whether there are values, and bounds on them."""
    mean, weights, gain = _parts(piece, step)
    y = mean.addcmul_(gain, _column(step, 0, mean), value=-1)
    u = y if piece.bounds is None else y.clamp(*_limits(piece))
    slope = (gain * weights if piece.bounds is None else (gain * weights).mul_(u == y)).sum(-1)
    terms, present = u.mul_(weights), piece.values.sum(-1).isnan().logical_not().double()
    present = present if present.all() else piece.values.isnan().logical_not().any(-1).double()
    return _stack(terms.sum(-1), terms.abs_().sum(-1), slope, present, present * (piece.bounds is not None))


@_by_rows
def _reach(piece: Piece, step: np.ndarray) -> Tensor:
    """The least and greatest totals with all cells free, and with those of some variance; Σ v w²; Σ |w|."""
    mean, weights, gain = _parts(piece, step)
    lower, upper = _limits(piece)
    ends = [torch.where(weights == 0, 0.0, weights * side) for side in (lower, upper)]
    ends = [torch.minimum(*ends), torch.maximum(*ends)]
    held = weights * mean.clamp(lower, upper)
    parts = [*ends, *(torch.where(gain == 0, held, end) for end in ends), gain * weights, weights.abs()]
    return _stack(*(part.expand_as(mean).sum(-1) for part in parts))


def _widen(total: np.ndarray, reach: np.ndarray, working: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The even gain for slices that cannot do without, and 1 / the slope with no cell held."""
    least, most, near_least, near_most, slope, extent = np.moveaxis(reach, -1, 0)
    slack = 1e-13 * np.abs(total)
    if (beyond := working & ((total < least - slack) | (total > most + slack))).any():
        raise InputError(
            f"The laws cannot be met in {beyond.sum()} slices: the total is {total[beyond][0]:.9g}, but the "
            f"bounds and weights allow only {least[beyond][0]:.9g} to {most[beyond][0]:.9g}."
        )
    stuck = working & ((total < near_least - slack) | (total > near_most + slack))
    with np.errstate(all="ignore"):
        even = np.where(stuck, np.where(slope > 0, 1e-6 * slope / extent, 1.0), 0.0)
        return even, 1 / (slope + even * extent)


def _parts(piece: Piece, step: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """μ, w and v w in float64, all zero where there is no value. μ is a copy."""
    mean, weights = piece.values.to(torch.float64, copy=True), piece.weights.double()
    if piece.values.sum().isnan():
        missing = piece.values.isnan()
        mean, weights = mean.masked_fill_(missing, 0.0), torch.where(missing, 0.0, weights)
    lower = _limits(piece)[0]
    if piece.variance is not None:
        gain = torch.where(weights == 0, 0.0, piece.variance * weights)
        if (piece.variance < 0).any():
            raise InputError(
                f"`variance` has negative values, down to {piece.variance.nan_to_num().min():g}."
            )
    else:
        gain = (mean - lower).relu_().mul_(weights.sign()) if lower > -math.inf else weights.sign()
    if step[:, 1].any():
        gain = gain + _column(step, 1, mean) * weights.sign()
    return mean, weights, gain


def _limits(piece: Piece) -> tuple[float, float]:
    if piece.bounds is None:
        return -math.inf, math.inf
    lower, upper = piece.bounds.representable(piece.values.dtype)
    return lower.item(), upper.item()


def _column(step: np.ndarray, column: int, like: Tensor) -> Tensor:
    return torch.tensor(step[:, column, None], device=like.device)


def _stack(*sums: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*sums), -1)
