"""The update obtained another way: Equation 5 with dense matrices, and a general QP solver."""

import clarabel
import numpy as np
from scipy import sparse

from pdeguard.conservation import Gaussian, smooth

STRUCTURES = ["diagonal", "low_rank", "dense", "ensemble", "smoothed"]


def make_prior(structure, rng, n):
    """A prior over n cells, with its mean and its dense covariance."""
    mean, variance = rng.normal(0.5, 0.4, n), rng.uniform(0.02, 0.2, n)
    factor = 0.3 * rng.normal(size=(n, 3))
    if structure == "diagonal":
        return Gaussian(mean, variance), mean, np.diag(variance)
    if structure == "low_rank":
        return Gaussian(mean, variance, factor=factor), mean, np.diag(variance) + factor @ factor.T
    if structure == "dense":
        covariance = 0.1 * np.exp(-np.abs(np.subtract.outer(np.arange(n), np.arange(n))) / 4)
        return Gaussian(mean, covariance=covariance), mean, covariance
    if structure == "ensemble":
        members = mean + 0.3 * rng.normal(size=(8, n))
        return (
            Gaussian.from_samples(members, variance=variance),
            members.mean(0),
            np.cov(members.T) + np.diag(variance),
        )
    second = np.diff(np.eye(n), 2, axis=0)
    correlated = np.sqrt(np.outer(variance, variance)) * 0.9 ** np.abs(
        np.subtract.outer(np.arange(n), np.arange(n))
    )
    noise = np.diag(second @ correlated @ second.T)
    return smooth(Gaussian(mean, variance)), *equation_5(mean, np.diag(variance), second, 0.0, noise)


def equation_5(mean, covariance, rows, total, noise=0.0):
    rows = np.atleast_2d(rows)
    gram = rows @ covariance @ rows.T + noise * np.eye(len(rows))
    gain = covariance @ rows.T @ np.linalg.pinv(gram, 1e-12, hermitian=True)
    return mean - gain @ (rows @ mean - total), covariance - gain @ rows @ covariance


def quadratic_program(mean, covariance, rows, total, lower=-np.inf, upper=np.inf, falling=False, below=None):
    """The most probable u with rows @ u = total, in bounds, never rising if `falling`, below @ u ≤ 0."""
    n, rows = len(mean), np.atleast_2d(rows)
    below = np.diff(np.eye(n), axis=0)[: n * falling] if below is None else below
    sides = np.vstack([-np.eye(n), np.eye(n), below])
    limits = np.concatenate([-lower * np.ones(n), upper * np.ones(n), np.zeros(len(below))])
    sides, limits = sides[np.isfinite(limits)], limits[np.isfinite(limits)]
    precision = np.linalg.inv(covariance)
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-13
    solver = clarabel.DefaultSolver(
        sparse.csc_matrix(np.triu(precision)),
        -precision @ mean,
        sparse.csc_matrix(np.vstack([rows, sides])),
        np.concatenate([np.atleast_1d(total), limits]),
        [clarabel.ZeroConeT(len(rows)), clarabel.NonnegativeConeT(len(limits))],
        settings,
    )
    return np.array(solver.solve().x)


def relative_residual(u, weights, total):
    terms = np.asarray(u, np.longdouble) * weights
    return float(np.max(np.abs(terms.sum(-1) - total) / np.abs(terms).sum(-1)))
