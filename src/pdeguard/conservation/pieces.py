"""One integral within constant bounds, over slices that are stored in pieces and never held whole.

The corrected field is clip(μ - λ v w), with one λ for each slice. The sums, Newton's step and its tolerance
are the compiled kernel's. `solve` only changes their order, so that one reading of the pieces serves a step
of every slice, and `apply` then corrects each piece on its own. Both run on the CPU, since a piece takes
longer to move than to correct.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pdeguard.errors import InputError

from .laws import Bounds
from .solvers.single_total import kernel, limits

__all__ = ["Piece", "Reduction", "apply", "solve"]

_ROUNDS = 200
_FAR = 1e150  # a λ that takes every cell that can move to its bound, or as good as to infinity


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
Summed = Callable[[Reduction, np.ndarray], np.ndarray]


def solve(total: np.ndarray, summed: Summed, dtype: np.dtype) -> np.ndarray:
    """The step, of shape (*total.shape, 2), that brings each slice to its total.

    `summed(reduction, step)` adds up `reduction(piece, its rows of step)` over the pieces, to give
    (*total.shape, k).
    """
    step, working = np.zeros((*total.shape, 2)), np.ones(total.shape, bool)
    fresh = np.array([0.0, -np.inf, np.inf])  # λ, and the bracket around it
    state, widened = np.tile(fresh, (*total.shape, 1)), False
    aim, start = kernel().aim_for(dtype.itemsize), None
    for taken in range(_ROUNDS):
        value, size, slope, steepest, present, bounded = np.moveaxis(summed(_sums, step), -1, 0)
        left = np.where(working & (present > 0), value - total, 0.0)
        if not np.isfinite(left + slope).all():
            raise InputError("A value, weight, variance or total is infinite or missing. Repair or mask it.")
        start = size + np.abs(left) if start is None else start
        working = np.abs(left) > np.maximum(aim * size, 1e-15 * start)
        if (working & (slope == 0)).any() and not widened:  # no cell can move from here
            step[..., 1], widened = _widen(total, summed(_reach, step), working), True
            state[step[..., 1] > 0] = fresh
        else:
            kernel().step_rows(moving := state[working], np.stack([left, slope, steepest], -1)[working])
            state[working] = moving
            rough = (bounded > 0) | ~kernel().one_step_serves.py_func(size, left, total, aim)
            working = working & (rough | (taken > 0))
        step[..., 0] = state[..., 0]
        if not working.any():
            return step
    raise InputError(f"The total cannot be met in {working.sum()} slices. Check it against the bounds.")


def apply(piece: Piece, step: np.ndarray) -> np.ndarray:
    """The piece once corrected, in its own precision."""
    cells = _Cells(piece)
    out, read = cells.corrected(step), cells.weights != 0
    with np.errstate(over="ignore"):
        out = out.astype(cells.dtype, copy=False)
        if not np.isfinite(out.sum()) and (read & np.isinf(out)).any():
            raise InputError(f"The total needs values that {out.dtype} cannot hold. Check its units.")
    return out


class _Cells:
    """A piece as the kernel reads it, with no weight where there is no value."""

    def __init__(self, piece: Piece) -> None:
        self.mean, self.weights = _readable(piece.values), _readable(piece.weights)
        self.dtype, self.present = piece.values[:0].numpy(force=True).dtype, np.ones(len(self.mean))
        if np.isnan(self.mean.min()):
            missing = np.isnan(self.mean)
            self.present = 1.0 - missing.all(-1)
            missing = missing[:1] if (missing == missing[0]).all() else missing  # land stays put
            self.weights = np.where(missing, 0.0, self.weights)
        self.plain, self.v = piece.variance is None, self.mean
        if piece.variance is not None:
            self.v = _readable(piece.variance)
            if not self.v.min() >= 0:
                if (self.v < 0).any():
                    raise InputError(f"`variance` has negative values, down to {np.nanmin(self.v):g}.")
                self.v = np.where(self.weights == 0, 0.0, self.v)
        self.weights, self.v = (_widened(x, self.mean.shape[1]) for x in (self.weights, self.v))
        self.limits = limits(piece.bounds, piece.values.dtype, (), ())

    def run(self, step: np.ndarray, sums: np.ndarray | None, out: np.ndarray | None) -> None:
        prior = self.mean, self.v, self.plain or None, self.weights, *self.limits
        kernel().pass_over_pieces(prior, np.array(step, float, order="C"), sums, out)

    def corrected(self, step: np.ndarray) -> np.ndarray:
        self.run(step, None, out := np.empty_like(self.mean))
        return out


def _sums(piece: Piece, step: np.ndarray) -> np.ndarray:
    """The kernel's tallies, and whether there are values, and bounds on them."""
    cells, sums = _Cells(piece), np.empty((len(piece.values), 6))
    cells.run(step, sums, None)
    sums[:, 4], sums[:, 5] = cells.present, cells.present * (piece.bounds is not None)
    return sums


def _reach(piece: Piece, step: np.ndarray) -> np.ndarray:
    """The least and greatest totals with all cells free, and with those of some variance; Σ v w²; Σ |w|."""
    cells, sums, found = _Cells(piece), np.empty((len(piece.values), 4)), []
    for even in (1.0, 0.0):
        for multiplier in (_FAR, -_FAR):
            cells.run(np.broadcast_to([multiplier, even], step.shape), sums, None)
            found.append(sums[:, 0].copy())
    extent = np.broadcast_to(np.abs(cells.weights).sum(-1, dtype=float), len(sums))
    return np.stack([*found, sums[:, 3], extent], -1)


def _widen(total: np.ndarray, reach: np.ndarray, working: np.ndarray) -> np.ndarray:
    """The even gain for slices that cannot do without."""
    *ends, slope, extent = np.moveaxis(reach, -1, 0)
    least, most, near_least, near_most = (np.where(abs(x) > 1e100, np.copysign(np.inf, x), x) for x in ends)
    slack = 1e-13 * np.abs(total)
    if (beyond := working & ((total < least - slack) | (total > most + slack))).any():
        raise InputError(
            f"The laws cannot be met in {beyond.sum()} slices: the total is {total[beyond][0]:.9g}, but the "
            f"bounds and weights allow only {least[beyond][0]:.9g} to {most[beyond][0]:.9g}."
        )
    stuck = working & ((total < near_least - slack) | (total > near_most + slack))
    with np.errstate(all="ignore"):
        return np.where(stuck, np.where(slope > 0, 1e-6 * slope / extent, 1.0), 0.0)


def _readable(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray((tensor if tensor.element_size() > 2 else tensor.float()).numpy(force=True))


def _widened(rows: np.ndarray, cells: int) -> np.ndarray:
    return rows if rows.shape[1] == cells else rows.repeat(cells, 1)
