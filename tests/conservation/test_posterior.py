"""Every covariance structure against the dense Equation 5, and the golden arrays."""

import numpy as np
import pytest
import torch
from dense_reference import STRUCTURES, equation_5, make_prior, relative_residual
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

from pdeguard.conservation import Bounds, Gaussian, Integral, Linear, Mixture, Monotone, conserve, smooth
from pdeguard.conservation.grids import trapezoid

N = 13
X = np.linspace(0, 1, N) ** 1.5
W = trapezoid(X)
ROWS, TOTALS = np.stack([W, W * X]), np.array([0.6, 0.25])


@pytest.fixture(params=STRUCTURES)
def case(request):
    return make_prior(request.param, np.random.default_rng(0), N)


def laws(noise_std=0.0):
    return [
        Integral(X, weights=density, total=b, noise_std=noise_std)
        for density, b in zip((1, X), TOTALS, strict=True)
    ]


@pytest.mark.parametrize("noise_std", [0.0, 0.05])
def test_moments_and_densities(case, noise_std):
    prior, mean, covariance = case
    mean, covariance = equation_5(mean, covariance, ROWS, TOTALS, noise_std**2)
    posterior = conserve(prior, *laws(noise_std))
    assert_allclose(posterior.mean, mean, atol=1e-12)
    assert_allclose(posterior.variance, np.diag(covariance), atol=1e-12)
    assert_allclose(posterior.residual, ROWS @ mean - TOTALS, atol=1e-12)

    draws = posterior.sample(3, seed=1)
    assert_allclose(posterior.log_density(draws), stats.norm(mean, np.diag(covariance) ** 0.5).logpdf(draws))
    plane = np.eye(N) if noise_std else linalg.null_space(ROWS)
    joint = stats.multivariate_normal(mean @ plane, plane.T @ covariance @ plane).logpdf(draws @ plane)
    assert_allclose(posterior.joint_log_density(draws), joint, atol=1e-8)
    assert np.isfinite(posterior.joint_log_density(mean + 0.01)) == bool(noise_std)


@pytest.mark.parametrize("noise_std", [0.0, 0.05])
def test_samples_follow_the_posterior(case, noise_std):
    prior, mean, covariance = case
    mean, covariance = equation_5(mean, covariance, ROWS, TOTALS, noise_std**2)
    posterior = conserve(prior, *laws(noise_std))
    draws = posterior.sample(20_000, seed=0)
    assert_allclose(draws.mean(0), mean, atol=0.03 * covariance.max() ** 0.5)
    assert_allclose(np.cov(draws.T), covariance, atol=0.04 * covariance.max())
    assert_allclose((draws @ W).var(), W @ covariance @ W, rtol=0.05, atol=1e-15)
    assert noise_std or relative_residual(draws, W, TOTALS[0]) < 1e-12
    assert_array_equal(posterior.sample(2, seed=5), posterior.sample(2, seed=5))


def test_redundant_laws_change_nothing(case):
    once = conserve(case[0], *laws())
    twice = conserve(case[0], *laws(), Linear(3 * ROWS.sum(0), 3 * TOTALS.sum()))
    assert_allclose(twice.mean, once.mean, atol=1e-11)
    assert_allclose(twice.variance, once.variance, atol=1e-11)
    assert_allclose(twice.joint_log_density(once.mean), once.joint_log_density(once.mean), atol=1e-7)


def test_prior_moments(case):
    prior, mean, covariance = case
    assert_allclose(prior.mean, mean, atol=1e-13)
    assert_allclose(prior.variance, np.diag(covariance), atol=1e-13)


@pytest.mark.parametrize("n", [3, 4, 5, 6, 9, 40])
def test_smoothing_at_any_length(n):
    prior, mean, covariance = make_prior("smoothed", np.random.default_rng(n), n)
    assert_allclose([prior.mean, prior.variance], [mean, np.diag(covariance)], atol=1e-13)


@pytest.mark.parametrize("part", ["variance", "factor", "covariance"])
def test_a_batch_is_its_members_one_by_one(part):
    rng = np.random.default_rng(0)
    mean, total, factor = rng.random((2, 3, N)), rng.uniform(0.4, 0.6, (2, 3)), rng.normal(size=(2, 3, N, N))
    spread = {
        "variance": rng.random((2, 3, N)),
        "factor": factor,
        "covariance": factor @ factor.swapaxes(-1, -2),
    }[part]
    whole = conserve(Gaussian(mean, **{part: spread}), Integral(X, total=total), Bounds(0.2))
    for index in np.ndindex(2, 3):
        one = conserve(
            Gaussian(mean[index], **{part: spread[index]}), Integral(X, total=total[index]), Bounds(0.2)
        )
        assert_allclose([whole.mean[index], whole.variance[index]], [one.mean, one.variance], atol=1e-7)
    assert whole.sample(2, seed=0).shape == (2, 2, 3, N)


