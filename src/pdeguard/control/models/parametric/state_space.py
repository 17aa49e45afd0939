"""One form for ARX, polynomial and nonlinear state-space models.

The readings z are the first r of n states x.

    ξ = (x[k], …, x[k − lags + 1], v[k − delay], …, v[k − delay − taps + 1])
    a = tanh(P (ξ, 1)), or P (ξ, 1) clipped to ±1
    x⁻ = W (ξ, 1, products of up to three a)       the prediction
    x[k + 1] = x⁻ + K (z[k + 1] − x⁻[:r])           the observer, which coasts where z is missing

ARX has n = r, K = I and no a. At a first reading, the state with all its lags is an affine function of that.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pdeguard.control.models.dynamics import BOUND
from pdeguard.control.models.folds import FOLDS, Folds, every_member
from pdeguard.control.models.parametric import kernels

Array = np.ndarray


@dataclass(frozen=True, eq=False)
class StateSpace:
    """The members of one model: one for each fold, or a single one that was fitted to all."""

    weights: Array  # W, (members, n, features)
    project: Array  # P, (members, units, ξ + 1)
    gain: Array  # K, (members, n, r)
    opening: Array  # (members, r + 1, state)
    terms: Array  # (products, 3), which of (1, a) each multiplies
    delay: Array  # (m,)
    lags: int
    taps: int
    smooth: bool
    bounds: Array = field(default_factory=lambda: np.zeros((2, 0)))  # (2, r) on x⁻, or none

    @cached_property
    def arrays(self) -> tuple:
        """As the kernels take it."""
        floats = (np.array(part, np.float64, order="C") for part in (self.weights, self.project, self.gain))
        whole = (np.array(part, np.int64, order="C") for part in (self.terms, self.delay))
        bounds = np.outer([-BOUND, BOUND], np.ones(self.gain.shape[1]))
        bounds[:, : self.bounds.shape[1]] = self.bounds
        return *floats, *whole, int(self.lags), int(self.taps), bool(self.smooth), bounds

    def bounded(self, folds: Folds) -> "StateSpace":
        """With its readings held near the logs.

        Past them its nonlinear terms level off, and the rest may be unstable.
        """
        low, high = folds.range
        return replace(self, bounds=np.stack([low - (high - low) / 2, high + (high - low) / 2]))

    @property
    def hidden(self) -> int:
        return self.gain.shape[1] - self.gain.shape[2]

    @property
    def memory(self) -> int:
        """The earlier steps in ξ. An observer remembers more."""
        return int(max(self.lags, self.delay.max() + self.taps)) - 1

    @property
    def observes(self) -> bool:
        """Whether its state is filtered, and not simply read."""
        return bool(self.hidden or (self.gain != np.eye(self.gain.shape[2])).any())

    @property
    def description(self) -> str:
        if self.observes or self.smooth:
            return f"{'nonlinear' if len(self.terms) else 'linear'} state space of order {self.gain.shape[1]}"
        degree = int((self.terms > 0).sum(1).max(initial=1))
        return f"{('ARX', 'quadratic ARX', 'cubic ARX')[degree - 1]} of order {self.lags}"

    def members(self, which: Array) -> "StateSpace":
        return replace(
            self, **{name: getattr(self, name)[which] for name in ("weights", "project", "gain", "opening")}
        )

    def observe(self, z: Array, v: Array, member: Array, case: Array) -> tuple[Array, Array]:
        """Predictions (paths, steps, r) and last states, from the first readings on.

        z may be shorter than v, and the model then runs free. A path is a `member` on a `case`.
        """
        z, v = np.array(z, np.float64, order="C"), np.array(v, np.float64, order="C")
        return kernels.observed(self.arrays, self._opening, z, v, member, case)

    @cached_property
    def _opening(self) -> Array:
        return np.array(self.opening, np.float64, order="C")

    def errors(self, folds: Folds, one_step: bool, windows: Array | None = None) -> Array:
        """Out-of-fold errors (windows, horizon, r), of a free run or of each step alone; 0 if unread."""
        windows = folds.scored if windows is None else windows
        z, v = folds.cut(windows)
        member = folds.fold[windows] * (len(self.weights) == FOLDS)
        predicted, _ = self.observe(
            z if one_step else z[:, : folds.history + 1], v, member, np.arange(len(z))
        )
        return np.nan_to_num(z[:, 1:] - predicted.clip(*folds.stops))[:, folds.history :]

    def indeterminacy(self, folds: Folds) -> float:
        """How wildly it answers the logged controls in a random order, beside the logs' variance of 1.

        Where those are smooth, as a sine is, a model with many taps can recite the logs in every fold, and be
        arbitrary for a plan. Its members then disagree, or leave the logs' range together.
        """
        z, v = folds.shuffled
        case, member = every_member(len(z))
        runs = self.observe(z, v, member, case)[0][:, folds.history :].reshape(
            len(z), FOLDS, folds.horizon, -1
        )
        mean = runs.mean(1)
        squares = (FOLDS - 1) * runs.var(1) + np.square(mean - mean.clip(*folds.range))
        return float(np.median(squares.sum(2).mean(1)))

    def step_responses(self, controls: int, steps: int) -> Array:
        """(members, steps, r, controls): the step response of z to each control, at the mean state."""
        r, m = self.gain.shape[2], len(self.delay)
        inputs = np.zeros((steps, m)), np.zeros((0, r)), np.zeros((1, r)), np.eye(controls, m), steps
        responses = np.zeros((len(self.weights), steps, r, 1 + controls))
        for i, response in enumerate(responses):
            kernels.linearised(
                self.members(np.array([i])).arrays, np.array(self.opening[i, -1:]), *inputs, 1.0, response
            )
        return responses[..., 1:]
