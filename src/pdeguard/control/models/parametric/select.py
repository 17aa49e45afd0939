"""Fit the parametric candidates, simplest first, and stack the few that predict best out of fold.

They are fitted and compared on whole rollouts, or on one-step errors where the logs were made under feedback.
There a rollout that looks good may be a biased model's, and a gain in one step may not last, so a candidate
counts by the worse of the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product

import numpy as np
from scipy.optimize import nnls

from pdeguard.control.models.feedback import under_feedback
from pdeguard.control.models.folds import FOLDS, Folds
from pdeguard.control.models.parametric.least_squares import Regression, autoregressions
from pdeguard.control.models.parametric.prediction_error import (
    Batch,
    Descent,
    cross_validated,
    filter_start,
    with_units,
)
from pdeguard.control.models.parametric.stack import Stack
from pdeguard.control.models.parametric.state_space import StateSpace

Array = np.ndarray

EXACT = 1e-11  # a mean square error at single precision's rounding
MOST_READINGS, MOST_INPUTS = 6, 12  # for which a state space with an observer is tried
HIDDEN, DECAYS, UNITS = (0, 1, 2, 3, 4, 6), (0.0, 10.0, 100.0), (4, 8, 16)
TRIALS, PATIENCE = (
    60,
    (5, 16),
)  # networks in all, and since the last gain: while they trail, and once they lead
SLAVED = 1e-3  # the variance below which a code is a fine detail of a field
BLOCKS, RESAMPLES, MOST_STACKED = 20, 48, 6
TIE = 0.05  # the share of the squared error by which a nonlinear model must win


@dataclass
class Selection:
    """The candidates so far, with their errors out of fold."""

    regression: Regression
    whitest: StateSpace  # the ARX model with the least one-step error
    one_step: bool
    admits: Callable[[StateSpace], bool]  # whether a model agrees with what the user knows
    scale: Array  # (r,), by which errors are weighted
    usual: tuple[float, ...]  # the whitest model's mean squares, of one step and of rollouts
    models: list[StateSpace] = field(default_factory=list)
    errors: list[Array] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @classmethod
    def start(cls, folds: Folds, delay: Array, admits: Callable[[StateSpace], bool]) -> "Selection":
        """Test for feedback, and enter the ARX models. `delay` is each input's least."""
        regression = Regression.of(folds, delay)
        models = list(autoregressions(regression, delay))
        squares = np.stack([np.square(_one_step_errors(model, folds)).mean((0, 1)) for model in models])
        whitest = models[squares.sum(1).argmin()]
        one_step = under_feedback(regression, max(whitest.lags, whitest.taps))
        own = squares[squares.sum(1).argmin()], np.square(whitest.errors(folds, False)).mean((0, 1))
        scale = (own[not one_step] + 0.1 * own[not one_step].mean() + EXACT) ** -0.5
        selection = cls(
            regression,
            whitest,
            one_step,
            admits,
            scale,
            tuple(float((part * scale**2).mean()) + 1e-30 for part in own),
        )
        for model in models:
            selection.enter(model)
        return selection

    @property
    def folds(self) -> Folds:
        return self.regression.folds

    def weighted(self, model: StateSpace) -> Array:
        """The errors that a model is judged by."""
        rollouts = model.errors(self.folds, False) * self.scale
        if not self.one_step:
            return rollouts
        errors = _one_step_errors(model, self.folds) * self.scale
        ratios = [
            np.square(part).mean() / usual + 1e-30
            for part, usual in zip((errors, rollouts), self.usual, strict=True)
        ]
        return errors * (max(ratios) / ratios[0]) ** 0.5

    def score(self, model: StateSpace) -> float:
        return float(np.square(self.weighted(model)).mean())

    def enter(self, model: StateSpace | None) -> None:
        if model is not None:
            self.models.append(model)
            # A plant that needs its regulator does answer wildly, so there `unidentified` decides instead.
            loose = 0.0 if self.one_step else model.indeterminacy(self.folds)
            handicap = self._handicap(model) ** 0.5 * (1 + loose)
            errors = (self.weighted(model) * handicap).astype(np.float32)
            self.errors.append(errors)
            # None counts as better than exact. The user's knowledge may rule one out.
            floor = EXACT * np.square(self.scale).mean()
            allowed = self.admits(model)
            self.scores.append(max(float(np.square(errors).mean()), floor) if allowed else np.inf)

    def _handicap(self, model: StateSpace) -> float:
        """What a nonlinear model must win by: Akaike's factor for its further parameters, and a little more.

        Five folds seldom hold the surprises that later data bring, and a nonlinear model suffers most from
        those.
        """
        count = len(model.terms) * model.gain.shape[1] + model.project[0].size * model.smooth
        return float((1 + TIE) * np.exp(2 * count / np.isfinite(self.folds.z).sum())) if count else 1.0

    def best(self, among: Callable[[StateSpace], bool] = lambda _: True) -> tuple[StateSpace, float]:
        scores = np.where([among(model) for model in self.models], self.scores, np.inf)
        return self.models[scores.argmin()], float(scores.min())

    @property
    def exact(self) -> bool:
        return self.best()[1] < 2 * EXACT * np.square(self.scale).mean()

    @property
    def nonlinearity(self) -> float:
        """The share of the best linear model's squared error that a nonlinear one removes."""
        return 1 - self.best()[1] / self.best(lambda model: not len(model.terms))[1]

    def extend(self, known: Array, proceed: Callable[[], bool]) -> None:
        """Enter models with dead time, products and observers, for as long as `proceed` allows each step."""
        regression, arx = self.regression, self.best()[0]
        longest = max(arx.taps, min(regression.orders(known, arx.lags)[-1], 2 * arx.taps))
        delay = regression.dead_time(arx.lags, longest, known) if len(known) <= MOST_INPUTS else known
        if (delay > known).any():
            for model in autoregressions(regression, delay):
                self.enter(model)
        arx = self.best()[0]
        shapes = {
            (1, 1, 1),
            (min(arx.lags, 2), min(arx.taps, 2), 2),
            (arx.lags, arx.taps, 1),
            (arx.lags, arx.taps, 2),
        }
        for lags, taps, depth in sorted(
            {(lags, taps, min(depth, max(lags, taps))) for lags, taps, depth in shapes}
        ):
            for degree, least in product(
                (2, 3), (0, SLAVED) if self.folds.held.var(0).min() < SLAVED else (0,)
            ):
                if not self.exact and proceed():
                    self.enter(
                        regression.polynomial(
                            lags, taps, arx.delay if taps > 2 else delay, degree, depth, least
                        )
                    )
        if self.observable and not self.exact:
            self._state_spaces(known, delay, proceed)

    @property
    def observable(self) -> bool:
        """Whether the plant has few enough values for a state space to be tried."""
        return self.folds.z.shape[1] <= MOST_READINGS and self.folds.v.shape[1] <= MOST_INPUTS

    def _state_spaces(self, known: Array, delay: Array, proceed: Callable[[], bool]) -> None:
        folds, random = self.folds, np.random.default_rng(0)

        @cache
        def linear(hidden: int, delay: tuple[int, ...]) -> Descent:
            start = filter_start(folds, np.array(delay), hidden)
            descent = Descent(start, Batch.of(folds, start.delay, True, None))
            for _ in range(25):
                if descent.settled or not proceed():
                    break
                descent.step()
            return descent

        delays = list(map(tuple, np.unique([known, np.maximum(delay - 1, known), delay], axis=0)))
        dead = min(delays, key=lambda dead: linear(2, dead).information()) if len(delays) > 1 else delays[0]
        for tried, hidden in enumerate(HIDDEN, 1):
            order = min(HIDDEN[:tried], key=lambda hidden: linear(hidden, dead).information())
            if hidden > order + 1 or not proceed():
                break
        for one_step in {True, self.one_step}:
            self.enter(
                cross_validated([linear(order, dead).result()] * FOLDS, folds, one_step, self.score, proceed)
            )

        # A fit's luck matters as much as its settings. So each trial varies those of one of the best so far,
        # and the stack averages over the lucky ones.
        axes, point, waited = (DECAYS, HIDDEN, UNITS), np.array([1, HIDDEN.index(order), 1]), 0
        trials: list[tuple[float, Array]] = []
        while (
            len(trials) < TRIALS and waited < PATIENCE[self.nonlinearity > 0] and not self.exact and proceed()
        ):
            decay, hidden, units = (axis[i] for axis, i in zip(axes, point, strict=True))
            starts = [with_units(linear(hidden, dead).result(), folds, units, random) for _ in range(FOLDS)]
            least = self.best()[1]
            self.enter(cross_validated(starts, folds, self.one_step, self.score, proceed, decay))
            waited = 0 if self.scores[-1] < (1 - TIE) * least else waited + 1
            trials.append((self.scores[-1], point))
            point = _next_trial(trials, [len(axis) for axis in axes], random)

    def quick(self, stack: Stack) -> Stack:
        """One model for a closed loop, unless the stack is clearly better over the first steps.

        Feedback mends the later steps. A loop also has more past than a case may, so these runs start later.
        """
        folds, errors = self.folds, self.errors
        if not self.one_step:
            delay = max(int(model.delay.max()) for model in stack.models)
            steps = min(delay + 2 + folds.horizon // 8, folds.horizon)
            later = replace(folds, history=folds.history + (folds.horizon - steps) // 2, horizon=steps)
            errors = [model.errors(later, False, folds.scored) * self.scale for model in self.models]
        if not self.observable:
            # A loop takes a field far from the logs, where more lags and more terms hold worst. So take the
            # smallest model that reads no more than a case brings, and is about as good on a typical run.
            pairs = zip(self.models, errors, self.scores, strict=True)
            typical = {
                m: np.median(np.square(e).mean((1, 2)))
                for m, e, score in pairs
                if m.memory <= folds.history and score < np.inf
            }
            good = [model for model, error in typical.items() if error <= 2 * min(typical.values())]
            return (
                Stack.of([min(good, key=lambda model: model.weights.size)], np.ones(1), folds)
                if good
                else stack
            )
        shares = zip(stack.models, stack.shares, strict=True)
        usual = np.square(sum(share * errors[self.models.index(model)] for model, share in shares)).mean(
            (0, 2)
        )
        early = [(np.square(error).mean((0, 2)) / (usual + 1e-30)).mean() for error in errors]
        best = min(
            np.flatnonzero(np.isfinite(self.scores)),
            key=lambda i: early[i] * self._handicap(self.models[i]),
            default=None,
        )
        if best is None or early[best] > 1 + 2 * TIE:
            return stack
        return Stack.of([self.models[best]], np.ones(1), folds)

    def stacked(self) -> Stack:
        """Weights on the simplex that minimise the error, averaged over Bayesian resamples of blocks of time.

        Averaging spreads the weight over models that the logs cannot tell apart.
        """
        scores = np.array(self.scores)
        if self.exact or not np.isfinite(scores).any():
            return Stack.of([self.best()[0]], np.ones(1), self.folds)
        chosen = np.argsort(scores, kind="stable")[: min(12, np.isfinite(scores).sum())]
        errors = np.stack([self.errors[i] for i in chosen], -1).astype(np.float64)
        parts = (part.reshape(-1, len(chosen)) for part in np.array_split(errors, min(BLOCKS, len(errors))))
        grams = np.stack([part.T @ part for part in parts])
        resampled = np.tensordot(np.random.default_rng(0).exponential(size=(RESAMPLES, len(grams))), grams, 1)
        kept = np.arange(len(chosen))
        while True:
            shares = np.mean([_on_simplex(gram[np.ix_(kept, kept)]) for gram in resampled], 0)
            if len(kept) <= MOST_STACKED and shares.min() > 0.05:
                break
            kept = np.delete(kept, shares.argmin())
        order = np.argsort(-shares)
        return Stack.of([self.models[i] for i in chosen[kept[order]]], shares[order], self.folds)


def _next_trial(trials: list[tuple[float, Array]], sizes: list[int], random: np.random.Generator) -> Array:
    """A point on a grid: the least tried of those at or beside a past one, which is likely among the best."""
    ranked = sorted(trials, key=lambda trial: trial[0])
    _, parent = ranked[min(random.geometric(0.6), len(ranked)) - 1]
    moves = np.eye(len(sizes), dtype=int)
    near = [parent, *(parent + sign * move for move in moves for sign in (-1, 1))]
    inside = [point for point in near if ((point >= 0) & (point < sizes)).all()]
    return min(inside, key=lambda point: sum((point == other).all() for _, other in trials))


def _one_step_errors(model: StateSpace, folds: Folds) -> Array:
    """Out of fold, once a model has had all the past to read that any candidate may."""
    return model.errors(folds, True)[:, max(folds.longest - folds.history, 0) :]


def _on_simplex(gram: Array) -> Array:
    """argmin wᵀ G w for w ≥ 0 that sums to 1, which is the direction of argmin wᵀ G w + (Σ w − 1)²."""
    root = np.linalg.cholesky(
        gram / gram.diagonal().min() + 1e-9 * np.diag(gram.diagonal() / gram.diagonal().min())
    ).T
    weights = nnls(np.r_[root, np.ones((1, len(gram)))], np.r_[np.zeros(len(gram)), 1], maxiter=1000)[0]
    return weights / weights.sum()
