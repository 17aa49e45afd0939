"""The candidates that follow ARX, simplest first: dead time, products, observers, and small networks."""

from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np

from pdeguard.control.models.folds import FOLDS
from pdeguard.control.models.parametric.candidates import MOST_INPUTS, TIE, Candidates
from pdeguard.control.models.parametric.least_squares import autoregressions
from pdeguard.control.models.parametric.prediction_error import (
    Descent,
    Windows,
    cross_validated,
    filter_start,
    with_units,
)

Array = np.ndarray

SLAVED = 1e-3  # the variance below which a code is a fine detail of a field
# The grid of networks: hidden states, weight decay, and tanh units. Short or noisy logs need much decay.
HIDDEN, DECAYS, UNITS = (0, 1, 2, 3, 4, 6), (0.0, 10.0, 30.0, 100.0), (4, 8, 16)
TRIALS = 60  # networks at most, however much time is left
# Networks since the last gain: few where a linear model leads by a sure score, and otherwise many, since on
# short logs most fail even where the plant is far from linear.
PATIENCE = 5, 16


def extend(candidates: Candidates, known: Array, proceed: Callable[[], bool]) -> None:
    """Enter models with dead time, products and observers, for as long as `proceed` allows each step."""
    regression, arx = candidates.regression, candidates.best()[0]
    longest = max(arx.taps, min(regression.orders(known, arx.lags)[-1], 2 * arx.taps))
    delay = regression.dead_time(arx.lags, longest, known) if len(known) <= MOST_INPUTS else known
    if (delay > known).any():
        for model in autoregressions(regression, delay):
            candidates.enter(model)
    arx = candidates.best()[0]
    leasts = (0, SLAVED) if candidates.folds.held.var(0).min() < SLAVED else (0,)
    if not (candidates.observable or candidates.exact) and len(known) <= MOST_INPUTS and proceed():
        # It has room for the products of finer details.
        candidates.enter(regression.polynomial(1, 1, delay, 3, 1, leasts[-1] / 10, graded=True))
    shapes = {
        (1, 1, 1),
        (min(arx.lags, 2), min(arx.taps, 2), 2),
        (arx.lags, arx.taps, 1),
        (arx.lags, arx.taps, 2),
    }
    for lags, taps, depth in sorted(
        {(lags, taps, min(depth, max(lags, taps))) for lags, taps, depth in shapes}
    ):
        for degree, least in product((2, 3), leasts):
            if not candidates.exact and proceed():
                candidates.enter(
                    regression.polynomial(lags, taps, arx.delay if taps > 2 else delay, degree, depth, least)
                )
    if candidates.observable and not candidates.exact:
        _state_spaces(candidates, known, delay, proceed)


def _state_spaces(candidates: Candidates, known: Array, delay: Array, proceed: Callable[[], bool]) -> None:
    folds, random = candidates.folds, np.random.default_rng(0)

    @cache
    def linear(hidden: int, delay: tuple[int, ...]) -> Descent:
        start = filter_start(folds, np.array(delay), hidden)
        descent = Descent(start, Windows.of(folds, start.delay, True, None))
        # A linear fit that has not settled by then is good enough to start from.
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
    for one_step in {True, candidates.one_step}:
        candidates.enter(
            cross_validated(
                [linear(order, dead).result()] * FOLDS, folds, one_step, candidates.score, proceed
            )
        )

    # A fit's luck matters as much as its settings. So each trial varies those of one of the best so far,
    # and the stack averages over the lucky ones.
    axes, point, waited = (DECAYS, HIDDEN, UNITS), np.array([1, HIDDEN.index(order), 1]), 0
    trials: list[tuple[float, Array]] = []
    while (
        len(trials) < TRIALS
        and waited < PATIENCE[candidates.nonlinearity > 0 or candidates.luck > TIE]
        and not candidates.exact
        and proceed()
    ):
        decay, hidden, units = (axis[i] for axis, i in zip(axes, point, strict=True))
        starts = [with_units(linear(hidden, dead).result(), folds, units, random) for _ in range(FOLDS)]
        least = candidates.best()[1]
        candidates.enter(
            cross_validated(starts, folds, candidates.one_step, candidates.score, proceed, decay)
        )
        waited = 0 if candidates.scores[-1] < (1 - TIE) * least else waited + 1
        trials.append((candidates.scores[-1], point))
        point = _next_trial(trials, [len(axis) for axis in axes], random)


def _next_trial(trials: list[tuple[float, Array]], sizes: list[int], random: np.random.Generator) -> Array:
    """A point on a grid: the least tried of those at or beside a past one, which is likely among the best."""
    ranked = sorted(trials, key=lambda trial: trial[0])
    # Mostly the best, and sometimes a runner-up, since scores are noisy.
    _, parent = ranked[min(random.geometric(0.6), len(ranked)) - 1]
    moves = np.eye(len(sizes), dtype=int)
    near = [parent, *(parent + sign * move for move in moves for sign in (-1, 1))]
    inside = [point for point in near if ((point >= 0) & (point < sizes)).all()]
    return min(inside, key=lambda point: sum((point == other).all() for _, other in trials))
