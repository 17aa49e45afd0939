"""Bounds and monotone profiles, jointly with totals, against a QP solver."""

import numpy as np
import pytest
from dense_reference import STRUCTURES, make_prior, quadratic_program, relative_residual
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from pdeguard.conservation import Bounds, Gaussian, Integral, Linear, Mixture, Monotone, conserve
from pdeguard.conservation.grids import trapezoid

N = 25
X = np.linspace(0, 1, N)
W = trapezoid(X)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("falling", [False, True])
def test_the_mean_is_the_optimum_and_samples_are_feasible(structure, falling):
    prior, mean, covariance = make_prior(structure, np.random.default_rng(3), N)
    lower, upper = 0.2 + 0.1 * np.sin(9 * X), 0.65
    laws = [Integral(X, total=0.45), Linear(W * X, 0.19), Bounds(lower, upper), *[Monotone()] * falling]
    posterior = conserve(prior, *laws)
    best = quadratic_program(mean, covariance, [W, W * X], [0.45, 0.19], lower, upper, falling)
    assert_allclose(posterior.mean, best, atol=1e-7)
    fields = np.vstack([posterior.mean, posterior.sample(6, seed=0)])
    assert max(relative_residual(fields, W, 0.45), relative_residual(fields, W * X, 0.19)) < 1e-12
    assert (fields >= lower).all() and (fields <= upper).all()
    assert (posterior.mean[best > upper - 1e-10] == upper).all()
    assert (np.diff(fields) <= 0).all() if falling else (fields == upper).any()


@given(
    st.integers(0, 10**6),
    st.integers(1, 4),
    st.integers(0, 8),
    st.booleans(),
    st.sampled_from([1e-12, 1, 1e9]),
)
def test_any_feasible_problem_is_solved(seed, m, decades, falling, unit):
    rng = np.random.default_rng(seed)
    witness = np.sort(rng.uniform(-0.5, 1.5, N).clip(0, 1))[::-1]
    mean, variance, rows = 2 * rng.normal(size=N), 10 ** -rng.uniform(0, decades, N), rng.normal(size=(m, N))
    laws = [Linear(rows, unit * rows @ witness), Bounds(0, unit), *[Monotone()] * falling]
    u = conserve(Gaussian(unit * mean, unit**2 * variance), *laws).mean / unit
    assert relative_residual(u, rows, rows @ witness) < 1e-12
    assert u.min() >= 0 and u.max() <= 1
    best = quadratic_program(mean, np.diag(variance / variance.min()), rows, rows @ witness, 0, 1, falling)
    assert ((u - mean) ** 2 / variance).sum() <= ((best - mean) ** 2 / variance).sum() * (1 + 1e-6)


@pytest.mark.parametrize("total", [0.0, 1e-9, 1.0])
def test_totals_at_the_edge_of_the_range(total):
    prior = make_prior("diagonal", np.random.default_rng(0), N)[0]
    laws = Integral(X, total=total), Bounds(0, 1)
    for u in (conserve(prior, *laws).mean, conserve(prior.mean, *laws)):
        assert abs(W @ u - total) <= 1e-12 * total and u.min() >= 0 and u.max() <= 1


def test_an_ensemble_of_sparse_rain():
    members = np.random.default_rng(0).normal(-0.3, 1, (5, N)).clip(0)
    members[:, 3] = 0
    dry = members.max(0) == 0
    posterior = conserve(Gaussian.from_samples(members), Integral(X, total=0.15), Bounds(0))
    fields = np.vstack([posterior.mean, posterior.members, posterior.sample(10, seed=0)])
    assert relative_residual(fields, W, 0.15) < 1e-12
    assert fields.min() == 0 and fields.max() < 2 * members.max() and dry.any() and not fields[:, dry].any()


@pytest.mark.parametrize("falling", [False, True])
def test_each_problem_of_a_batch_reaches_its_own_optimum(falling):
    """They need unequal numbers of steps, and with `Monotone` the slower ones then finish on their own."""
    rng = np.random.default_rng(0)
    mean, factor = rng.normal(0.4, 0.5, (4, 6, N)), 0.3 * rng.normal(size=(6, N, 3))
    variance = 10.0 ** -rng.uniform(1, 4, (4, 6, 1))
    total, lower = rng.uniform(0.4, 0.5, (4, 1)), rng.uniform(0, 0.2, (6, 1))
    laws = Integral(X, total=total), Linear(W * X, 0.19), Bounds(lower, 0.8), *[Monotone()] * falling
    found = conserve(Gaussian(mean, variance, factor=factor), *laws).mean
    for i, j in np.ndindex(4, 6):
        covariance = variance[i, j] * np.eye(N) + factor[j] @ factor[j].T
        best = quadratic_program(
            mean[i, j], covariance, [W, W * X], [*total[i], 0.19], lower[j], 0.8, falling
        )
        assert_allclose(found[i, j], best, atol=1e-6)


