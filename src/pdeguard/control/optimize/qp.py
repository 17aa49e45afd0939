"""One Gauss-Newton step δ, as a dense quadratic program:

    minimise ½ δᵀ H δ + g · δ + Σ weight · s²   subject to   rows · δ ≤ room + s,   and the actuators' limits.

Each step of a plan has one slack s for its limits, and one for what is only preferred. So where the limits
cannot be kept, the result is the quickest way back toward them. Only the rows that matter are formed.
"""

from dataclasses import dataclass
from math import isfinite

import daqp
import numpy as np

from pdeguard.control.optimize.constraints import Constraints
from pdeguard.control.optimize.problem import STIFFNESS
from pdeguard.jit import compiled

Array = np.ndarray

HARD = 1e6  # the weight of a limit's squared slack beside a typical J's 1
NEAR = 0.3  # of a value's spread: limits further off than this join the QP only if its step would break them
ROUNDS, ROWS = 8, 2  # of adding those, and the most for each frame in one round: few of a field's ever bind
FREE = 1e30  # DAQP's infinity


@dataclass(slots=True)
class _Quadratic:
    """In DAQP's form: the first entries of `upper` and `lower` bound the variables, and the rest the rows."""

    hessian: Array
    gradient: Array
    rows: Array
    upper: Array
    lower: Array

    def penalising(self, rows: Array, room: Array, group: Array, root: Array) -> "_Quadratic":
        """With rows that may pass their room by their group's slack, whose weight is its `root` squared."""
        size, exact = len(self.gradient), len(self.rows)
        hessian = 2 * np.eye(size + len(root))
        hessian[:size, :size] = self.hessian
        whole = np.zeros((exact + len(rows), len(hessian)))
        whole[:exact, :size], whole[exact:, : rows.shape[1]] = self.rows, rows
        whole[exact + np.arange(len(rows)), size + group] = -1 / root[group]
        slacks, unbounded = np.full(len(root), FREE), np.full(len(rows), -FREE)
        return _Quadratic(
            hessian,
            np.concatenate([self.gradient, 0 * root]),
            whole,
            np.concatenate([self.upper[:size], slacks, self.upper[size:], np.minimum(room, FREE)]),
            np.concatenate([self.lower[:size], -slacks, self.lower[size:], unbounded]),
        )

    def minimum(self) -> Array | None:
        x, _, status, _ = daqp.solve(
            self.hessian, self.gradient, self.rows, self.upper, self.lower, primal_tol=1e-8
        )
        return x if status >= 1 and isfinite(x.dot(x)) else None


def gauss_newton_step(
    limits: Constraints, hessian: Array, gradient: Array, extent: Array, w: Array, z: Array, slopes: Array
) -> tuple[Array, float]:
    """δ, and a price of excess under which it lowers the merit.

    H and g may go on past the controls, with free variables that lie within ± `extent`.
    """
    n, size = w.size, len(gradient)
    _regularise(hessian)
    plain, room = _within_actuators(limits, hessian, gradient, extent, w), limits.room(z)
    most, step, price = ROWS * len(room), np.zeros(n), 1.0
    penalised = [_recovery(limits, w, most)] if len(limits.gains) else []
    included = new = _least(room, NEAR, most)
    for _ in range(ROUNDS):
        quadratic, hard = plain, None
        if np.count_nonzero(new):
            penalised.append(_rows(limits, new, room, slopes))
        if penalised:
            rows, bounds, groups = map(np.concatenate, zip(*penalised, strict=True))
            groups, group = np.unique(groups, return_inverse=True)
            hard = groups % 2 == 0
            quadratic = plain.penalising(rows, bounds, group, np.where(hard, HARD, STIFFNESS) ** 0.5)
        if (x := quadratic.minimum()) is None:
            break
        # An exact penalty needs a price above the limits' multipliers: twice the largest, and never 0.
        step, price = x[:n], 0.1 if hard is None else 0.1 + 4 * HARD**0.5 * x[size:][hard].max(initial=0)
        left = limits.room(moved(z, slopes, step))
        left[included] = np.inf
        if not np.count_nonzero(new := _least(left, 0, most)):
            break
        included = included | new
    return step.reshape(w.shape), price


def moved(z: Array, slopes: Array, step: Array) -> Array:
    """z after a step, to first order."""
    return z + slopes.reshape(z.size, -1).dot(step.ravel()).reshape(z.shape)


@compiled
def _regularise(hessian: Array) -> None:
    """In place, by far less than matters, since DAQP needs it definite."""
    ridge = 1e-9 * np.trace(hessian) / len(hessian) + 1e-10
    for i in range(len(hessian)):
        hessian[i, i] += ridge


def _within_actuators(
    limits: Constraints, hessian: Array, gradient: Array, extent: Array, w: Array
) -> _Quadratic:
    upper, lower = [(limits.high - w).ravel(), extent], [(limits.low - w).ravel(), -extent]
    n, size, rows = w.size, len(gradient), hessian[:0]
    if limits.before is not None and limits.program.rate is not None:
        made = np.diff(w, axis=0, prepend=limits.before[None])
        rate = np.maximum(limits.program.rate, np.abs(made))
        rows = np.eye(n, size) - np.eye(n, size, -w.shape[1])
        upper, lower = [*upper, (rate - made).ravel()], [*lower, (-rate - made).ravel()]
    return _Quadratic(hessian, gradient, rows, np.concatenate(upper), np.concatenate(lower))


def _rows(limits: Constraints, chosen: Array, room: Array, slopes: Array) -> tuple[Array, Array, Array]:
    """The rows of some frames and values, their room, and their slacks' numbers: even for a limit."""
    program, (frame, value) = limits.program, chosen.nonzero()
    readout, trend = program.matrix.T[value], frame == limits.frames
    rows = (readout[:, None] @ slopes.take(frame, 0, mode="clip"))[:, 0]
    if trend.any():
        rows[trend] = readout[trend] @ np.tensordot(limits.extended[-1, -2:], slopes[-2:], 1)
    return rows, room[chosen], 2 * (frame // program.substeps) + ((value >= program.limited) | trend)


def _recovery(limits: Constraints, w: Array, most: int) -> tuple[Array, Array, Array]:
    """The same for the tightest conditions on the first move, which share one slack."""
    left = limits.recoverable - limits.gains @ w[0]
    gains = limits.gains[tightest := _least(left, np.inf, most)]
    return gains @ np.eye(w.shape[1], w.size), left[tightest], np.full(len(gains), -2)


def _least(values: Array, below: float, most: int) -> Array:
    """Which values are `below`, and of a field's many only the lowest."""
    chosen = values < below
    return chosen if np.count_nonzero(chosen) <= most else values <= np.partition(values.ravel(), most)[most]
