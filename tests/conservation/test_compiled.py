"""The compiled kernel against the general path, which shares no arithmetic with it."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from dense_reference import relative_residual
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.testing import assert_close

from pdeguard.conservation import Bounds, Gaussian, Integral, Linear, conserve
from pdeguard.conservation.grids import trapezoid

N = 40
X = np.linspace(0, 1, N) ** 2
W = trapezoid(X)
PINNED = np.where(np.arange(N) == 3, 0.7, np.nan)

BOUNDS = {
    "none": [],
    "constant": [Bounds(0.1, 0.9)],
    "by problem": [Bounds([[0.0], [-np.inf], [0.2]], 0.9)],
    "by cell": [Bounds(0.2 * X, 0.9 + 0.1 * X * [[0], [1], [2]])],
    "in some cells": [Bounds(np.where(X > 0.3, 0.1, -np.inf), np.where(X < 0.6, 0.9, np.inf))],
    "pinned": [Bounds(np.nan_to_num(PINNED, nan=0.0), np.nan_to_num(PINNED, nan=np.inf))],
}


def only_loops():
    return patch(
        "pdeguard.conservation.solvers.newton.Gauge", side_effect=AssertionError("the loop declined")
    )


def no_loops():
    return patch("pdeguard.conservation.solvers.single_total.Run.solved", return_value=None)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("bounds", BOUNDS)
def test_means_and_gradients(bounds, plain):
    rng = np.random.default_rng(0)
    totals = np.array([0.5, 0.45, 0.55])
    given = rng.normal(0.5, 0.4, (3, N)), rng.uniform(0.1, 1, (3, N)), W, totals
    upstream = torch.tensor(rng.normal(size=(3, N)))

    def run():
        mean, variance, weights, total = leaves = [torch.tensor(x, requires_grad=True) for x in given]
        result = conserve(
            mean if plain else Gaussian(mean, variance),
            Integral(weights=weights, total=total),
            *BOUNDS[bounds],
        )
        u = result if plain else result.mean
        return u, torch.autograd.grad(u, leaves, upstream, allow_unused=True, materialize_grads=True)

    with only_loops():
        compiled = run()
    with no_loops():
        assert_close(compiled, run(), atol=1e-9, rtol=1e-8)


@pytest.mark.parametrize("prior", ["plain", "diagonal", "low rank"])
@pytest.mark.parametrize("bounds", [[], [Bounds(-0.2, 1.2)], [Bounds([[[0]], [[-1]], [[0.1]]], 2)]])
@pytest.mark.parametrize("shape", [(3, 4), (3, 3, 4)])
def test_second_derivatives_noise_and_inputs_that_a_batch_shares(prior, bounds, shape):
    rng = np.random.default_rng(1)
    weights = (1 + rng.random(shape)) / 12
    total = (weights * rng.uniform(0.3, 0.9, (3, 4))).sum((-2, -1))
    given = rng.normal(0.5, 1, (3, 3, 4)), 0.1 + rng.random(shape), rng.normal(0, 0.5, (*shape, 2))

    def run():
        leaves = [
            torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (*given, weights, total, 0.05)
        ]
        mean, variance, factor, w, b, noise = leaves
        noise = 0.0 if prior == "plain" else noise
        laws = [Integral(weights=w, total=b, noise_std=noise, ndim=2), *bounds]
        gaussian = Gaussian(mean, variance + mean**2, factor=factor if prior == "low rank" else None)
        u = conserve(mean, *laws) if prior == "plain" else conserve(gaussian, *laws).mean
        loss = (u**3).sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
        (again,) = torch.autograd.grad(loss, mean, create_graph=True)
        return u, first, again, torch.autograd.grad(again.square().sum(), mean)

    compiled = run()
    with no_loops():
        assert_close(compiled, run(), atol=1e-9, rtol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_low_rank_prior_within_bounds(dtype):
    rng = np.random.default_rng(0)
    mean, factor = (rng.normal(0.5, 0.5, shape).astype(dtype) for shape in [(3, N), (3, N, 4)])

    def run():
        return conserve(Gaussian(mean, 0.05, factor=factor), Integral(X, total=0.5), Bounds(0.1, 0.7))

    with only_loops():
        compiled = run()
    assert compiled.mean.dtype == dtype and compiled.mean.astype(float).max() <= 0.7
    with no_loops():
        general = run()
        assert_allclose([compiled.mean, compiled.variance], [general.mean, general.variance], atol=1e-7)


@pytest.mark.parametrize("bounds", ["none", "by cell"])
def test_the_rest_of_a_posterior(bounds):
    rng = np.random.default_rng(1)
    prior = Gaussian(rng.normal(0.5, 0.4, (3, N)), rng.uniform(0.01, 0.1, N))

    def run():
        posterior = conserve(prior, Integral(X, total=0.5), *BOUNDS[bounds])
        return np.stack([posterior.variance, posterior.std, *posterior.sample(3, seed=0)])

    compiled = run()
    with no_loops():
        assert_allclose(compiled, run(), atol=1e-10)


@given(st.integers(0, 10**6), st.sampled_from([np.float32, np.float64]), st.booleans(), st.booleans())
def test_any_units_and_precision(seed, dtype, bounded, plain):
    rng = np.random.default_rng(seed)
    unit, area = 10.0 ** rng.integers(-12, 12), 10.0 ** rng.integers(-10, 11) * rng.random(N) * (X > 0.1)
    field, variance = (
        (unit * rng.normal(0.5, 1, (3, N))).astype(dtype),
        (unit**2 * rng.random(N)).astype(dtype),
    )
    total = unit * area.sum() * rng.uniform(0.1, 1.5, 3)
    laws = [Integral(weights=area, total=total), *[Bounds(0, 2 * unit)] * bounded]

    def run():
        return conserve(field, *laws) if plain else conserve(Gaussian(field, variance), *laws).mean

    compiled, tolerance = run(), 1e-6 if dtype == np.float32 else 1e-12
    with no_loops():
        general = run()
    assert max(relative_residual(u, area, total) for u in (compiled, general)) < tolerance
    assert_allclose(compiled / unit, general / unit, atol=10 * tolerance)


@pytest.mark.parametrize("plain", [False, True])
def test_a_row_that_starts_with_every_cell_held(plain):
    """As an untrained network's output can."""
    given = np.stack([-0.1 - X, np.cos(9 * X)])

    def run():
        mean = torch.tensor(given, requires_grad=True)
        result = conserve(mean if plain else Gaussian(mean, 0.1 + X), Integral(X, total=0.2), Bounds(0))
        u = result if plain else result.mean
        return u, torch.autograd.grad(u.square().sum(), mean)

    with only_loops():
        compiled = run()
    with no_loops():
        assert_close(compiled, run(), atol=1e-9, rtol=1e-8)


