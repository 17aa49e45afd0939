"""ARX and polynomial ARX, by least squares on one-step errors, which feedback does not bias.

Each member solves (ΦᵀΦ + Λ) θ = Φᵀ Δz on the rows outside its fold, for the change Δz in the readings.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from math import comb

import numpy as np
from scipy.linalg import block_diag

from pdeguard.control.models.folds import FOLDS, Folds
from pdeguard.control.models.parametric.state_space import StateSpace

Array = np.ndarray

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 21, 32, 48, 64, 96, 128)  # the error out of fold chooses
MOST_REGRESSORS, MOST_PRODUCTS = 200, 600  # past these a fit takes seconds, and a plan is slow
WORK = 2e9  # rows × regressors², which bounds the time of one fit to a fraction of a second
JITTER = 1e-13  # beside a code's variance of 1, and below single precision's rounding of it
PRIOR = 3.0  # a coefficient's standard deviation, which matters only where the logs leave it open
RIDGES = 30.0 ** np.arange(-8, 1)  # of the products, from none to all but removing them
BOX = 1.25  # products stop growing this far past the logs


@dataclass(frozen=True)
class Regression:
    """Logs to regress on, with a stand-in for each missing reading."""

    folds: Folds
    z: Array

    @classmethod
    def of(cls, folds: Folds, delay: Array) -> "Regression":
        """A missing reading becomes its one-step prediction, as the observer makes it."""
        regression = cls(folds, folds.held)
        for _ in range(3 if (missing := np.isnan(folds.z)).any() else 0):
            lags = max(lags for lags in regression.orders(delay) if lags <= 8)
            model, z = regression.arx(lags, lags, delay), folds.z[None].copy()
            z[0, folds.age == 0] = folds.held[folds.age == 0]
            first = np.zeros(1, int)
            predicted = np.r_[z[0, :1], model.observe(z, folds.v[None, :-1], first, first)[0][0]]
            usable = missing & (folds.age >= lags)[:, None]
            regression = cls(folds, np.where(usable, predicted.clip(*folds.range), folds.held))
        return regression

    def orders(self, delay: Array, lags: int | None = None) -> list[int]:
        """The numbers of taps that the history allows and the logs determine. `lags` defaults to as many."""
        r, m, rows = self.z.shape[1], len(delay), int((self.folds.age > 0).sum())
        longest = self.folds.longest + 1 - int(delay.max())
        fitting = (
            taps
            for taps in sorted({*ORDERS, min(longest, ORDERS[-1])})
            if 1 < taps <= longest and (lags or taps) * r + taps * m <= min(MOST_REGRESSORS, rows / 5)
        )
        return [1, *fitting]

    def design(self, lags: int, taps: int, delay: Array, width: int = 0) -> tuple[Array, Array]:
        """Rows of the logs, and their (ξ, 1). `width` more regressors are to come."""
        folds, size = self.folds, lags * self.z.shape[1] + taps * len(delay)
        most = int(np.clip(WORK / (size + width) ** 2, 4000, 40_000))
        rows = folds.transitions(max(lags, int(delay.max()) + taps) - 1, most)
        inputs = folds.v[rows[:, None, None] - np.arange(taps)[:, None] - delay, np.arange(len(delay))]
        return rows, np.c_[
            folds.lagged(self.z, rows, lags), inputs.reshape(len(rows), -1), np.ones(len(rows))
        ]

    def arx(self, lags: int, taps: int, delay: Array, differenced: bool = False) -> StateSpace:
        """A `differenced` one regresses on changes alone, and so follows an offset that it has never seen."""
        rows, features = self.design(lags, taps, delay)
        basis = np.eye(features.shape[1])
        if differenced:
            parts = ((lags, self.z.shape[1]), (taps, len(delay)))
            changes = (np.kron(-np.diff(np.eye(count)), np.eye(size)) for count, size in parts)
            basis = np.pad(block_diag(*changes), ((0, 1), (0, 0)))
        gram, moment = self._normal_equations(rows, features @ basis if differenced else features)[:2]
        identity = np.eye(basis.shape[1])
        solution = np.linalg.solve(gram + JITTER * len(rows) * identity, moment)
        noise = np.square(self.z[rows + 1] - self.z[rows] - features @ (basis @ solution.mean(0))).mean()
        solution = np.linalg.solve(gram + (JITTER * len(rows) + noise / PRIOR**2) * identity, moment)
        return self._model(
            basis @ solution, np.zeros((0, len(basis))), np.zeros((0, 3), int), lags, taps, delay
        )

    def polynomial(
        self,
        lags: int,
        taps: int,
        delay: Array,
        degree: int,
        depth: int,
        least: float = 0.0,
        graded: bool = False,
    ) -> StateSpace | None:
        """ARX, and products of the leading principal components of its newest `depth` readings and inputs.

        Directions with less than the `least` variance are shrunk away. Those of a field follow from its large
        ones, and a model that leans on them is unstable.

        There may be room for all the products of only a few components. A `graded` model takes the largest
        products of them all instead, and an input is as large as its effect on the readings in one step.
        """
        r, m = self.z.shape[1], len(delay)
        newest = np.r_[np.arange(min(depth, lags) * r), lags * r + np.arange(min(depth, taps) * m)]
        room = min(MOST_PRODUCTS, (self.folds.age > 0).sum() // 2)
        count = max(h for h in range(len(newest) + 1) if comb(h + degree, degree) - h - 1 <= room)
        rows, features = self.design(lags, taps, delay, comb(count + degree, degree))
        weight = np.ones(features.shape[1])
        if graded:
            effects = self.arx(lags, taps, delay).weights.mean(0)[:, lags * r :]
            count, weight[lags * r :] = len(newest), np.linalg.norm(effects, axis=0)
        centre, weight = features[:, newest].mean(0), weight[newest]
        variance, axes = np.linalg.eigh(np.atleast_2d(np.cov((weight * features[:, newest]).T)))
        axes = weight[:, None] * axes[:, ::-1][:, : min(count, (variance > max(least, 1e-9)).sum())]
        if not axes.size:
            return None
        scores = (features[:, newest] - centre) @ axes
        extent = BOX * np.abs(scores).max(0)
        project = np.zeros((len(extent), features.shape[1]))
        project[:, newest], project[:, -1] = (axes / extent).T, -centre @ axes / extent
        terms = np.array([t for t in combinations_with_replacement(range(len(extent) + 1), degree) if t[-2]])
        largest = np.sort(np.argsort(-np.r_[1, scores.std(0)][terms].prod(1))[:room])
        terms = np.pad(terms[largest], ((0, 0), (3 - degree, 0)))
        a, linear = np.c_[np.ones(len(rows)), scores / extent], features.shape[1] - 1
        # The ridge is the same for all products of the unscaled components, so small ones count for little.
        penalty = np.r_[np.zeros(features.shape[1]), np.r_[1, extent][terms].prod(1) ** -2.0]
        features = np.c_[features, a[:, terms[:, 0]] * a[:, terms[:, 1]] * a[:, terms[:, 2]]]
        gram, moment, left_gram, left_moment = self._normal_equations(rows, features)
        gram[:, np.arange(linear), np.arange(linear)] += len(rows) * least / 10
        moment[:, np.arange(r), np.arange(r)] -= len(rows) * least / 10  # toward z′ = 0, and not Δz = 0
        ridges = (len(rows) * np.diag(JITTER + ridge * penalty) for ridge in RIDGES)
        return self._model(
            _best_ridge(gram, moment, left_gram, left_moment, ridges), project, terms, lags, taps, delay
        )

    def dead_time(self, lags: int, taps: int, known: Array) -> Array:
        """For each input, the steps before its first coefficient in an ARX model that is more than noise.

        The taps of a smooth input stand in for each other, so the later ones must matter in their own right.
        """
        rows, features = self.design(lags, taps, known)
        inverse = np.linalg.inv(features.T @ features + JITTER * len(rows) * np.eye(features.shape[1]))
        solution = inverse @ (features.T @ self.z[rows + 1])
        noise = np.square(self.z[rows + 1] - features @ solution).mean(0) + JITTER
        r, m = self.z.shape[1], len(known)

        def matters(c: int, first: int, end: int) -> bool:
            """Wald's test of some of an input's taps, at about four standard deviations."""
            which, freedom = lags * r + c + m * np.arange(first, end), (end - first) * r
            wald = solution[which] * np.linalg.solve(inverse[np.ix_(which, which)], solution[which]) / noise
            return bool(wald.sum() > freedom + 4 * np.sqrt(2 * freedom) + 4)

        def delay(c: int) -> int:
            idle = next((count for count in range(taps) if matters(c, 0, count + 1)), 0)
            return next((count for count in range(idle, 0, -1) if matters(c, count, taps)), 0)

        return known + [delay(c) for c in range(m)]

    def posterior_draws(self, lags: int, taps: int, delay: Array, count: int, scale: float) -> StateSpace:
        """An ARX model and `count` others, `scale` times as far from it as draws from its posterior are.

        Coefficients that the logs leave open stay as uncertain as their prior.
        """
        rows, features = self.design(lags, taps, delay)
        change = self.z[rows + 1] - self.z[rows]
        variance, axes = np.linalg.eigh(features.T @ features)
        variance = variance.clip(0)[:, None] + JITTER * len(rows)
        solution = axes @ (axes.T @ (features.T @ change) / variance)
        noise = np.square(change - features @ solution).mean(0) + JITTER
        solution = axes @ (axes.T @ (features.T @ change) / (variance + noise / PRIOR**2))
        draws = np.random.default_rng(0).standard_normal((count, *solution.shape)) / np.sqrt(
            PRIOR**-2 + variance / noise
        )
        solutions = solution + np.r_[0 * draws[:1], scale * axes @ draws]
        return self._model(
            solutions, np.zeros((0, len(axes))), np.zeros((0, 3), int), lags, taps, delay, opened=False
        )

    def _normal_equations(self, rows: Array, features: Array) -> tuple[Array, Array, Array, Array]:
        """ΦᵀΦ and Φᵀ Δz for each member, and the same of the rows that it leaves out."""
        both = np.c_[features, self.z[rows + 1] - self.z[rows]]
        left = np.stack([part.T @ part for part in (both[out] for out in self.folds.excluded[:, rows + 1])])
        kept, size = both.T @ both - left, features.shape[1]
        return kept[:, :size, :size], kept[:, :size, size:], left[:, :size, :size], left[:, :size, size:]

    def _model(
        self,
        solution: Array,
        project: Array,
        terms: Array,
        lags: int,
        taps: int,
        delay: Array,
        opened: bool = True,
    ) -> StateSpace:
        r, count = self.z.shape[1], len(solution)
        weights = solution.swapaxes(1, 2) + np.eye(r, solution.shape[1])
        size = lags * r + (int(delay.max()) + taps - 1) * len(delay)
        opening = np.pad(np.tile(np.eye(r), lags), ((0, 1), (0, size - lags * r)))
        parts = (np.broadcast_to(part, (count, *part.shape)) for part in (project, np.eye(r), opening))
        model = StateSpace(weights, *parts, terms, delay, lags, taps, smooth=False)  # type: ignore[call-arg,arg-type,misc]
        model = model.bounded(self.folds) if len(terms) else model
        return _opened(model, self.folds) if opened and model.memory else model


def _best_ridge(
    gram: Array, moment: Array, left_gram: Array, left_moment: Array, ridges: Iterable[Array]
) -> Array:
    """The members' solutions under the penalty with which they best predict the rows that they left out."""
    solutions = (np.linalg.solve(gram + ridge, moment) for ridge in ridges)
    return min(solutions, key=lambda solution: (solution * (left_gram @ solution - 2 * left_moment)).sum())


