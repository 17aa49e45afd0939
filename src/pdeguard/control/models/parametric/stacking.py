"""Stacking: the weights w ≥ 0 with Σ w = 1 that minimise ‖Σ wᵢ eᵢ‖², for the candidates' errors e."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from pdeguard.control.models.folds import FOLDS
from pdeguard.control.models.parametric.candidates import Candidates
from pdeguard.control.models.parametric.stack import Stack

Array = np.ndarray

BLOCKS, RESAMPLES = 20, 48  # stretches of time whose errors count as independent, and draws of their weights
SHORTLIST, MOST_STACKED = 12, 6  # of the best candidates. Each one stacked slows every plan


def stacked(candidates: Candidates) -> Stack:
    """Weights on the simplex that minimise the error, averaged over Bayesian resamples of blocks of time.

    Averaging spreads the weight over models that the logs cannot tell apart.
    """
    scores = np.array(candidates.scores)
    if candidates.exact or not np.isfinite(scores).any():
        return Stack.of([candidates.best()[0]], np.ones(1), candidates.folds)
    chosen = np.argsort(scores, kind="stable")[: min(SHORTLIST, np.isfinite(scores).sum())]
    errors = np.stack([candidates.errors[i] for i in chosen], -1).astype(np.float64)
    parts = (part.reshape(-1, len(chosen)) for part in np.array_split(errors, min(BLOCKS, len(errors))))
    grams = np.stack([part.T @ part for part in parts])
    resampled = np.tensordot(np.random.default_rng(0).exponential(size=(RESAMPLES, len(grams))), grams, 1)
    kept = np.arange(len(chosen))
    while True:
        shares = np.mean([_on_simplex(gram[np.ix_(kept, kept)]) for gram in resampled], 0)
        # A share under 5% hardly moves the blend, and costs a rollout in every plan.
        if len(kept) <= MOST_STACKED and shares.min() > 0.05:
            break
        kept = np.delete(kept, shares.argmin())
    order = np.argsort(-shares)
    stack = Stack.of([candidates.models[i] for i in chosen[kept[order]]], shares[order], candidates.folds)
    return replace(stack, optimism=_optimism(candidates))


def _optimism(candidates: Candidates) -> float:
    """How much larger a stack's errors are than those that it was chosen on, by Efron's .632 rule.

    Choosing without a fold and scoring on it errs the other way, since no lucky member counts there.
    """
    folds, allowed = candidates.folds, np.flatnonzero(np.isfinite(candidates.scores))
    errors, left_out = [candidates.errors[i] for i in allowed], folds.fold[folds.scored]
    parts = (np.array([e[left_out == fold].ravel() for e in errors], float) for fold in range(FOLDS))
    grams = np.stack([part @ part.T for part in parts])

    def error(chosen_on: Array, scored_on: Array) -> float:
        best = np.argsort(chosen_on.diagonal())[:SHORTLIST]
        shares = _on_simplex(chosen_on[np.ix_(best, best)])
        return shares @ scored_on[np.ix_(best, best)] @ shares

    whole = grams.sum(0)
    nested = sum(error(whole - gram, gram) for gram in grams) / error(whole, whole)
    return float(0.368 + 0.632 * max(nested, 1)) ** 0.5


def _on_simplex(gram: Array) -> Array:
    """argmin wᵀ G w for w ≥ 0 that sums to 1, which is the direction of argmin wᵀ G w + (Σ w − 1)²."""
    root = np.linalg.cholesky(
        gram / gram.diagonal().min() + 1e-9 * np.diag(gram.diagonal() / gram.diagonal().min())
    ).T
    weights = nnls(np.r_[root, np.ones((1, len(gram)))], np.r_[np.zeros(len(gram)), 1], maxiter=1000)[0]
    return weights / weights.sum()
