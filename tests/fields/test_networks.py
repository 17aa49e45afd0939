import gpytorch
import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

from pdeguard.fields import anp
from pdeguard.fields.data import Gridded, draw, random_layout
from pdeguard.fields.model import NETWORKS, new_network
from pdeguard.training.loop import seeded


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def shaken(kind):
    """A network in which no weight is still zero."""
    network = new_network(kind).requires_grad_(False).eval()
    for parameter in network.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("count", [1, 30])
def test_neither_the_order_of_points_nor_the_batch_matters(kind, count):
    network, context, points = shaken(kind), torch.rand(3, count, 3), torch.rand(3, 2, 7, 2)
    mean, variance = network(context, points).moments()
    alone = network(context[1:2, torch.randperm(count)], points[1:2, 1:]).moments()
    torch.testing.assert_close(alone, (mean[1:2, 1:], variance[1:2, 1:]), atol=1e-4, rtol=1e-3)


def test_the_copula_matches_a_dense_normal_density():
    score, loading = torch.randn(1, 12).double(), torch.rand(1, 12, anp.RANK).double() / 2
    correlation = (loading[0] @ loading[0].T).fill_diagonal_(1)
    expected = -multivariate_normal(cov=correlation).logpdf(score[0]) / 12 - np.log(2 * np.pi) / 2
    assert anp._copula_loss(score, loading).item() == pytest.approx(expected)


@pytest.mark.parametrize("n", [10, 80])
def test_the_gaussian_process_matches_gpytorchs_exact_posterior(n):
    network, context = shaken("gp"), torch.rand(1, 25, 3).double()
    points = torch.stack([torch.full((n,), 0.3), torch.linspace(0, 1, n)], -1).double()

    class Exact(gpytorch.models.ExactGP):
        def forward(self, where):
            return gpytorch.distributions.MultivariateNormal(0 * where[:, 0], network.kernel(where))

    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = network._noise()
    expected = likelihood(Exact(context[0, :, :2], context[0, :, 2], likelihood).eval()(points))
    mean, variance, factor = (part[0, 0] for part in network(context, points[None, None]).pooled())
    covariance = variance.diag() + factor @ factor.T
    torch.testing.assert_close((mean, covariance.diag()), (expected.mean, expected.variance))
    torch.testing.assert_close(covariance, expected.covariance_matrix, atol=5e-3, rtol=0)


def test_the_ensemble_has_the_moments_of_its_members_mixture():
    network, context, points = shaken("ensemble"), torch.rand(2, 9, 3), torch.rand(2, 1, 5, 2)
    moments = [member(context, points).moments() for member in network.members]
    means, variances = map(torch.stack, zip(*moments, strict=True))
    expected = means.mean(0), variances.mean(0) + means.var(0, correction=0)
    torch.testing.assert_close(network(context, points).moments(), expected)


def test_gridded_solutions_are_observed_at_their_nodes_and_split_apart():
    t, x = torch.tensor([0.0, 1, 4]).double(), torch.tensor([-1.0, 0, 0.5, 3]).double()
    solutions = Gridded(t, x, 100 * torch.arange(20.0)[:, None, None] + 10 * t[:, None] + x)
    seen = []
    for part in solutions.split():
        t, x, u = torch.cat(draw(part, random_layout(300), 5), 1).unbind(-1)
        function = (u - 10 * t - x) / 100
        assert (function == function[:, :1].round()).all()
        seen.append(set(function[:, 0].tolist()))
    assert (len(seen[0]), len(seen[1]), seen[0] & seen[1]) == (18, 2, set())