def _opened(model: StateSpace, folds: Folds) -> StateSpace:
    """The model with what came before a first reading estimated from it, for the least first errors."""
    windows, steps = folds.spaced(500), min(model.memory, folds.history + folds.horizon)
    z, v = folds.cut(windows)
    z, v, r, m = z[:, : steps + 1], v[:, :steps], z.shape[2], v.shape[2]
    predicted, _ = model.observe(z, v, folds.fold[windows], np.arange(len(z)))
    both = np.c_[z[:, 0], np.ones(len(z)), np.nan_to_num(z[:, 1:] - predicted).reshape(len(z), -1)]
    parts = (both[folds.fold[windows] == fold] for fold in range(FOLDS))
    left = np.stack([part[:, : r + 1].T @ part for part in parts])
    kept_sums, ridges = left.sum(0) - left, len(z) * RIDGES[2::2, None, None] * np.eye(r + 1)
    (gram, moment), (left_gram, left_moment) = np.split(kept_sums, [r + 1], 2), np.split(left, [r + 1], 2)
    offsets = _best_ridge(gram, moment, left_gram, left_moment, ridges)
    # How each unlogged value moves each of those predictions, through the linear part.
    lags, size, weights = model.lags, model.opening.shape[2], model.weights.mean(0)
    kept, effect = (size - lags * r) // m, np.zeros((steps, r, size))
    for t in range(steps):
        for j in range(t + 1, lags):
            effect[t, :, (lags - 1 + t - j) * r : (lags + t - j) * r] = weights[:, j * r : (j + 1) * r]
        tap, c = (np.arange(model.taps)[:, None] + model.delay > t).nonzero()
        effect[t][:, lags * r + (kept + t - model.delay[c] - tap) * m + c] = weights[
            :, lags * r + tap * m + c
        ]
    design = effect.reshape(-1, size)
    normal = design.T @ design + 1e-6 * np.eye(size)
    shift = np.linalg.solve(normal, design.T @ offsets.swapaxes(1, 2)).swapaxes(1, 2)
    return replace(model, opening=model.opening + shift)


def autoregressions(regression: Regression, delay: Array) -> Iterator[StateSpace]:
    """ARX models of every order, in levels and in changes, and some with few lags and many taps."""
    for order in regression.orders(delay):
        yield regression.arx(order, order, delay)
        if order > 1:
            yield regression.arx(order, order, delay, differenced=True)
    for taps in regression.orders(delay, lags=2)[3::2] + regression.orders(delay, lags=2)[3:][-1:]:
        yield regression.arx(2, taps, delay)
