"""The loops of `StateSpace`: a rollout, its Jacobian, and the gradient of a function of it.

A model is the tuple (weights, project, gain, terms, delay, lags, taps, smooth); see `state_space.py`.
Its state holds the last `lags` rows of x and the inputs that it has yet to forget, each oldest first.
"""

import numpy as np

from pdeguard.control.models.dynamics import BOUND
from pdeguard.jit import compiled

VECTORISED = {"reassoc", "contract"}  # sums may be reordered, and NaN keeps its meaning

Array = np.ndarray


@compiled(inline="always")
def tanh(x: float) -> float:
    """Three times as quick as the C library's."""
    return 1 - 2 / (np.exp(min(2 * x, 700.0)) + 1)


@compiled(fastmath=VECTORISED)
def _roll(
    model: tuple, member: int, state: Array, v: Array, z: Array, push: Array, out: Array, slopes: Array
) -> None:
    """Step `state` in place, observing the readings z for as long as there are any, and then adding `push`.

    `out` gets the predictions, and `slopes`, unless it is empty, ∂x' / ∂ξ at each step.
    """
    all_weights, all_project, all_gain, terms, delay, lags, taps, smooth = model
    weights, project, gain = all_weights[member], all_project[member], all_gain[member]
    (n, r), (steps, m), units = gain.shape, v.shape, len(project)
    size, kept = lags * n + taps * m, (len(state) - lags * n) // m
    x, inputs = np.empty((lags + steps) * n), np.empty((kept + steps) * m)
    features, a, e, inner = np.ones(weights.shape[1]), np.ones(units + 1), np.empty(r), np.empty(units + 1)
    for i in range(lags * n):
        x[i] = state[i]
    for i in range(kept * m):
        inputs[i] = state[lags * n + i]
    for t in range(steps):
        for c in range(m):
            inputs[(kept + t) * m + c] = v[t, c]
            for j in range(taps):
                features[lags * n + j * m + c] = inputs[(kept + t - delay[c] - j) * m + c]
        for j in range(lags):
            for i in range(n):
                features[j * n + i] = x[(lags - 1 + t - j) * n + i]
        for j in range(units):
            total = 0.0
            for f in range(size + 1):
                total += project[j, f] * features[f]
            a[j + 1] = tanh(total) if smooth else min(max(total, -1.0), 1.0)
        for p in range(len(terms)):
            features[size + 1 + p] = a[terms[p, 0]] * a[terms[p, 1]] * a[terms[p, 2]]
        new = (lags + t) * n
        for i in range(n):
            total = 0.0
            for f in range(len(features)):
                total += weights[i, f] * features[f]
            x[new + i] = min(max(total, -BOUND), BOUND)
        for i in range(r):
            if t < len(z):
                out[t, i], e[i] = x[new + i], 0.0 if np.isnan(z[t, i]) else z[t, i] - x[new + i]
            else:
                e[i] = push[t % len(push), i]
                out[t, i] = x[new + i] + e[i]
        for i in range(n):
            for j in range(r):
                x[new + i] += gain[i, j] * e[j]
        for i in range(n if len(slopes) else 0):
            for j in range(units + 1):
                inner[j] = 0.0
            for p in range(len(terms)):
                first, second, third, weight = terms[p, 0], terms[p, 1], terms[p, 2], weights[i, size + 1 + p]
                inner[first] += weight * a[second] * a[third]
                inner[second] += weight * a[first] * a[third]
                inner[third] += weight * a[first] * a[second]
            for f in range(size):
                slopes[t, i, f] = weights[i, f]
            for j in range(units):
                chain = inner[j + 1] * (1 - a[j + 1] ** 2 if smooth else 1.0 * (abs(a[j + 1]) < 1))
                for f in range(size):
                    slopes[t, i, f] += chain * project[j, f]
    for i in range(lags * n):
        state[i] = x[steps * n + i]
    for i in range(kept * m):
        state[lags * n + i] = inputs[steps * m + i]


@compiled
def rollouts(model: tuple, paths: Array, states: Array, v: Array, z: Array, push: Array) -> Array:
    """Predictions (paths, steps, r). A path names its member, and its rows of v, z and `push`.

    `states` (paths, size) is left as it is after the last step.
    """
    out, unwanted = np.empty((len(paths), v.shape[1], push.shape[2])), np.empty((0, 0, 0))
    for p in range(len(paths)):
        _roll(
            model, paths[p, 0], states[p], v[paths[p, 1]], z[paths[p, 2]], push[paths[p, 3]], out[p], unwanted
        )
    return out


@compiled
def _slopes(model: tuple, member: int, state: Array, v: Array, push: Array) -> Array:
    (_, n, r), (steps, m) = model[2].shape, v.shape
    slopes = np.empty((steps, n, model[5] * n + model[6] * m))
    _roll(model, member, state.copy(), v, np.empty((0, r)), push, np.empty((steps, r)), slopes)
    return slopes


@compiled(fastmath=VECTORISED)
def jacobian(
    model: tuple, member: int, state: Array, v: Array, push: Array, directions: Array, hold: int
) -> Array:
    """∂x / ∂w (steps, n, moves · q) by forward sensitivities; see `Dynamics.jacobian`."""
    slopes, delay, lags, taps = _slopes(model, member, state, v, push), model[4], model[5], model[6]
    (steps, n, _), (q, m) = slopes.shape, directions.shape
    result = np.zeros((steps, n, steps // hold * q))
    for t in range(steps):
        for i in range(n):
            for j in range(min(lags, t)):
                for k in range(n):
                    slope = slopes[t, i, j * n + k]
                    for w in range((t // hold + 1) * q):
                        result[t, i, w] += slope * result[t - 1 - j, k, w]
            for c in range(m):
                for j in range(min(taps, t + 1 - delay[c])):
                    for w in range(q):
                        result[t, i, (t - delay[c] - j) // hold * q + w] += (
                            slopes[t, i, lags * n + j * m + c] * directions[w, c]
                        )
    return result


@compiled(fastmath=VECTORISED)
def gradient(model: tuple, paths: Array, states: Array, v: Array, push: Array, cotangent: Array) -> Array:
    """∂(Σ cotangent · rollouts) / ∂v, by the adjoint recursion."""
    delay, lags, taps, n = model[4], model[5], model[6], model[2].shape[1]
    (_, steps, r), m, result = cotangent.shape, v.shape[2], np.zeros(v.shape)
    for p in range(len(paths)):
        case = paths[p, 1]
        slopes, adjoint = (
            _slopes(model, paths[p, 0], states[p], v[case], push[paths[p, 3]]),
            np.zeros((steps, n)),
        )
        for t in range(steps - 1, -1, -1):
            for i in range(n):
                weight = adjoint[t, i] + (cotangent[p, t, i] if i < r else 0.0)
                for j in range(min(lags, t)):
                    for k in range(n):
                        adjoint[t - 1 - j, k] += weight * slopes[t, i, j * n + k]
                for c in range(m):
                    for j in range(min(taps, t + 1 - delay[c])):
                        result[case, t - delay[c] - j, c] += weight * slopes[t, i, lags * n + j * m + c]
    return result
