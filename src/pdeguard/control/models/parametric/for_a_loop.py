"""The closed loop's model: the candidate that predicts best, out of fold, just after an upset.

Logs seldom hold the upsets that a loop meets, and what many lags gain on clean logs they gain by amplifying
those. So each window's readings jump at some step and stay shifted. A candidate follows them, learns a
lasting disturbance as a loop does, and predicts the rest. With e[k] its error k steps ahead, it scores

    Σ (1 / k) · the mean over windows of log ‖e[k]‖²,

since feedback mends the later steps, and a few windows that stray far say little about a plant under control.

It is one model and no blend: models that share one estimate of a disturbance would settle with an offset.
"""

import numpy as np

from pdeguard.control.models.disturbance import learned, noise_of
from pdeguard.control.models.folds import FOLDS
from pdeguard.control.models.parametric import kernels
from pdeguard.control.models.parametric.candidates import EXACT, TIE, Candidates
from pdeguard.control.models.parametric.stack import Stack
from pdeguard.control.models.parametric.state_space import StateSpace

Array = np.ndarray

UPSET = 0.1  # the standard deviation of a jump, beside a typical reading's in the logs
WINDOWS, STEPS = 300, 2**16  # at most, in all, since each candidate follows them after the budget's end


def for_a_loop(candidates: Candidates) -> Stack:
    """Under feedback a good rollout may be a biased model's, so the first step counts if it is the worse."""
    folds = candidates.folds
    errors = np.stack([_log_errors(model, candidates) for model in candidates.models])
    excess, weights = errors - errors.min(0), 1 / np.arange(1, errors.shape[1] + 1)
    scores = np.maximum(np.average(excess, 1, weights), excess[:, 0] * candidates.one_step)
    scores += [
        TIE * bool(len(model.terms)) + 2 * np.log1p(candidates.looseness(model))
        for model in candidates.models
    ]
    best = np.where(np.isfinite(candidates.scores), scores, np.inf).argmin()
    return Stack.of([candidates.models[best]], np.ones(1), folds)


def _log_errors(model: StateSpace, candidates: Candidates) -> Array:
    """The mean of log ‖e[k]‖², from the middle of the horizon to its end. All models meet the same upsets."""
    folds, random = candidates.folds, np.random.default_rng(0)
    windows, now = (
        folds.spaced(min(WINDOWS, STEPS // (folds.history + folds.horizon) + FOLDS)),
        folds.history + folds.horizon // 2,
    )
    (z, v), member, case = folds.cut(windows), folds.fold[windows], np.arange(len(windows))
    noise = noise_of((z[:, 1:] - model.observe(z, v, member, case)[0])[:, folds.history :])
    onset = random.integers(min(folds.history + 1, now), now + 1, (len(z), 1, 1))
    jump = UPSET * folds.held.var(0).mean() ** 0.5 * random.standard_normal((len(z), 1, z.shape[2]))
    z += jump * (np.arange(z.shape[1])[:, None] >= onset)

    predicted, states = model.observe(z[:, : now + 1], v[:, :now], member, case)
    lasting = learned((z[:, 1 : now + 1] - predicted)[:, min(folds.history, now // 2) :], *noise)[:, -1:]
    paths, unread = np.c_[member, case, 0 * case, case], np.empty((1, 0, z.shape[2]))
    runs = kernels.rollouts(model.arrays, paths, states, v[:, now:].copy(), unread, lasting.copy())
    errors = np.nan_to_num(z[:, now + 1 :] - runs)
    return np.log((np.square(errors) + EXACT) @ candidates.scale**2).mean(0)
