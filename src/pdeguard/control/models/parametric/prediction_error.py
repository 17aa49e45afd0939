"""State-space models with an observer, by Levenberg-Marquardt on prediction errors (Ljung, 1999).

In each window the observer follows the readings, and then the model may run free. With e the weighted errors
and J their Jacobian, from forward sensitivities, a step lowers log eᵀe + θᵀ Λ θ by

    δ = (JᵀJ + eᵀe Λ + μ I)⁻¹ (Jᵀ e − eᵀe Λ θ).

The weight decay Λ is on the tanh units alone, so it draws a model toward a linear one with few bends.
A reading at its stop is censored: a prediction that lies past it has no error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from pdeguard.control.data.series import interpolated
from pdeguard.control.models.dynamics import BOUND
from pdeguard.control.models.folds import Folds
from pdeguard.control.models.parametric.kernels import VECTORISED, tanh
from pdeguard.control.models.parametric.state_space import StateSpace
from pdeguard.jit import compiled

Array = np.ndarray

FITTED_VALUES = 12_000  # predicted values in each step's batch
LONGEST_FOLLOWED = 200  # steps of a window, where the model never runs free
PATIENCE, MOST_STEPS = 8, 60  # with no gain out of fold, and in all
SLOPE_DECAY = 0.003  # beside that of a unit's effect, so that a sharp bend is cheap and a large one dear


@compiled(fastmath=VECTORISED)
def _residuals(
    parameters: tuple, z: Array, u: Array, followed: Array, stops: Array, weight: Array, size: int
) -> tuple[Array, Array]:
    """e (windows, steps, r) and, unless `size` is 0, J (windows, steps, r, size).

    u holds the delayed inputs.
    """
    weights, project, gain, opening = parameters
    (count, steps, m), (n, r), units = u.shape, gain.shape, len(project)
    width, regressors = weights.shape[1], n + m + 1
    at_project, at_gain, at_opening = weights.size, weights.size + project.size, size - (r + 1) * n
    e, jacobian = np.zeros((count, steps, r)), np.zeros((count, steps, r, size))
    features, x, slope, innovation = np.ones(width), np.empty(n), np.empty((n, n)), np.empty(r)
    before, after = np.zeros((n, size)), np.zeros((n, size))
    for w in range(count):
        for i in range(n):
            features[i] = opening[r, i]
            for j in range(r):
                features[i] += z[w, 0, j] * opening[j, i]
            for p in range(size):
                before[i, p] = 0.0
            for j in range(r + 1 if size else 0):
                before[i, at_opening + j * n + i] = z[w, 0, j] if j < r else 1.0
        for t in range(steps):
            for c in range(m):
                features[n + c] = u[w, t, c]
            for j in range(units):
                total = 0.0
                for f in range(regressors):
                    total += project[j, f] * features[f]
                features[regressors + j] = tanh(total)
            for i in range(n):
                total = 0.0
                for f in range(width):
                    total += weights[i, f] * features[f]
                x[i] = min(max(total, -BOUND), BOUND)
                for p in range(size):
                    after[i, p] = 0.0
                if not size or x[i] != total:
                    continue
                for f in range(width):
                    after[i, i * width + f] = features[f]
                for k in range(n):
                    slope[i, k] = weights[i, k]
                for j in range(units):
                    chain = weights[i, regressors + j] * (1 - features[regressors + j] ** 2)
                    for f in range(regressors):
                        after[i, at_project + j * regressors + f] = chain * features[f]
                    for k in range(n):
                        slope[i, k] += chain * project[j, k]
                for k in range(n):
                    for p in range(size):
                        after[i, p] += slope[i, k] * before[k, p]
            for j in range(r):
                innovation[j] = z[w, t + 1, j] - x[j]
                censored = innovation[j] > 0 and z[w, t + 1, j] <= stops[0, j]
                censored |= innovation[j] < 0 and z[w, t + 1, j] >= stops[1, j]
                if not (np.isnan(innovation[j]) or censored):
                    e[w, t, j] = weight[w, t, j] * innovation[j]
                    for p in range(size):
                        jacobian[w, t, j, p] = weight[w, t, j] * after[j, p]
            for i in range(n):
                features[i] = x[i]
                for p in range(size):
                    before[i, p] = after[i, p]
                for j in range(r if t < followed[w] else 0):
                    if not np.isnan(innovation[j]):
                        features[i] += gain[i, j] * innovation[j]
                        for p in range(size):
                            before[i, p] -= gain[i, j] * after[j, p]
                        if size:
                            before[i, at_gain + i * r + j] += innovation[j]
    return e, jacobian


@dataclass(frozen=True)
class Windows:
    """The windows that one member is fitted to."""

    z: Array
    u: Array
    followed: Array  # (windows,), the steps for which the observer sees the readings
    counted: Array  # (windows, steps, r), whether an error may be fitted to
    stops: Array  # see `Folds`

    @classmethod
    def of(
        cls, folds: Folds, delay: Array, one_step: bool, fold: int | None, values: int = FITTED_VALUES
    ) -> "Windows":
        """Unless the fit is of `one_step`, half the windows run free after the history, and the rest earlier
        or later.
        """
        random, length = (
            np.random.default_rng(1 + (-1 if fold is None else fold)),
            folds.history + folds.horizon,
        )
        steps = min(length, LONGEST_FOLLOWED) if one_step else length
        windows = np.flatnonzero(folds.fold != fold)
        # A series has a window at every row, and a few to each of their lengths say nearly as much.
        most = min(
            max(values // (steps * folds.z.shape[1]), 20),
            max((3 if one_step else 6) * len(folds.z) // steps, 20),
        )
        windows = windows[np.linspace(0, len(windows) - 1, min(most, len(windows))).astype(int)]
        z, v = folds.cut(windows)
        padded = np.pad(v, ((0, 0), (int(delay.max()), 0), (0, 0)))
        u = padded[:, delay.max() - delay + np.arange(steps)[:, None], np.arange(len(delay))]
        followed = np.full(len(z), steps if one_step else folds.history)
        if not one_step:
            followed[::2] = random.integers(max(folds.history, length // 2) + 1, size=len(followed[::2]))
        counted = ~np.isnan(z[:, 1 : steps + 1])
        if fold is not None:
            counted &= ~folds.excluded[fold][folds.rows(windows)[:, 1 : steps + 1], None]
        return cls(
            np.ascontiguousarray(z[:, : steps + 1]), np.ascontiguousarray(u), followed, counted, folds.stops
        )


class Descent:
    """One member's parameters on their way down."""

    def __init__(self, model: StateSpace, fitted: Windows, decay: float = 0.0) -> None:
        n = model.gain.shape[1]
        parts = model.weights[0], model.project[0], model.gain[0], model.opening[0, :, :n]
        self.model, self.fitted, self.shapes = model, fitted, [part.shape for part in parts]
        self.theta = np.concatenate([part.ravel() for part in parts])
        self.decay = np.zeros_like(self.theta)  # Λ's diagonal
        effects, slopes, _, _ = self._unpacked(self.decay)
        effects[:, slopes.shape[1] :], slopes[:, :-1] = decay, SLOPE_DECAY * decay
        self.damping, self.settled = 1e-2, False
        self.squares = np.square(self._errors(self.theta, fitted.counted * 1.0)[0])

    def step(self) -> None:
        """Errors are weighted by their usual size at that step of a window, never far above the median's."""
        variance = self.squares.sum(0) / self.fitted.counted.sum(0).clip(1)
        weight = self.fitted.counted / np.sqrt(variance + np.median(variance, 0) + 1e-14)
        e, jacobian = self._errors(self.theta, weight, len(self.theta))
        jacobian, decay = jacobian.reshape(e.size, -1), np.square(e).sum() * self.decay
        loss = np.square(e).sum() + decay @ self.theta**2
        curvature, slope = jacobian.T @ jacobian, jacobian.T @ e.ravel() - decay * self.theta
        typical = np.square(weight).sum()
        for _ in range(8):
            theta = self.theta + np.linalg.solve(curvature + np.diag(decay + self.damping * typical), slope)
            e = self._errors(theta, weight)[0]
            if (lower := np.square(e).sum() + decay @ theta**2) < loss:
                self.theta, self.squares = theta, np.square(e / np.where(weight > 0, weight, 1))
                self.settled = lower > (1 - 1e-4) * loss and self.damping < 1e-4
                self.damping = max(self.damping / 4, 1e-12)
                return
            self.damping *= 5
        self.settled = True

    def information(self) -> float:
        """The Bayesian information criterion, on a window's later half, once the observer has settled."""
        counted = self.fitted.counted[:, self.squares.shape[1] // 2 :].sum((0, 1)).clip(1)
        variance = self.squares[:, self.squares.shape[1] // 2 :].sum((0, 1)) / counted + 1e-13
        n, r = self.model.gain.shape[1:]
        return float(counted @ np.log(variance) + n * (2 * r + len(self.model.delay)) * np.log(counted.sum()))

    def result(self) -> StateSpace:
        weights, project, gain, opening = self._unpacked(self.theta)
        opening = np.pad(opening, ((0, 0), (0, int(self.model.delay.max()) * len(self.model.delay))))
        return replace(
            self.model, weights=weights[None], project=project[None], gain=gain[None], opening=opening[None]
        )

    def _unpacked(self, theta: Array) -> tuple:
        ends = np.cumsum([0, *(rows * columns for rows, columns in self.shapes)])
        return tuple(
            theta[start:end].reshape(shape)
            for start, end, shape in zip(ends, ends[1:], self.shapes, strict=False)
        )

    def _errors(self, theta: Array, weight: Array, size: int = 0) -> tuple[Array, Array]:
        return _residuals(
            self._unpacked(theta),
            self.fitted.z,
            self.fitted.u,
            self.fitted.followed,
            self.fitted.stops,
            weight,
            size,
        )


def filter_start(folds: Folds, delay: Array, hidden: int) -> StateSpace:
    """A linear model to start from, whose observer is stable whatever the logs.

    Each hidden state is a low-pass filter of the readings and inputs, with its own time constant, mixed so as
    to predict best. Least squares gives the rest.
    """
    fitted, r = Windows.of(folds, delay, True, None, 4 * FITTED_VALUES), folds.z.shape[1]
    z = interpolated(torch.from_numpy(fitted.z)).numpy()
    signals, first = np.concatenate([z[:, :-1], fitted.u], 2), z.shape[1] // 4
    poles = np.exp(-1 / np.geomspace(0.5, folds.horizon, hidden + 2)[1:-1])
    filtered = np.empty((*signals.shape[:2], hidden, signals.shape[2]))
    filtered[:, 0] = signals[:, 0, None]
    for t in range(1, signals.shape[1]):
        filtered[:, t] = poles[:, None] * filtered[:, t - 1] + (1 - poles[:, None]) * signals[:, t - 1, None]
    now, past, following = (
        part.reshape(len(z) * (signals.shape[1] - first), -1)
        for part in (signals[:, first:], filtered[:, first:], z[:, first + 1 :])
    )
    ones, width = np.ones((len(now), 1)), now.shape[1]
    effects = _solve(np.c_[past, now, ones], following)[: hidden * width].reshape(hidden, width, r)
    mixes = np.linalg.svd(effects)[0][:, :, 0]
    x = np.einsum("nhw,hw->nh", past.reshape(len(now), hidden, width), mixes)
    scale = 1 / (np.sqrt(r) * x.std(0) + 1e-9)
    x, feeds = x * scale, mixes * (scale * (1 - poles))[:, None]
    weights = np.r_[
        _solve(np.c_[now[:, :r], x, now[:, r:], ones], following).T,
        np.c_[feeds[:, :r], np.diag(poles), feeds[:, r:], np.zeros(hidden)],
    ]
    opening = _solve(np.c_[now[:, :r], ones], np.c_[now[:, :r], x])
    parts = weights, np.zeros((0, weights.shape[1])), np.eye(r + hidden, r), opening
    return StateSpace(*(part[None] for part in parts), np.zeros((0, 3), int), delay, 1, 1, smooth=False)  # type: ignore[call-arg,arg-type,misc]


def with_units(model: StateSpace, folds: Folds, units: int, random: np.random.Generator) -> StateSpace:
    """A single linear model, with tanh units that add nothing yet. Each bends somewhere within the logs."""
    windows = folds.spaced(200)
    z, v = folds.cut(windows)
    steps = max(folds.history, z.shape[1] // 2)
    x = model.observe(z[:, : steps + 1], v[:, :steps], 0 * windows, np.arange(len(z)))[1][
        :, : model.gain.shape[1]
    ]
    points = np.c_[x, v[:, -1]]
    # Half the units start on one variable, as saturations and valves' curves do.
    slope = random.normal(size=(units, points.shape[1]))
    slope[::2] *= np.where(random.random(slope[::2].shape).argsort(1) == 0, 1, 0.1)
    slope /= points.std(0) + 1e-6
    slope /= (points @ slope.T).std(0)[:, None] + 1e-6
    bias = -(slope * points[random.integers(len(points), size=units)]).sum(1)
    terms = np.pad(np.arange(1, units + 1)[:, None], ((0, 0), (2, 0)))
    weights = np.pad(model.weights, ((0, 0), (0, 0), (0, units)))
    return replace(
        model, weights=weights, project=np.c_[slope, bias][None], terms=terms, smooth=True
    ).bounded(folds)


def cross_validated(
    starts: list[StateSpace],
    folds: Folds,
    one_step: bool,
    score: Callable[[StateSpace], float],
    proceed: Callable[[], bool],
    decay: float = 0.0,
) -> StateSpace:
    """Fit a member for each fold, in step, and stop them all where their `score` out of fold is least."""
    descents = [
        Descent(start, Windows.of(folds, start.delay, one_step, fold), decay)
        for fold, start in enumerate(starts)
    ]

    def joined() -> StateSpace:
        results = [descent.result() for descent in descents]
        names = ("weights", "project", "gain", "opening")
        members: dict = {name: np.concatenate([getattr(one, name) for one in results]) for name in names}
        return replace(results[0], **members)

    best, least, waited = joined(), np.inf, 0
    for _ in range(MOST_STEPS):
        moving = [descent for descent in descents if waited < PATIENCE and not descent.settled and proceed()]
        if not moving:
            break
        for descent in moving:
            descent.step()
        error = score(model := joined())
        # A gain under 0.2% is kept, but is too small to earn more steps.
        waited = 0 if error < 0.998 * least else waited + 1
        if error < least:
            best, least = model, error
    return best


def _solve(inputs: Array, targets: Array) -> Array:
    gram = inputs.T @ inputs
    return np.linalg.solve(gram + (1e-8 * np.trace(gram) + 1e-20) * np.eye(len(gram)), inputs.T @ targets)
