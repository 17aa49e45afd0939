"""The loops of `StateSpace`: a rollout, its Jacobian, and the gradient of a function of it.

A model is the tuple (weights, project, gain, terms, delay, lags, taps, smooth, bounds); see `state_space.py`.
Its state holds the last `lags` rows of x and the inputs that it has yet to forget, each oldest first.
"""

import numpy as np

from pdeguard.jit import compiled

VECTORISED = {"reassoc", "contract"}  # sums may be reordered, and NaN keeps its meaning

Array = np.ndarray


@compiled(inline="always")
def tanh(x: float) -> float:
    """Three times as quick as the C library's."""
    return 1 - 2 / (np.exp(min(2 * x, 700.0)) + 1)


@compiled(inline="always")
def _slope(a: float, smooth: bool) -> float:
    """Of a unit, from its value."""
    return 1 - a * a if smooth else 1.0 * (abs(a) < 1)


@compiled(fastmath=VECTORISED)
def _roll(
    model: tuple,
    member: int,
    state: Array,
    v: Array,
    z: Array,
    push: Array,
    out: Array,
    slopes: Array,
    units_at: Array,
) -> None:
    """Step `state` in place, observing the readings z for as long as there are any, and then adding `push`.

    `out` gets the predictions. Unless empty, `slopes` gets ∂x⁻ / ∂ξ and `units_at` (1, a) at each step.
    """
    all_weights, all_project, all_gain, terms, delay, lags, taps, smooth, bounds = model
    weights, project, gain = all_weights[member], all_project[member], all_gain[member]
    (n, r), (steps, m), units = gain.shape, v.shape, len(project)
    size, kept = lags * n + taps * m, (len(state) - lags * n) // m
    x, inputs = np.empty((lags + steps) * n), np.empty((kept + steps) * m)
    features, a, e = np.ones(weights.shape[1]), np.ones(units + 1), np.empty(r)
    inner, products = np.empty((units + 1, n)), np.empty((len(terms) if len(slopes) else 0, n))
    for p in range(len(products)):
        for i in range(n):
            products[p, i] = weights[i, size + 1 + p]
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
            x[new + i] = min(max(total, bounds[0, i]), bounds[1, i])
        for i in range(r):
            if t < len(z):
                out[t, i], e[i] = x[new + i], 0.0 if np.isnan(z[t, i]) else z[t, i] - x[new + i]
            else:
                e[i] = push[t % len(push), i]
                out[t, i] = x[new + i] + e[i]
        for i in range(n):
            for j in range(r):
                x[new + i] += gain[i, j] * e[j]
        for j in range(units + 1 if len(units_at) else 0):
            units_at[t, j] = a[j]
        if not len(slopes):
            continue
        inner[:] = 0.0  # ∂x' / ∂a
        for p in range(len(terms)):
            for place in range(3):
                if terms[p, place]:
                    others = a[terms[p, (place + 1) % 3]] * a[terms[p, (place + 2) % 3]]
                    for i in range(n):
                        inner[terms[p, place], i] += others * products[p, i]
        for i in range(n):
            for f in range(size):
                slopes[t, i, f] = weights[i, f]
            for j in range(units):
                chain = inner[j + 1, i] * _slope(a[j + 1], smooth)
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
    no_units = np.empty((0, 0))
    for p in range(len(paths)):
        _roll(
            model,
            paths[p, 0],
            states[p],
            v[paths[p, 1]],
            z[paths[p, 2]],
            push[paths[p, 3]],
            out[p],
            unwanted,
            no_units,
        )
    return out


@compiled
def observed(
    model: tuple, opening: Array, z: Array, v: Array, member: Array, case: Array
) -> tuple[Array, Array]:
    """See `StateSpace.observe`."""
    r, size = z.shape[2], opening.shape[2]
    out, states = np.empty((len(case), v.shape[1], r)), np.empty((len(case), size))
    still, unwanted, no_units = np.zeros((1, r)), np.empty((0, 0, 0)), np.empty((0, 0))
    for p in range(len(case)):
        for j in range(size):
            states[p, j] = opening[member[p], r, j]
            for i in range(r):
                states[p, j] += z[case[p], 0, i] * opening[member[p], i, j]
        _roll(model, member[p], states[p], v[case[p]], z[case[p], 1:], still, out[p], unwanted, no_units)
    return out, states