def test_a_mixture_is_reweighted_by_evidence():
    rng = np.random.default_rng(1)
    cases, weights = [make_prior(structure, rng, N) for structure in STRUCTURES], np.arange(1.0, 6.0)
    posterior = conserve(Mixture([prior for prior, _, _ in cases], weights), *laws(), laws()[0])
    shares = weights * [
        stats.multivariate_normal(ROWS @ m, ROWS @ c @ ROWS.T).pdf(TOTALS) for _, m, c in cases
    ]
    shares /= shares.sum()
    updated = [equation_5(m, c, ROWS, TOTALS) for _, m, c in cases]
    means, variances = np.array([m for m, _ in updated]), np.array([np.diag(c) for _, c in updated])
    mean = shares @ means
    assert_allclose(posterior.weights, shares, atol=1e-10)
    assert_allclose(posterior.mean, mean, atol=1e-10)
    assert_allclose(posterior.variance, shares @ (variances + (means - mean) ** 2), atol=1e-10)
    each = stats.norm(means, variances**0.5).logpdf(mean)
    assert_allclose(posterior.log_density(mean), special.logsumexp(each, 0, shares[:, None]), atol=1e-9)
    plane = linalg.null_space(ROWS)
    each = [stats.multivariate_normal(m @ plane, plane.T @ c @ plane).pdf(mean @ plane) for m, c in updated]
    assert_allclose(posterior.joint_log_density(mean), np.log(shares @ each), atol=1e-7)
    draws = posterior.sample(20_000, seed=0)
    assert_allclose([draws.mean(0), draws.var(0)], [mean, posterior.variance], atol=0.02)
    assert relative_residual(draws, W, TOTALS[0]) < 1e-12


def test_each_case_of_a_batch_picks_its_own_component():
    low, high = Gaussian(np.zeros((2, N)), 1e-4), Gaussian(np.ones((2, N)) + X - W @ X, 1e-4)
    posterior = conserve(Mixture([low, high]), Integral(X, total=[0.0, 1.0]))
    assert_allclose(posterior.weights, np.eye(2), atol=1e-12)
    assert_allclose(posterior.sample(50, seed=0).mean(0), [low.mean[0], high.mean[0]], atol=0.01)


def test_equal_pooling_is_the_papers():
    rng = np.random.default_rng(2)
    priors = [make_prior("diagonal", rng, N)[0] for _ in range(4)]
    each = [conserve(prior, *laws()) for prior in priors]
    pooled = conserve(Mixture(priors, pooling="equal"), *laws())
    means = np.array([one.mean for one in each])
    assert_allclose(pooled.mean, means.mean(0))
    assert_allclose(pooled.variance, np.mean([one.variance for one in each], 0) + means.var(0, ddof=1))


@pytest.mark.parametrize("name", ["exact", "noisy", "smooth", "smooth_noisy"])
def test_golden_updates(golden, name):
    data = golden("update")
    prior = Gaussian(data["mean"], data["var"])
    law = Integral(data["x"], total=data["mass"], noise_std=data["noise_var"] ** 0.5 * ("noisy" in name))
    posterior = conserve(smooth(prior, float(data["rho"])) if "smooth" in name else prior, law)
    assert_allclose(
        [posterior.mean, posterior.variance], [data[f"{name}_mean"], data[f"{name}_var"]], atol=1e-10
    )


def test_golden_variants(golden):
    data = golden("update")
    hard = conserve(Gaussian(data["mean"], 1.0), Integral(data["x"], total=data["mass"]))
    assert_allclose(hard.mean, data["hardc_mean"], atol=1e-10)
    prior = smooth(Gaussian(data["mean"], data["var"]))
    law = Integral(data["x"], total=data["mass"], noise_std=data["noise_var"] ** 0.5)
    assert_allclose(conserve(prior, law, Bounds(0)).mean, data["nonneg_mean"], atol=1e-6)
    assert_allclose(conserve(prior, law, Bounds(0), Monotone()).mean, data["monotone_mean"], atol=1e-6)


def test_a_large_field_needs_no_square_matrix():
    n = 200_000
    x, mean = torch.linspace(0, 1, n).double(), torch.ones(n).double()
    for prior in (Gaussian(mean, 1.0, factor=torch.stack([x, x**2], -1)), smooth(Gaussian(mean, 1.0))):
        posterior = conserve(prior, Integral(x, total=2.0))
        assert abs(torch.trapezoid(posterior.sample(1, seed=0)[0], x) - 2) < 1e-12
        assert (posterior.variance < prior.variance).all()
