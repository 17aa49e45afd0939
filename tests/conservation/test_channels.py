"""Fixed values, ordered channels and fractions, against dense solutions."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from dense_reference import STRUCTURES, equation_5, make_prior, quadratic_program
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.autograd import gradcheck

from pdeguard.conservation import (
    Bounds,
    DivergenceFree,
    Fixed,
    Fractions,
    Gaussian,
    Integral,
    Mixture,
    Monotone,
    Ordered,
    conserve,
)
from pdeguard.errors import InputError

N = 13
ENDS = np.isin(np.arange(N), [0, 1, N - 1])
VALUES = np.where(ENDS, np.linspace(0.3, 0.7, N), np.nan)


def below(pairs, channels, places):
    """The rows uᵢ - uⱼ in every place."""
    return np.kron([np.eye(channels)[i] - np.eye(channels)[j] for i, j in pairs], np.eye(places))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_fixed_values_are_observations_that_hold_exactly(structure):
    prior, mean, covariance = make_prior(structure, np.random.default_rng(0), N)
    laws = Fixed(VALUES, ENDS), Integral(weights=1.0, total=6.0)
    rows, total = np.vstack([np.eye(N)[ENDS], np.ones(N)]), [*VALUES[ENDS], 6.0]
    expected, spread = equation_5(mean, covariance, rows, total)
    posterior, bounded = conserve(prior, *laws), conserve(prior, *laws, Bounds(0.3, 0.7))
    assert_allclose([posterior.mean, posterior.variance], [expected, np.diag(spread)], atol=1e-9)
    assert_allclose(bounded.mean, quadratic_program(mean, covariance, rows, total, 0.3, 0.7), atol=1e-6)
    draws = posterior.sample(4000, seed=0)
    assert_allclose(np.cov(draws.T), spread, atol=0.15 * spread.max())
    fields = np.vstack([posterior.mean, draws, bounded.mean, bounded.sample(2, seed=0)])
    assert (fields[:, ENDS] == VALUES[ENDS]).all() and abs(fields.sum(1) - 6).max() < 1e-11


def test_a_plain_array_stays_dry_beside_fixed_values():
    field = np.float32([0, np.nan, 1, 0, 3, 0])
    laws = Fixed([0.7, 0.3, 0, 0, 0, 0], np.arange(6) < 2), Integral(weights=1.0, total=9.0), Bounds(0)
    assert_allclose(conserve(field, *laws), [0.7, 0.3, 2, 0, 6, 0], rtol=1e-6)
    assert_array_equal(conserve(field, laws[0], Bounds(0.3, 0.7))[:2], np.float32([0.7, 0.3]))


def test_a_mixture_is_weighed_by_its_totals_given_the_fixed_values():
    low, high = (Gaussian(np.full(N, level), 0.01) for level in (0.0, 1.0))
    posterior = conserve(Mixture([low, high]), Fixed(5.0, ENDS), Integral(weights=1.0, total=15.0))
    assert_allclose(posterior.weights, [1, 0], atol=1e-12)


FORESTS = [[(0, 1)], [(3, 1, 0)], [(0, 2), (1, 2), (2, 3)], [(0, 1), (0, 2, 3)], [(0, 1), (2, 3)]]


@given(st.integers(0, 10**6), st.sampled_from(FORESTS), st.booleans(), st.booleans())
def test_ordered_channels_with_totals_and_bounds(seed, chains, correlated, fixed):
    rng = np.random.default_rng(seed)
    mean, variance, factor = (
        rng.normal(0.5, 0.6, (4, 5)),
        rng.uniform(0.1, 1, (4, 5)),
        rng.normal(size=(20, 1)),
    )
    upper, pinned = rng.uniform(0.6, 1, (4, 5)), (np.arange(20) == 7) * fixed
    laws = [Ordered(*chain, axis=0) for chain in chains] + [Fixed(0.4, pinned.reshape(4, 5))]
    prior = Gaussian(mean, variance, factor=factor.reshape(4, 5, 1) if correlated else None)
    found = conserve(prior, *laws, Bounds(0, upper), Integral(weights=1.0, ndim=2, total=9.0)).mean.ravel()
    rows = below([pair for chain in chains for pair in pairwise(chain)], 4, 5)
    covariance = np.diag(variance.ravel()) + correlated * factor @ factor.T
    sums, total = np.vstack([np.ones(20), pinned]), [9.0, 0.4 * fixed]
    best = quadratic_program(mean.ravel(), covariance, sums, total, 0, upper.ravel(), below=rows)
    assert_allclose(found, best, atol=1e-5)
    assert (rows @ found <= 0).all()


@pytest.mark.parametrize("places", [5, 70])
@pytest.mark.parametrize("others", ["none", "totals", "order"])
@pytest.mark.parametrize("rank", [0, 2])
def test_fractions(places, others, rank):
    """A total for every channel repeats what the fractions say of their sum."""
    rng = np.random.default_rng(0)
    mean, variance = rng.normal(0.3, 0.5, (3, places)), rng.uniform(0.1, 1, (3, places))
    factor, shares = rng.normal(0, 0.3, (3 * places, rank)), places * np.array([0.2, 0.3, 0.5])
    laws = {"none": [], "totals": [Integral(weights=1.0, total=shares)], "order": [Ordered(0, 1, axis=0)]}
    prior = Gaussian(mean, variance, factor=factor.reshape(3, places, rank))
    found = conserve(prior, Fractions(axis=0), *laws[others]).mean
    rows = np.vstack(
        [np.tile(np.eye(places), 3), np.kron(np.eye(3), np.ones(places))[: 2 * (others == "totals")]]
    )
    order = below([(0, 1)], 3, places) if others == "order" else None
    covariance = np.diag(variance.ravel()) + factor @ factor.T
    best = quadratic_program(
        mean.ravel(), covariance, rows, np.r_[np.ones(places), shares][: len(rows)], 0, below=order
    )
    assert_allclose(found.ravel(), best, atol=1e-6)
    assert found.min() == 0 and found.max() <= 1 and abs(found.sum(0) - 1).max() < 1e-12


@pytest.mark.parametrize("axis", [1, -1])
def test_plain_fractions_are_clipped_and_rescaled_where_there_is_sea(axis):
    field = np.random.default_rng(0).normal(0.4, 0.3, (2, 4, 9, 10))
    field[:, 0], field[:, :, 3] = abs(field[:, 0]), np.nan
    expected = field.copy()
    expected[:, :3] = field[:, :3].clip(0) / field[:, :3].clip(0).sum(1, keepdims=True)
    given = np.moveaxis(field, 1, axis)
    masked = conserve(np.ma.masked_invalid(given), Fractions(0, 1, 2, axis=axis)).filled(np.nan)
    for found in (masked, conserve(given, Fractions(0, 1, 2, axis=axis, mask=np.arange(9)[:, None] != 3))):
        assert_allclose(np.moveaxis(found, axis, 1), expected, atol=1e-12)


def test_an_order_within_a_flow():
    x, rng = np.arange(9.0), np.random.default_rng(0)
    law, u = DivergenceFree(x, x, period=9, stencil="staggered"), rng.normal(size=(2, 9, 9))
    rows = law.divergence(np.eye(162).reshape(-1, 2, 9, 9)).reshape(162, -1).T
    best = quadratic_program(u.ravel(), np.eye(162), rows, np.zeros(81), below=below([(0, 1)], 2, 81))
    ours = conserve(u, law, Ordered(0, 1, axis=0)).ravel()
    # The reference can stop short on this degenerate problem, so ours must be feasible and no further away.
    assert np.abs(rows @ ours).max() < 1e-10 and (ours[:81] - ours[81:]).max() < 1e-10
    assert np.linalg.norm(ours - u.ravel()) < np.linalg.norm(best - u.ravel()) + 1e-8


def test_more_equations_than_a_matrix_could_hold():
    rising = np.sort(np.random.default_rng(0).random((9000, 2)), 0)
    found = conserve(
        rising[::-1] * [1, 0.5], Integral(weights=1, total=1), Ordered(0, 1, axis=1), Fixed(0, [0, 0])
    )
    assert_allclose(found.sum(1), 1)
    across = conserve(rising, Integral(weights=1, total=rising.mean(1)), Monotone("increasing", axis=0))
    assert abs(across.sum(1) - rising.mean(1)).max() < 1e-12 and (np.diff(across, axis=0) >= 0).all()


@pytest.mark.parametrize("places", [4, 70])
def test_gradients(places):
    generator = torch.Generator().manual_seed(0)
    mean, variance, factor = torch.rand(3, 3, places, generator=generator).double()
    first = torch.arange(3 * places).reshape(3, -1) == 0

    def update(mean, variance, factor, value):
        prior = Gaussian(2 * mean - 0.5, variance + 0.5, factor=0.3 * factor[..., None])
        return conserve(prior, Fractions(axis=0), Ordered(1, 2, axis=0), Fixed(value, first)).mean

    assert gradcheck(
        update, [x.requires_grad_() for x in (mean, variance, factor, mean.new([0.2]))], fast_mode=True
    )


@pytest.mark.parametrize(
    ("laws", "message"),
    [
        ([Ordered(0, 4, axis=0)], "length 4"),
        ([Ordered(0, 1, axis=0), Ordered(1, 0, axis=0)], "circle"),
        ([Ordered(0, 1, 3, axis=0), Ordered(0, 2, 3, axis=0)], "not both"),
        ([Ordered(0, 1, axis=0), Monotone()], "one axis"),
        ([Fixed(2, 1), Bounds(0, 1)], "at least 2 and at most 1"),
        ([Fixed(2, 1), Integral(weights=1, total=1)], "total is 1, but the fixed values allow only 10 to 10"),
        ([Fixed(np.nan, 1)], "NaN"),
        ([Fractions(axis=0), Bounds(0.3)], "total is 1, but the bounds allow only 1.2 to inf"),
    ],
)
def test_bad_input(laws, message):
    with pytest.raises(InputError, match=message):
        conserve(np.ones((4, 5)), *laws)


@pytest.mark.parametrize("rank", [0, 2])
def test_ordered_fractions_whose_last_total_follows_from_the_others(rank):
    rng = np.random.default_rng(rank)
    prior = Gaussian(rng.random((3, 400)), 0.1, factor=0.2 * rng.normal(size=(3, 400, rank)), ndim=2)
    area, laws = rng.uniform(0.5, 1, 400), (Fractions(axis=0), Ordered(0, 1, axis=0))
    totals = area.sum() * np.array([0.2, 0.3, 0.5])
    found = conserve(prior, *laws, Integral(weights=area, total=totals)).mean
    two = Integral(weights=area * [[1], [1], [0]], total=totals * [1, 1, 0], ndim=1)
    assert_allclose(found, conserve(prior, *laws, two).mean, atol=1e-8)
    assert_allclose(found @ area, totals, rtol=1e-12)
