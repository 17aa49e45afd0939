"""Whether the logs were made under feedback, and whether they show what each control does.

A controller answers each disturbance, so its later moves reveal disturbances that were never logged. A model
that is fitted or chosen on whole rollouts uses that, and learns that the control hardly matters. One-step
errors are not biased so (Forssell and Ljung, 1999).
"""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import ndtri
from scipy.stats import rankdata

from pdeguard.control.models.folds import Folds
from pdeguard.control.models.parametric.least_squares import Regression
from pdeguard.control.models.parametric.state_space import StateSpace

Array = np.ndarray

FALSE_ALARMS = 0.02  # the chance, at most, of finding feedback in logs that have none
FAINTEST = 1e-4  # of a control's spread. Less news than that is what least squares leaves of a smooth one
TESTED = 6  # leading readings and controls
# A response's standard deviation beside its size. In open loop the margin grows with it, so only a response
# that is all but unknown is refused. Under feedback the noise depends on it too: three must not reach zero.
TOO_UNCERTAIN = 2, 1 / 3
OWN_SHARE = 0.1  # of a control's moves, up to which rounding in the log may be all that it has of its own
DRAWS, SMALL = 32, 1e-3  # from the posterior, scaled down so that they measure its spread to first order


def under_feedback(regression: Regression, lags: int) -> bool:
    """Whether the one-step errors of an ARX model with so many lags predict what is new in a control.

    The first steps of runs are tested apart. A disturbance that lasts a whole run shows there alone.
    """
    folds = regression.folds
    acting, width = np.r_[folds.age[1:] > 0, False], regression.z.shape[1] + folds.v.shape[1]
    while lags > 1 and ((folds.age >= lags) & acting).sum() < 4 * lags * width:
        lags //= 2
    spans = [2**power for power in range(int(np.log2(folds.horizon)) + 1)]
    tests = [(folds.age >= lags, lags, spans), *((folds.age == age, age, [1]) for age in (1, 2))]
    scores = [
        score
        for chosen, order, over in tests
        if len(rows := np.flatnonzero(chosen & acting)[: 2**22 // (order * width)]) >= 4 * order * width
        for score in _scores(regression, rows, order, over)
    ]
    return bool(scores) and bool(max(scores) > -ndtri(FALSE_ALARMS / 2 / len(scores)))


def _scores(regression: Regression, rows: Array, lags: int, spans: list[int]) -> Iterator[float]:
    """In standard errors, how far each control's news goes with each reading's errors over each span."""
    folds = regression.folds
    inputs = np.c_[folds.lagged(folds.v, rows - 1, lags), folds.v[rows, folds.controls :], np.ones(len(rows))]
    past = np.c_[folds.lagged(regression.z, rows - 1, lags), inputs]
    controls = folds.v[rows, : min(folds.controls, TESTED)]
    errors = _residuals(past, regression.z[rows, :TESTED]) * np.isfinite(folds.z[rows, :TESTED])
    errors = errors[:, errors.std(0) > 1e-6]  # the others leave nothing but rounding to answer
    # When a control moves says most of a relay, and where it moves to of other loops. Ranks keep a few
    # set-point changes from hiding their small answers.
    moved = controls != inputs[:, : controls.shape[1]]
    own = np.c_[_residuals(inputs, controls), _ranked_moves(inputs, controls, moved)]
    for span, news in [(1, _ranked_moves(past, controls, moved)), *((span, own) for span in spans)]:
        recent = uniform_filter1d(errors, span, axis=0, mode="constant", origin=(span - 1) // 2)
        products = recent[:, :, None] * news[:, None, news.std(0) > FAINTEST]
        # The products of a smooth control stay alike for longer than a span, so long blocks count too.
        blocks = np.add.reduceat(products, np.arange(0, len(rows), 4), axis=0)
        long = np.add.reduceat(products - products.mean(0), np.arange(0, len(rows), 4 * span), axis=0)
        variance = np.maximum(np.square(blocks).sum(0), np.square(long).sum(0))
        yield from np.ravel(np.abs(blocks.sum(0)) / np.sqrt(variance + 1e-300))


def _ranked_moves(features: Array, controls: Array, moved: Array) -> Array:
    """For each control, the centred rank of what the features miss of it where it moved, and 0 elsewhere."""
    ranks = np.zeros_like(controls)
    for i, rows in enumerate(moved.T):
        if (
            rows.sum() > 2 * features.shape[1]
            and (missed := _residuals(features[rows], controls[rows, i])).std() > FAINTEST
        ):
            ranks[rows, i] = rankdata(missed) - (rows.sum() + 1) / 2
    return ranks


def _residuals(features: Array, values: Array) -> Array:
    return values - features @ np.linalg.lstsq(features.T @ features, features.T @ values, rcond=1e-12)[0]


def unidentified(
    regression: Regression, arx: StateSpace, feedback: bool, error: Array, moves: Array
) -> Array:
    """For each control, whether the step response to its usual move is too uncertain to plan with.

    The spread is that of an ARX model, under feedback with room to hold the controller too, so that no
    assumed structure hides what the logs leave open. It is set beside the response, and the model's `error`
    (steps, r).
    """
    folds, more = regression.folds, 2 * feedback
    more = min(more, max(int(folds.age.max()) - 1 - arx.memory, 0))
    model = regression.posterior_draws(arx.lags + more, arx.taps + more, arx.delay, DRAWS, SMALL)
    responses = (
        model.step_responses(folds.controls, folds.horizon)
        * moves
        / (np.minimum(error.mean(0), regression.z.std(0))[:, None] + 1e-3)
    )
    size = np.sqrt(np.square(responses[0]).sum(1).mean(0))
    spread = np.sqrt(np.square(responses[1:] - responses[0]).sum(2).mean((0, 1))) / SMALL
    uncertain = ~(spread < TOO_UNCERTAIN[feedback] * np.maximum(size, np.sqrt(error.shape[1])))
    return uncertain | _determined(folds) if feedback and np.isnan(folds.z).any() else uncertain


def _determined(folds: Folds) -> Array:
    """For each control, whether the readings leave almost none of its moves unexplained, where all were read.

    A loop may have answered a reading that the log lost, and that answer would pass for a move of its own.
    """
    for lags in (4, 2):
        rows = folds.transitions(lags, 20_000)
        readings, earlier = folds.lagged(folds.z, rows, lags), folds.lagged(folds.v, rows - 1, lags - 1)
        features = np.c_[readings, earlier, folds.v[rows, folds.controls :], np.ones(len(rows))]
        if (read := np.isfinite(readings).all(1)).sum() >= 4 * features.shape[1]:
            moves = (folds.v[rows] - folds.v[rows - 1])[read, : folds.controls]
            return _residuals(features[read], moves).std(0) < OWN_SHARE * moves.std(0)
    return np.zeros(folds.controls, bool)