def test_a_singular_dense_covariance():
    covariance = 0.1 * np.exp(-(np.subtract.outer(X, X) ** 2) / 0.05)
    mean = np.sin(7 * X)
    u = conserve(Gaussian(mean, covariance=covariance), Integral(X, total=0.35), Bounds(0)).mean
    assert relative_residual(u, W, 0.35) < 1e-12 and u.min() >= 0
    regular = covariance + 1e-8 * np.eye(N)
    ours, best = (
        (v - mean) @ np.linalg.solve(regular, v - mean)
        for v in (u, quadratic_program(mean, regular, W, 0.35, 0))
    )
    assert ours == pytest.approx(best, rel=1e-5)


def test_a_mixture_keeps_to_its_laws():
    rng = np.random.default_rng(0)
    prior = Mixture([make_prior(structure, rng, N)[0] for structure in STRUCTURES[:3]])
    posterior = conserve(prior, Integral(X, total=0.5), Bounds(0.4, 0.55), Monotone("increasing"))
    fields = np.vstack([posterior.mean, posterior.sample(5, seed=0)])
    assert relative_residual(fields, W, 0.5) < 1e-12
    assert fields.min() >= 0.4 and fields.max() <= 0.55 and (np.diff(fields) >= 0).all()


def test_monotone_along_another_axis():
    field = np.random.default_rng(0).normal(size=(6, 4))
    down = conserve(field, Monotone("increasing", axis=0))
    for column, result in zip(field.T, down.T, strict=True):
        assert_allclose(
            result, -quadratic_program(-column, np.eye(6), np.zeros(6), 0, falling=True), atol=1e-6
        )


def test_float32_results_do_not_round_past_a_bound():
    field = np.linspace(0, 2, N, dtype=np.float32)
    for lower in (0.7, np.full(N, 0.7)):
        u = conserve(Gaussian(field, 1.0), Integral(X, total=0.9), Bounds(lower, 1.1)).mean.astype(float)
        assert 0.7 <= u.min() < 0.70001 and 1.09999 < u.max() <= 1.1


@pytest.mark.parametrize(("blocks", "form"), [(100, "sparse"), (20, "sparse"), (100, "batch")])
@pytest.mark.parametrize("plain", [False, True])
def test_totals_far_below_the_prediction_as_in_downscaled_rain(blocks, form, plain):
    rng = np.random.default_rng(0)
    mean, total = rng.normal(-0.5, 1, (blocks, 4)), np.append(0, np.geomspace(1e-20, 10, blocks - 1))
    law = Linear(sparse.kron(sparse.eye(blocks), np.ones((1, 4))), total)
    law = law if form == "sparse" else Integral(weights=np.ones(4), total=total)
    u = conserve(mean if plain else Gaussian(mean, 1.0), law, Bounds(0))
    u = u if plain else u.mean
    assert u.min() >= 0
    assert_allclose(u.sum(1), total, rtol=1e-12, atol=1e-11 if form == "sparse" else 1e-19)
    if not plain:  # the projection onto a simplex, by sorting
        level = ((np.sort(mean)[:, ::-1].cumsum(1) - total[:, None]) / np.arange(1, 5)).max(1, keepdims=True)
        assert_allclose(u, (mean - level).clip(0), atol=1e-7)


def test_equal_bounds_pin_a_cell():
    lower, upper = np.full(N, -np.inf), np.full(N, np.inf)
    lower[0] = upper[0] = 0.7
    u = conserve(np.ones(N, np.float32), Integral(X, total=2.0), Bounds(lower, upper))
    assert_array_equal(u[0], np.float32(0.7))
    assert relative_residual(u, W, 2.0) < 1e-6


@pytest.mark.parametrize("structure", STRUCTURES)
def test_infeasible_bounds_give_the_numbers(structure):
    prior = make_prior(structure, np.random.default_rng(0), N)[0]
    with pytest.raises(ValueError, match=r"total is 2\.5, but the bounds allow only 0 to 1\."):
        conserve(prior, Integral(X, total=2.5), Bounds(0, 1))


def test_laws_that_only_fail_together():
    with pytest.raises(ValueError, match=r"contradict each other or the bounds.*total of 0\.6"):
        conserve(np.ones(N), Integral(X, total=0.5), Integral(X, mask=X < 0.5, total=0.6), Bounds(0))
    with pytest.raises(ValueError, match="at least 2 and at most 1"):
        conserve(np.ones(N), Bounds(2, 1))
    with pytest.raises(ValueError, match="no room"):
        conserve(np.ones(N), Bounds(X, X + 0.1), Monotone())
