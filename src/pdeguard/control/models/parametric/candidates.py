"""Parametric models, scored by their errors out of fold.

They are fitted and compared on whole rollouts, or on one-step errors where the logs were made under feedback.
There a rollout that looks good may be a biased model's, and a gain in one step may not last, so a candidate
counts by the worse of the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pdeguard.control.models.feedback import under_feedback
from pdeguard.control.models.folds import Folds
from pdeguard.control.models.parametric.least_squares import Regression, autoregressions
from pdeguard.control.models.parametric.state_space import StateSpace

Array = np.ndarray

EXACT = 1e-11  # a mean square error at single precision's rounding
MOST_READINGS, MOST_INPUTS = 6, 12  # for which a state space with an observer is tried
TIE = 0.05  # the share of the squared error by which a nonlinear model must win
LUCK = 16  # what the best of a search gains by chance, in units of one independent squared error


@dataclass
class Candidates:
    """Those entered so far."""

    regression: Regression
    whitest: StateSpace  # the ARX model with the least one-step error
    one_step: bool
    admits: Callable[[StateSpace], bool]  # whether a model agrees with what the user knows
    scale: Array  # (r,), by which errors are weighted
    usual: tuple[float, ...]  # the whitest model's mean squares, of one step and of rollouts
    models: list[StateSpace] = field(default_factory=list)
    errors: list[Array] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    _looseness: dict[StateSpace, float] = field(default_factory=dict)

    @classmethod
    def start(cls, folds: Folds, delay: Array, admits: Callable[[StateSpace], bool]) -> "Candidates":
        """Test for feedback, and enter the ARX models. `delay` is each input's least."""
        regression = Regression.of(folds, delay)
        models = list(autoregressions(regression, delay))
        squares = np.stack([np.square(_one_step_errors(model, folds)).mean((0, 1)) for model in models])
        whitest = models[squares.sum(1).argmin()]
        one_step = under_feedback(regression, max(whitest.lags, whitest.taps))
        own = squares[squares.sum(1).argmin()], np.square(whitest.errors(folds, False)).mean((0, 1))
        # A tenth of the mean error is added, so that one nearly exact reading cannot rule the score.
        scale = (own[not one_step] + 0.1 * own[not one_step].mean() + EXACT) ** -0.5
        candidates = cls(
            regression,
            whitest,
            one_step,
            admits,
            scale,
            tuple(float((part * scale**2).mean()) + 1e-30 for part in own),
        )
        for model in models:
            candidates.enter(model)
        return candidates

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
            handicap = self.handicap(model) ** 0.5 * (1 + self.looseness(model))
            errors = (self.weighted(model) * handicap).astype(np.float32)
            self.errors.append(errors)
            # None counts as better than exact. The user's knowledge may rule one out.
            floor = EXACT * np.square(self.scale).mean()
            self.scores.append(max(float(np.square(errors).mean()), floor) if self.admits(model) else np.inf)

    def looseness(self, model: StateSpace) -> float:
        """A plant that needs its regulator does answer wildly, so there `unidentified` decides instead."""
        if model not in self._looseness:
            self._looseness[model] = 0.0 if self.one_step else model.indeterminacy(self.folds)
        return self._looseness[model]

    def handicap(self, model: StateSpace) -> float:
        """What a nonlinear model must win by: Akaike's factor for its further parameters, and a little more.

        Five folds seldom hold the surprises that later data bring, and a nonlinear model suffers most from
        those. Where they hold few independent errors, it must win by more than luck would.
        """
        count = len(model.terms) * model.gain.shape[1] + model.project[0].size * model.smooth
        akaike = (1 + TIE) * np.exp(2 * count / np.isfinite(self.folds.z).sum())
        return float(max(akaike, np.exp(self.luck))) if count else 1.0

    @property
    def luck(self) -> float:
        """The share of a score that a search can gain by chance."""
        return LUCK / self.independent

    @cached_property
    def independent(self) -> float:
        """The independent errors that a score rests on: more in each horizon, the sooner they fade."""
        paths = self.weighted(self.whitest).swapaxes(1, 2)
        covariance = np.tensordot(paths, paths, ((0, 1), (0, 1)))
        looks = covariance.trace() ** 2 / (np.square(covariance).sum() + 1e-300)
        return max(float(looks), 1.0) * len(self.folds.z) / self.folds.horizon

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

    @property
    def observable(self) -> bool:
        """Whether the plant has few enough values for a state space to be tried."""
        return self.folds.z.shape[1] <= MOST_READINGS and self.folds.v.shape[1] <= MOST_INPUTS


def _one_step_errors(model: StateSpace, folds: Folds) -> Array:
    """Out of fold, once a model has had all the past to read that any candidate may."""
    return model.errors(folds, True)[:, max(folds.longest - folds.history, 0) :]
