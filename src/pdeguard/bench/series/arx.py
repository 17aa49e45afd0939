"""The peer: an ARX model, fitted by least squares on one-step errors.

    y[t + 1] = c + Σ_{j < n} (A_j y[t − j] + B_j v[t − j]) + e[t + 1]

The inputs v are the controls, then the disturbances. The order n is the one that predicts the last fifth of
the logs best over the horizon, when fitted to the rest. The model is then fitted to all of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MOST_LAGS = 21
MOST_WINDOWS = 500  # on which an order is scored
SAMPLES = 4000  # rollouts of the residuals, for a margin

Series = tuple[np.ndarray, np.ndarray]  # y (steps + 1, k) and v (steps, m)


def series_of(runs: Mapping[str, Any]) -> list[Series]:
    """Each experiment of RUNS."""
    inputs = zip(*(runs[name] for name in ("control", "disturbance") if name in runs), strict=True)
    return [(y, np.hstack(v)) for y, v in zip(runs["state"], inputs, strict=True)]


def windows(series: list[Series], steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Every stretch of `steps` steps with no gap: y (windows, steps + 1, k) and v (windows, steps, m)."""
    ys, vs = [np.empty((0, steps + 1, series[0][0].shape[1]))], [np.empty((0, steps, series[0][1].shape[1]))]
    for y, v in series:
        if len(v) >= steps:
            ys.append(sliding_window_view(y, steps + 1, axis=0).swapaxes(1, 2))
            vs.append(sliding_window_view(v, steps, axis=0).swapaxes(1, 2))
    y, v = np.concatenate(ys), np.concatenate(vs)
    whole = np.isfinite(y).all((1, 2)) & np.isfinite(v).all((1, 2))
    return y[whole], v[whole]


def split(series: list[Series], share: float, overlap: int) -> tuple[list[Series], list[Series]]:
    """The first `share` of all steps, and the rest with `overlap` steps of history before it."""
    left, early, late = int(share * sum(len(v) for _, v in series)), [], []
    for y, v in series:
        if left > 0:
            early.append((y[: left + 1], v[:left]))
        if left < len(v):
            late.append((y[max(left - overlap, 0) :], v[max(left - overlap, 0) :]))
        left -= len(v)
    return early, late


@dataclass(frozen=True)
class ARX:
    order: int
    weights: np.ndarray  # (order · (k + m) + 1, k), the oldest lag first
    residuals: np.ndarray  # (rows, k)

    @classmethod
    def fit(cls, series: list[Series], order: int) -> "ARX":
        y, v = windows(series, order)
        regressors = _regressors(y[:, :-1], v)
        weights = np.linalg.lstsq(regressors, y[:, -1], rcond=None)[0]
        return cls(order, weights, y[:, -1] - regressors @ weights)

    @classmethod
    def select(cls, series: list[Series], history: int, horizon: int) -> "ARX":
        """The best model that needs at most `history` steps before the present one."""
        most = min(history + 1, MOST_LAGS)
        early, late = split(series, 0.8, most - 1)
        if not len(windows(late, most - 1 + horizon)[0]):  # then stretches need only end in the last fifth
            _, late = split(series, 0.8, most - 2 + horizon)
        while not len((stretches := windows(late, most - 1 + horizon))[0]) and horizon > 1:
            horizon //= 2  # short or broken logs hold no stretch as long as the horizon
        y, v = (values[:: 1 + len(values) // MOST_WINDOWS] for values in stretches)
        errors = [
            np.square(cls.fit(early, order).predict(y[:, :most], v) - y[:, most:]).mean()
            for order in range(1, most + 1)
        ]
        return cls.fit(series, 1 + int(np.nanargmin(errors)))

    def predict(self, past: np.ndarray, inputs: np.ndarray, errors: np.ndarray | None = None) -> np.ndarray:
        """y (cases, steps, k) after `past` (cases, history + 1, k), for v (cases, history + steps, m).

        `errors` (cases, steps, k) are the one-step errors e, which are otherwise 0.
        """
        now = past.shape[1]
        y = np.pad(past, [(0, 0), (0, inputs.shape[1] + 1 - now), (0, 0)])
        if errors is not None:
            y[:, now:] = errors
        for t in range(now, y.shape[1]):
            y[:, t] += _regressors(y[:, t - self.order : t], inputs[:, t - self.order : t]) @ self.weights
        return y[:, now:]

    def sample_errors(self, steps: int, count: int, random: np.random.Generator) -> np.ndarray:
        """Prediction errors (count, steps, k), from residuals drawn anew and rolled through the model."""
        k = self.residuals.shape[1]
        m = (len(self.weights) - 1) // self.order - k
        past, inputs = np.zeros((count, self.order, k)), np.zeros((count, self.order - 1 + steps, m))
        drawn = random.choice(self.residuals, (count, steps))
        return self.predict(past, inputs, drawn) - self.predict(past[:1], inputs[:1])


def margin(errors: np.ndarray, coverage: float) -> np.ndarray:
    """Q σ (steps, ...), which errors (count, steps, ...) stay under at every step with that chance."""
    deviation = errors.std(0)
    return np.quantile((errors / deviation).max(1), coverage, axis=0) * deviation


def _regressors(y: np.ndarray, v: np.ndarray) -> np.ndarray:
    lags = np.concatenate([y, v], 2)
    return np.hstack([lags.reshape(len(y), lags.shape[1] * lags.shape[2]), np.ones((len(y), 1))])