@compiled
def _slopes(model: tuple, member: int, state: Array, v: Array, z: Array, push: Array) -> tuple[Array, Array]:
    """The predictions and the slopes along one path."""
    (_, n, r), (steps, m) = model[2].shape, v.shape
    out, slopes = np.empty((steps, r)), np.empty((steps, n, model[5] * n + model[6] * m))
    _roll(model, member, state.copy(), v, z, push, out, slopes, np.empty((0, 0)))
    return out, slopes


@compiled(fastmath=VECTORISED)
def linearised(
    model: tuple,
    states: Array,
    v: Array,
    nominal: Array,
    push: Array,
    directions: Array,
    hold: int,
    share: float,
    total: Array,
) -> None:
    """Add a share of the members' mean (z, ∂z / ∂w) to `total`, by forward sensitivities; see
    `Dynamics.linearised`.

    The observer follows the `nominal` readings, and the effect of doing so is then taken out to first order.
    """
    delay, lags, taps, (steps, r, _), (q, m) = model[4], model[5], model[6], total.shape, directions.shape
    for member in range(len(states)):
        (out, slopes), gain = _slopes(model, member, states[member], v, nominal, push), model[2][member]
        n = len(gain)
        result = np.zeros((steps, n, total.shape[2]))  # the first column is the departure from the path
        for t in range(steps):
            used = 1 + (t // hold + 1) * q
            for i in range(n):
                for j in range(min(lags, t)):
                    for k in range(n):
                        slope = slopes[t, i, j * n + k]
                        for w in range(used):
                            result[t, i, w] += slope * result[t - 1 - j, k, w]
                for c in range(m):
                    for j in range(min(taps, t + 1 - delay[c])):
                        first, slope = 1 + (t - delay[c] - j) // hold * q, slopes[t, i, lags * n + j * m + c]
                        for w in range(q):
                            result[t, i, first + w] += slope * directions[w, c]
            for i in range(r):
                for w in range(used):
                    total[t, i, w] += share / len(states) * result[t, i, w]
                total[t, i, 0] += (
                    share / len(states) * (out[t, i] + (push[0, i] if t < len(nominal) else 0.0))
                )
            for j in range(r if t < len(nominal) else 0):
                for i in range(n):
                    result[t, i, 0] += gain[i, j] * (push[0, j] - nominal[t, j] + out[t, j])


@compiled(fastmath=VECTORISED)
def gradient(model: tuple, paths: Array, states: Array, v: Array, push: Array, cotangent: Array) -> Array:
    """∂(Σ cotangent · rollouts) / ∂v, by the adjoint recursion."""
    weights, project, gain, terms, delay, lags, taps, smooth, _ = model
    (_, steps, r), m, n, units = cotangent.shape, v.shape[2], gain.shape[1], project.shape[1]
    size, result, out, a = (
        lags * n + taps * m,
        np.zeros(v.shape),
        np.empty((steps, r)),
        np.empty((steps, units + 1)),
    )
    for p in range(len(paths)):
        member, case, adjoint = paths[p, 0], paths[p, 1], np.zeros((steps, n))
        _roll(
            model,
            member,
            states[p].copy(),
            v[case],
            np.empty((0, r)),
            push[paths[p, 3]],
            out,
            np.empty((0, 0, 0)),
            a,
        )
        for t in range(steps - 1, -1, -1):
            features, inner = np.zeros(weights.shape[2]), np.zeros(units + 1)
            for i in range(n):
                weight = adjoint[t, i] + (cotangent[p, t, i] if i < r else 0.0)
                for f in range(len(features)):
                    features[f] += weight * weights[member, i, f]
            for q in range(len(terms)):
                for place in range(3):
                    others = a[t, terms[q, (place + 1) % 3]] * a[t, terms[q, (place + 2) % 3]]
                    inner[terms[q, place]] += features[size + 1 + q] * others
            for j in range(units):
                chain = inner[j + 1] * _slope(a[t, j + 1], smooth)
                for f in range(size):
                    features[f] += chain * project[member, j, f]
            for j in range(min(lags, t)):
                for i in range(n):
                    adjoint[t - 1 - j, i] += features[j * n + i]
            for c in range(m):
                for j in range(min(taps, t + 1 - delay[c])):
                    result[case, t - delay[c] - j, c] += features[lags * n + j * m + c]
    return result
