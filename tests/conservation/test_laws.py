"""Grids, budgets, operators and invariants."""

import numpy as np
import pytest
import torch
from dense_reference import equation_5
from numpy.testing import assert_allclose
from scipy import integrate, optimize, sparse

from pdeguard.conservation import (
    Bounds,
    Gaussian,
    Integral,
    Invariant,
    Law,
    Linear,
    Mixture,
    budget,
    conserve,
    grids,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_three_uneven_and_descending_axes(rng):
    z, y, x = np.sort(rng.random(4))[::-1], np.sort(rng.random(5)), np.sort(rng.random(6))
    u = conserve(rng.random((2, 4, 5, 6)), Integral(z, y, x, total=[1.0, 2.0]))
    assert_allclose(-integrate.trapezoid(integrate.trapezoid(integrate.trapezoid(u, x), y), z), [1, 2])


@pytest.mark.parametrize("endpoint", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_periodic_endpoint_counts_once(endpoint, dtype):
    x = np.linspace(0, 2 * np.pi, 17, endpoint=endpoint).astype(dtype)
    for nodes in (x, x[::-1]):
        assert_allclose(grids.periodic(nodes, 2 * np.pi) @ np.cos(nodes) ** 2, np.pi, rtol=1e-6)


def test_cells_and_edges():
    assert_allclose(Integral([0.5, 1.5, 2.5], rule="cells", total=0).weights, [1, 1, 1])
    mixed = Integral([3, 1, 0], [0, 1], rule=["edges", "trapezoid"], period=[None, 4], total=0)
    assert_allclose(mixed.weights, [[4, 4], [2, 2]])


@pytest.mark.parametrize(
    "longitudes", [np.arange(0, 360, 30), np.arange(0, 361, 30), np.roll(np.arange(0, 360, 30), 5)]
)
@pytest.mark.parametrize("latitudes", [np.linspace(90, -90, 7), np.arange(-75, 90, 30)])
def test_the_area_of_a_globe(latitudes, longitudes):
    area = Integral.on_sphere(latitudes, longitudes, radius=2.0, total=0).weights
    assert area.min() > 0 and area.sum().item() == pytest.approx(16 * np.pi)


def test_a_region_across_the_meridian():
    assert_allclose(grids.longitude_widths([340, 350, 0, 10]), np.radians(10))


def test_laws_over_different_axes_hold_together(rng):
    """A total for each channel and row, one across two channels, and an operator on each channel."""
    mean, variance, factor = rng.random((3, 2, 4)), rng.random((3, 2, 4)), rng.normal(size=(3, 2, 4, 2))
    w, across, matrix = rng.random(4), rng.random((3, 2, 4)) * [[[1]], [[1]], [[0]]], rng.normal(size=(1, 8))
    rows = np.vstack([np.kron(np.eye(6), w), across.ravel(), np.kron(np.eye(3), matrix)])
    totals, u = rng.random(10), factor.reshape(24, 2)
    laws = [Integral(weights=w, total=totals[:6].reshape(3, 2)), Integral(weights=across, total=totals[6])]
    for count, extra in ((7, []), (10, [Linear(matrix, totals[7:, None])])):
        posterior = conserve(Gaussian(mean, variance, factor=factor), *laws, *extra)
        expected = equation_5(mean.ravel(), np.diag(variance.ravel()) + u @ u.T, rows[:count], totals[:count])
        assert_allclose(posterior.mean.ravel(), expected[0], atol=1e-11)
        assert_allclose(posterior.variance.ravel(), np.diag(expected[1]), atol=1e-11)
        assert posterior.residual.shape == (count,) and posterior.residuals[0].shape == (3, 2)


def test_a_total_claims_the_batch_axes_of_weights(rng):
    field, weights = rng.random((2, 4, 4))
    assert_allclose(
        (conserve(field, Integral(weights=weights, total=[1, 2, 3, 4])) * weights).sum(1), [1, 2, 3, 4]
    )
    assert_allclose((conserve(field, Integral(weights=weights, total=1, ndim=1)) * weights).sum(1), 1)
    assert_allclose((conserve(field, Integral(weights=weights, total=1)) * weights).sum(), 1)
    assert_allclose(conserve(field, Integral(weights=0.5, total=1, ndim=2)).sum(), 2)


def test_a_budget_integrates_its_rates(rng):
    t, x, initial = np.array([0, 0.1, 0.4, 1.0]), np.linspace(0, 1, 9), np.array([1.0, 2.0])
    for flux in (2 * t, t[1:] + t[:-1]):  # at the times, and as means over the steps
        u = conserve(rng.random((2, 4, 9)), budget(t, x, initial=initial, flux=flux, source=-0.5))
        assert_allclose(integrate.trapezoid(u, x), initial[:, None] + t**2 - 0.5 * t)
    with pytest.raises(ValueError, match="4 times or the 3 steps"):
        budget(t, x, initial=1, flux=np.ones(7))
    with pytest.raises(ValueError, match=r"\(4,\).*\(3, 9\)"):
        conserve(np.ones((3, 9)), budget(t, x, initial=1))


def test_a_long_budget_with_errors_shared_over_time(rng):
    t, x = np.linspace(0, 1, 500), np.linspace(0, 1, 200)
    prior = Gaussian(rng.random((500, 200)), 0.1, factor=rng.normal(size=(500, 200, 2)), ndim=2)
    assert_allclose(
        integrate.trapezoid(conserve(prior, budget(t, x, initial=1, flux=1)).mean, x), 1 + t, rtol=1e-12
    )


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "form", [np.asarray, sparse.csr_matrix, sparse.coo_array, lambda a: torch.tensor(a).to_sparse_csr()]
)
def test_a_linear_operator_in_any_form(rng, form):
    matrix = rng.normal(size=(3, 12)) * (rng.random((3, 12)) < 0.5)
    mean, variance, total = rng.random((2, 3, 4)), rng.random((2, 3, 4)), rng.random((2, 3))
    posterior = conserve(Gaussian(mean, variance), Linear(form(matrix), total))
    for case in range(2):
        expected = equation_5(mean[case].ravel(), np.diag(variance[case].ravel()), matrix, total[case])
        assert_allclose(posterior.mean[case].ravel(), expected[0], atol=1e-12)
        assert_allclose(posterior.variance[case].ravel(), np.diag(expected[1]), atol=1e-12)


def test_a_periodic_divergence_is_removed_although_its_rows_are_redundant(rng):
    step, eye = sparse.csr_array(np.roll(np.eye(8), 1, 1) - np.eye(8)), sparse.eye(8)
    divergence = sparse.hstack([sparse.kron(step, eye), sparse.kron(eye, step)])
    field, dense = rng.normal(size=(2, 8, 8)), divergence.toarray()
    expected = field.ravel() - np.linalg.pinv(dense) @ dense @ field.ravel()
    assert_allclose(conserve(field, Linear(divergence)).ravel(), expected, atol=1e-12)


def test_many_sparse_equations(rng):
    n = 96
    step, eye = sparse.csr_array(np.roll(np.eye(n), 1, 1) - np.eye(n)), sparse.eye(n)
    law = Linear(sparse.hstack([sparse.kron(step, eye), sparse.kron(eye, step)]))
    symbol = np.stack(np.meshgrid(*[np.exp(2j * np.pi * np.arange(n) / n) - 1] * 2, indexing="ij"))

    def helmholtz(field):
        spectrum = np.fft.fft2(field)
        potential = (symbol * spectrum).sum(0) / (abs(symbol) ** 2).sum(0).clip(1e-30)
        return np.fft.ifft2(spectrum - symbol.conj() * potential).real

    field, probe = rng.normal(size=(2, 2, n, n))
    leaf = torch.tensor(field, requires_grad=True)
    result = conserve(leaf, law)
    result.backward(torch.tensor(probe))
    assert_allclose(result.detach(), helmholtz(field), atol=1e-11)
    assert_allclose(leaf.grad, helmholtz(probe), atol=1e-9)


def test_a_total_for_each_of_many_columns_and_one_across_them(rng):
    field, top = rng.random((9000, 3)), np.tile([1.0, 0, 0], (9000, 1))
    u = conserve(field, Integral(weights=1.0, total=2.0), Integral(weights=top, total=4000.0))
    assert_allclose([*u.sum(1), u[:, 0].sum()], [*[2] * 9000, 4000], rtol=1e-12)


@pytest.mark.parametrize(("count", "noise_std", "dense"), [(6, 0.3, 1024), (6, 0.3, 0), (150, 0.0, 1024)])
def test_an_ensemble_keeps_its_correlations_under_many_observations(
    rng, count, noise_std, dense, monkeypatch
):
    monkeypatch.setattr("pdeguard.conservation.solvers.conditioning.DENSE", dense)
    members, seen, values = rng.normal(size=(count, 90)), sparse.eye(70, 90), rng.normal(size=70)
    found = conserve(Gaussian.from_samples(members), Linear(seen, values, noise_std=noise_std)).mean
    expected = equation_5(members.mean(0), np.cov(members.T), seen.toarray(), values, noise_std**2)[0]
    assert_allclose(found, expected, atol=1e-9)


def test_a_boundary_value_of_zero(rng):
    prior = Gaussian(np.r_[0, rng.random(8)], 0.1, factor=rng.normal(size=(9, 2)))
    u = conserve(prior, Linear(np.eye(9)[0]), Integral(weights=1.0, total=3.0)).mean
    assert abs(u[0]) < 1e-20 and u.sum() == pytest.approx(3)


@pytest.mark.parametrize("ratio", [0.01, 0.9, 30])
def test_a_wave_function_is_rescaled_to_its_norm(rng, ratio):
    x, psi = np.linspace(0, 1, 20) ** 2, rng.normal(size=(3, 20)) + 1j * rng.normal(size=(3, 20))
    total = ratio * integrate.trapezoid(abs(psi) ** 2, x)
    assert_allclose(conserve(psi, Invariant.quadratic(x, total=total)), psi * ratio**0.5, rtol=1e-10)


@pytest.mark.parametrize(
    ("total", "lower", "flat"),
    [
        (2.0, -np.inf, False),
        (2.0, 0.3, False),
        (4.0, -np.inf, False),
        (4.0, 0.3, False),
        (4.0, -np.inf, True),
    ],
)
def test_an_invariant_gives_the_nearest_field(rng, total, lower, flat):
    """A level set may hold several local optima, so the reference descends from near the answer."""
    mean, variance = rng.random(8), rng.uniform(0.01, 0.03, 8)
    if flat:  # the distance hardly changes along the level set, so that steps of a fixed length crawl
        mean = np.array([0.538, 0.343, 0.369, 0.374, 0.987, 0.633, 0.674, 0.33])
        variance = np.array([23.6, 12.5, 11.0, 27.0, 10.2, 29.6, 26.5, 25.7]) / 1000

    def energy(u):
        return (u**2 + u**4 / 4).sum(-1)

    laws = [Invariant(energy, total), Integral(weights=1.0, total=3.7), *[Bounds(lower)] * (lower > 0)]
    posterior = conserve(Gaussian(mean, variance), *laws)
    best = optimize.minimize(
        lambda u: ((u - mean) ** 2 / variance).sum() / 100,
        posterior.mean + 1e-3 * rng.normal(size=8),
        constraints={"type": "eq", "fun": lambda u: [energy(u) - total, u.sum() - 3.7]},
        bounds=[(lower, None)] * 8,
        tol=1e-14,
    )
    assert_allclose(posterior.mean, best.x, atol=1e-6)
    draws = posterior.sample(3, seed=0)
    assert_allclose([energy(draws) / total, draws.sum(-1) / 3.7], 1, rtol=1e-11)
    assert draws.min() >= lower and abs(posterior.residual).max() < 1e-11


def test_an_invariant_out_of_an_ensembles_reach(rng):
    members = 1 + 0.1 * rng.normal(size=(3, 20))
    u = conserve(Gaussian.from_samples(members), Invariant.quadratic(weights=1.0, total=10.0)).mean
    assert (u**2).sum() == pytest.approx(10, 1e-11) and abs(u).max() < 1.2


def test_a_mixtures_mean_meets_an_invariant(rng):
    prior = Mixture([Gaussian(rng.random(8), 1.0) for _ in range(2)])
    assert (conserve(prior, Invariant.quadratic(weights=1.0, total=2.0)).mean ** 2).sum() == pytest.approx(
        2, 1e-11
    )


def test_an_invariant_that_cannot_hold_is_an_error(rng):
    with pytest.raises(ValueError, match=r"did not converge.*total of -1"):
        conserve(rng.random(5), Invariant.quadratic(weights=1.0, total=-1.0))
    with pytest.raises(ValueError, match="torch tensor"):
        conserve(rng.random(5), Invariant(lambda u: np.sum(np.asarray(u) ** 2), 1.0))


def test_a_new_law_may_be_made_of_others(rng):
    parts = [Integral(weights=rng.uniform(1, 2, (4, 5)), total=1.0), Bounds(upper=0.5)]

    class Capped(Law):
        def implied(self, field):
            return parts

    field = rng.normal(size=(3, 4, 5))
    assert_allclose(conserve(field, Capped()), conserve(field, *parts), atol=1e-12)
