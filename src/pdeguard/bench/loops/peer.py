"""The peer: a polynomial fitted to the logs by least squares, under MPC.

    s[t + 1] = s[t] + W φ(s[t − h .. t], u[t − h .. t]) + d,    d ← d + 0.2 (s[t + 1] − its prediction)

s holds the readings' principal components, and φ all their monomials up to the scenario's degree. The offset
d takes up lasting upsets. Plans back off from each limit by the 99% quantile of the one-step error.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from pdeguard.bench.loops.environment import Environment, Policy, Scenario
from pdeguard.bench.loops.mpc import MPC, Stepwise
from pdeguard.bench.series.arx import series_of, windows
from pdeguard.io.arrays import Arrays

OFFSET_GAIN, QUANTILE = 0.2, 0.99
LEFT_OUT = 3e-3  # the share of the scaled readings' variance that the components may leave out
REACH = 1.2  # a polynomial's scores are held within this many times the logs', or it would blow up
RIDGES = 10.0 ** np.arange(-10, 0)  # for each row; generalised cross-validation chooses one


@dataclass(frozen=True)
class Components:
    """Readings as principal components, and controls on a scale of ±1."""

    mean: np.ndarray
    to_scores: np.ndarray
    to_readings: np.ndarray
    ranges: np.ndarray

    @classmethod
    def fit(cls, readings: np.ndarray, scenario: Scenario) -> "Components":
        mean, spread = readings.mean(0), readings.std(0)
        _, values, axes = np.linalg.svd((readings - mean) / spread, full_matrices=False)
        axes = axes[: 1 + np.searchsorted(np.cumsum(values**2), (1 - LEFT_OUT) * np.sum(values**2))]
        size = values[0] / np.sqrt(len(readings))
        return cls(mean, (axes / spread).T / size, size * axes * spread, scenario.ranges)

    def scores(self, readings: np.ndarray) -> np.ndarray:
        return (readings - self.mean) @ self.to_scores

    def scaled(self, control: np.ndarray) -> np.ndarray:
        low, high = self.ranges
        return (2 * control - low - high) / (high - low)


class Peer:
    """Its state z is the past (scores, control) pairs, the oldest first, and then the present scores."""

    def __init__(self, scenario: Scenario, runs: Arrays) -> None:
        self.scenario, state = scenario, runs["state"]
        self.components = Components.fit(state.reshape(-1, state.shape[-1]), scenario)
        y, u = windows(series_of(runs), scenario.history + 1)
        inputs = np.concatenate([self.components.scores(y[:, :-1]), self.components.scaled(u)], 2).reshape(
            len(y), -1
        )
        self.factors = np.transpose(
            list(combinations_with_replacement(range(inputs.shape[1] + 1), scenario.degree))
        )
        features = self._features(inputs)
        now, following = self.components.scores(y[:, -2]), self.components.scores(y[:, -1])
        self.weights = _ridge_regression(features, following - now)
        self.reach = REACH * abs(following).max(0) if scenario.degree > 1 else np.inf
        errors = self._read(now + features @ self.weights) - y[:, -1]
        self.back_off = np.quantile(abs(errors[:, scenario.watched]), QUANTILE, axis=0)

    def policy(self, environment: Environment, case: Arrays) -> Policy:
        components, rank = self.components, self.weights.shape[1]
        search = MPC(self.scenario, environment.idle, self.back_off)
        offset, past, z = np.zeros(rank), np.zeros(0), None
        if self.scenario.history:
            past = np.hstack(
                [components.scores(case["history_state"]), components.scaled(case["history_control"])]
            )

        def step(z: np.ndarray, control: np.ndarray) -> np.ndarray:
            inputs = np.concatenate([z, components.scaled(control)], 1)
            following = z[:, -rank:] + self._features(inputs) @ self.weights + offset
            following = np.minimum(np.maximum(following, -self.reach), self.reach)
            return np.concatenate([inputs[:, rank + control.shape[1] :], following], 1)

        def act(reading: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, bool]:
            nonlocal past, offset, z
            scores = components.scores(reading)
            if z is not None:
                past, expected = np.split(step(z[None], environment.applied[None])[0], [-rank])
                offset = offset + OFFSET_GAIN * (scores - expected)
            z = np.r_[past.ravel(), scores]
            return search(Stepwise(step, self._read), z, target), True

        return act

    def _features(self, inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([inputs.T, np.ones((1, len(inputs)))])[self.factors].prod(0).T

    def _read(self, z: np.ndarray) -> np.ndarray:
        return (
            z[..., -len(self.components.to_readings) :] @ self.components.to_readings + self.components.mean
        )


def _ridge_regression(features: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    left, values, right = np.linalg.svd(features, full_matrices=False)
    projected, rows = left.T @ wanted, len(features)
    outside = np.square(wanted - left @ projected).sum()
    kept = values**2 / (values**2 + rows * RIDGES[:, None])
    scores = (outside + (1 - kept) ** 2 @ np.square(projected).sum(1)) / (rows - kept.sum(1)) ** 2
    return right.T @ (projected * (values / (values**2 + rows * RIDGES[scores.argmin()]))[:, None])
