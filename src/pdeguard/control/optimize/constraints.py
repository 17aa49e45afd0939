"""What one case's controls w and readings z must meet, in the units of its `Program`.

A loop's margin is narrow because feedback corrects the rest of the error, and an actuator at the end of its
range corrects nothing. So its first move must also leave a recovery: at each frame, the later moves that push
a value furthest from its limit must clear the open-loop margin. To first order this binds no other move.
It is not asked where that margin exceeds the value's spread, since the model says little so far ahead.
"""

from functools import lru_cache

import numpy as np

from pdeguard.control.optimize.problem import STIFFNESS
from pdeguard.control.optimize.quadratic import Instance, Program
from pdeguard.control.optimize.quadratic_cost import BEYOND
from pdeguard.jit import compiled

Array = np.ndarray

CUSHION = 0.01, 1e-4  # of the margin and of the spread: room for the QP's slack, and what linearising misses
FADED = 0.25  # of its peak so far: where the first move's effect is less, a frame is left to the later moves
DEAD = 0.01  # of its peak: an effect of the controls that is as faint may be only the noise of a fit
NO_RECOVERIES = np.zeros((2, 0), int), np.zeros((0, 0)), np.zeros(0)


class Constraints:
    """The controls of the `first` step that are not NaN are held."""

    def __init__(self, program: Program, case: Instance, steps: int, first: Array | None) -> None:
        self.program, self.case, limited = program, case, program.limited
        self.bounds, self.spread = program.bounds(case.phase, steps), program.spread[:limited]
        self.low, self.high, self.extended, aims = _shared(
            program, case.phase % program.period, steps, case.held
        )
        if first is not None:
            self.low, self.high = self.low.copy(), self.high.copy()
            held = ~np.isnan(first)
            self.low[0, held] = self.high[0, held] = ((first - program.low) / program.span)[held]
        rated = case.in_force is not None and program.rate is not None
        self.before = (case.in_force - program.low) / program.span if rated else None
        self.frames, self.aims, self.freed = len(self.bounds), _inside(aims, case.margin, self.spread), False
        # A recovery is left where `gains` · w[0] ≤ `recoverable`, for the frames and values `at`.
        self.at, self.gains, self.recoverable = NO_RECOVERIES

    def linearise(self, w: Array, z: Array, slopes: Array) -> None:
        """State the recovery along this plan."""
        program, margin, open_loop = self.program, self.case.margin, self.case.open_loop
        if not self.freed:
            _free_dead_time(self.aims, margin, self.spread, program.matrix, slopes)
            self.freed = True
        if open_loop is not None:
            values = self.bounds, self.aims, z, open_loop, margin, self.spread, program.matrix
            self.at, self.gains, self.recoverable = _recoveries(
                *values, slopes, w, program.top, program.stride
            )

    def within(self, w: Array) -> Array:
        """Plans brought within the range and the rate limits. Where those clash, the range wins."""
        w, before, rate = np.minimum(np.maximum(w, self.low), self.high), self.before, self.program.rate
        for k in range(0 if before is None else w.shape[1]):
            w[:, k] = before = w[:, k].clip(before - rate, before + rate).clip(self.low[k], self.high[k])  # type: ignore[operator]
        return w

    def room(self, z: Array) -> Array:
        """How far inside its aim each constrained value is, at each frame and then where the trend leads."""
        return self.aims - self.extended.dot(z).dot(self.program.matrix)

    def penalties(self, w: Array, z: Array, price: float) -> Array:
        """For several plans, each frame's worst excess: over a limit at a `price`, and else squared."""
        excess, limited = z @ self.program.matrix - self.aims[: self.frames], self.program.limited
        hard, soft = (_peaks(part) for part in (excess[..., :limited], excess[..., limited:]))
        beyond = (w[:, 0] @ self.gains.T - self.recoverable).max(1, initial=0) if len(self.gains) else 0
        return (price * hard + STIFFNESS * soft * soft).sum(1) + price * beyond

    def slack(self, w: Array, z: Array) -> tuple[Array, Array]:
        """How far inside its margin each limited value is, and that margin, in physical units.

        Both are the recovery's where that is the tighter.
        """
        room = (self.bounds - z.dot(self.program.matrix))[:, : len(self.spread)] * self.spread
        margin = self.case.margin
        if len(self.gains) and self.case.open_loop is not None:
            at, margin = tuple(self.at), margin.copy()
            wide = self.case.open_loop[at]
            left = (self.recoverable - self.gains @ w[0]) * self.spread[at[1]] + (1 + CUSHION[0]) * wide
            tighter = left - wide < room[at] - margin[at]
            room[at], margin[at] = np.where(tighter, left, room[at]), np.where(tighter, wide, margin[at])
        return room - margin, margin