@pytest.mark.parametrize("prior", ["plain", "diagonal", "low rank"])
@pytest.mark.parametrize("segment", [7, 25])  # shorter than half a row, or not
def test_threads_change_no_result(prior, segment, monkeypatch):
    rng = np.random.default_rng(3)
    mean, factor = rng.normal(0.5, 0.4, (3, N)), rng.normal(0, 0.2, (3, N, 2))
    laws = Integral(X, total=0.5), *BOUNDS["by cell"]

    def run(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        gaussian = Gaussian(mean, 0.1 + X, factor=factor if prior == "low rank" else None)
        return conserve(mean, *laws) if prior == "plain" else conserve(gaussian, *laws).mean

    whole = run(1)
    for module in ("compiled.threads", "solvers.single_total"):
        monkeypatch.setattr(f"pdeguard.conservation.{module}.SEGMENT", segment)
    with only_loops():
        assert np.array_equal(run(1), run(3))
        assert_allclose(run(3), whole, atol=1e-12)
    mean[-1, -1] = np.inf
    with pytest.raises(ValueError, match="1 NaN or infinite"):
        run(3)


def test_a_matrix_over_two_axes_and_land_under_partial_bounds():
    rng = np.random.default_rng(2)
    field, matrix = rng.random((3, 5, 8)), rng.random((3, 1, N))
    sea = np.where(X > 0.1, field.reshape(3, N), np.nan)

    def run():
        coast = conserve(sea, Integral(X, mask=X > 0.1, total=0.3), *BOUNDS["in some cells"])
        return [conserve(field, Linear(matrix, 9.0), Bounds(0.1)).reshape(3, N), coast]

    with only_loops():
        compiled = run()
    with no_loops():
        assert_allclose(compiled, run(), atol=1e-12)


@pytest.mark.parametrize("fault", [2.0, np.nan])
def test_one_cell_with_no_room_is_refused(fault):
    laws = [Integral(X, total=0.5)]
    with pytest.raises(ValueError, match="no room in 1 of"):
        conserve(Gaussian(np.full((1, N), 0.4), 1.0), *laws, Bounds(np.where(np.arange(N) == 5, fault, 0), 1))