@lru_cache(maxsize=4)
def _shared(program: Program, phase: int, steps: int, held: bool) -> tuple[Array, ...]:
    """What a loop's steps have in common: the range of w, a map of frames, and their aims.

    The map gives a run's frames and, if it must be `held`, its last trend kept `BEYOND` the horizon.
    """
    aims, low = program.bounds(phase, steps) - CUSHION[1], np.zeros((steps, len(program.top)))
    extended = np.eye(len(aims))
    if held and len(aims) > 1:
        extended = np.vstack([extended, extended[-1] + BEYOND * len(aims) * (extended[-1] - extended[-2])])
        aims = np.vstack([aims, np.where(np.arange(aims.shape[1]) < program.limited, aims[-1], np.inf)])
    return low, low + program.top, extended, aims


def _peaks(values: Array) -> Array:
    """The most along the last axis, or 0. NumPy reduces a first axis far faster than a short last one."""
    return np.ascontiguousarray(values.transpose(2, 0, 1)).max(0, initial=0)


@compiled
def _inside(aims: Array, margin: Array, spread: Array) -> Array:
    """Those of the limited values, less their margin. Its last frame's holds from then on."""
    aims = aims.copy()
    for k in range(len(aims)):
        for value in range(len(spread)):
            aims[k, value] -= (1 + CUSHION[0]) * margin[min(k, len(margin) - 1), value] / spread[value]
    return aims


@compiled
def _free_dead_time(aims: Array, margin: Array, spread: Array, matrix: Array, slopes: Array) -> None:
    """Ask nothing of frames that the controls cannot reach yet, or a hair too much would throw them across
    their range. Acceptance still reads those frames.
    """
    effect = np.zeros((len(spread), len(slopes)))
    for k in range(len(slopes)):
        for i in range(len(matrix)):
            total = 0.0
            for slope in slopes[k, i]:
                total += abs(slope)
            for value in range(len(spread)):
                effect[value, k] += total * abs(matrix[i, value])
    for value in range(len(spread)):
        faint = DEAD * effect[value].max()
        for k in range(len(slopes)):
            if effect[value, k] < min(faint, margin[k, value] / spread[value]):
                aims[k, value] = np.inf


@compiled
def _recoveries(
    limits: Array,
    aims: Array,
    z: Array,
    wide: Array,
    narrow: Array,
    spread: Array,
    matrix: Array,
    slopes: Array,
    w: Array,
    top: Array,
    rate: Array,
) -> tuple[Array, Array, Array]:
    """The frames and values at which some first move leaves no recovery, and the inequalities on it."""
    (frames, values), (steps, m) = wide.shape, w.shape
    at, gains, bounds = np.empty((2, wide.size), np.int64), np.empty((wide.size, m)), np.empty(wide.size)
    count, slowest = 0, rate.min()
    for value in range(values):
        peak = 0.0
        for k in range(frames):
            left, effect = limits[k, value] - (1 + CUSHION[0]) * wide[k, value] / spread[value], 0.0
            for i in range(len(matrix)):
                left -= z[k, i] * matrix[i, value]
            for j in range(k * steps // frames + 1):
                for c in range(m):
                    gain = 0.0
                    for i in range(len(matrix)):
                        gain += matrix[i, value] * slopes[k, i, j * m + c]
                    if not j:
                        gains[count, c], effect = gain, effect + abs(gain) * top[c]
                        continue
                    furthest = w[0, c] - np.sign(gain) * j * rate[c]
                    left += gain * (w[j, c] - min(max(furthest, 0.0), top[c]))
                    if 0 < furthest < top[c]:  # a rate limit ties this move to the first
                        gains[count, c], effect = gains[count, c] + gain, effect + abs(gain) * top[c]
                if not j:
                    peak = max(peak, effect)
                    asked = aims[k, value] < np.inf and narrow[k, value] < wide[k, value] < spread[value]
                    left = left if asked and effect > FADED * peak else np.inf
                if left == np.inf or (left > effect and j * slowest >= 1):
                    break
            if left < effect:
                at[0, count], at[1, count], bounds[count] = k, value, left
                for c in range(m):
                    bounds[count] += gains[count, c] * w[0, c]
                count += 1
    return at[:, :count], gains[:count], bounds[:count]
