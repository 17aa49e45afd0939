import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from pdeguard.conservation import Integral, conserve
from pdeguard.conservation.error_model import ErrorModel
from pdeguard.errors import InputError

X = np.linspace(0, 1, 48)
ONES = np.ones(48)
BUMP = np.exp(-(((X - 0.2) / 0.06) ** 2))


def smooth_cases(rng, n):
    return 1.2 + np.sin(2 * np.pi * (X + rng.random((n, 1))))


def at_an_inlet(rng, n):
    u = smooth_cases(rng, n)
    return u, u + 0.3 * BUMP * rng.normal(size=(n, 1)) + 0.01 * rng.normal(size=u.shape)


def in_gain(rng, n):
    u = smooth_cases(rng, n)
    return u, u * (1 + 0.1 * rng.normal(size=(n, 1))) + 0.01 * rng.normal(size=u.shape)


def in_offset(rng, n):
    u = smooth_cases(rng, n)
    return u, u + 0.1 * rng.normal(size=(n, 1)) + 0.01 * rng.normal(size=u.shape)


def at_a_moving_front(rng, n):
    front = rng.uniform(0.1, 0.9, size=(n, 1))
    return np.tanh((front - X) / 0.02), np.tanh((front + 0.003 * rng.normal(size=(n, 1)) - X) / 0.02)


def dense(errors, prediction):
    _, variance, factor = errors.moments(torch.tensor(prediction))
    return (torch.diag(variance) + factor @ factor.T).numpy()


@pytest.mark.parametrize(
    ("source", "left"), [(at_an_inlet, 0.03), (in_gain, 0.02), (in_offset, 0.02), (at_a_moving_front, 0.15)]
)
def test_correction_goes_where_the_model_is_wrong(source, left):
    rng = np.random.default_rng(0)
    errors = ErrorModel.fit(*source(rng, 200))
    u, truth = source(rng, 200)
    fixed = conserve(errors(u), Integral(weights=ONES, total=truth.sum(axis=1))).mean
    assert isinstance(fixed, np.ndarray)
    assert np.mean((fixed - truth) ** 2) < left * np.mean((u - truth) ** 2)


def test_recovers_a_known_bias_and_covariance():
    rng = np.random.default_rng(1)
    factor, std = np.stack([BUMP, 0.5 * np.cos(6 * X)], axis=1), 0.1 + 0.2 * X
    u = smooth_cases(rng, 2000)
    truth = u + X + rng.normal(size=(2000, 2)) @ factor.T + std * rng.normal(size=u.shape)
    errors = ErrorModel.fit(u, truth)
    covariance = np.diag(std**2) + factor @ factor.T
    np.testing.assert_allclose(errors.bias, X, atol=0.08)
    assert np.linalg.norm(dense(errors, u[0]) - covariance) < 0.15 * np.linalg.norm(covariance)


def test_finds_no_structure_in_white_noise():
    rng = np.random.default_rng(2)
    u = rng.random((16, 500))
    errors = ErrorModel.fit(u, u + rng.normal(size=u.shape))
    assert errors.factor.shape[-1] == 0
    assert errors.bias.abs().max() < 0.15  # the plain mean reaches 0.75
    np.testing.assert_allclose(np.diag(dense(errors, u[0])), 1, atol=0.3)


def test_without_bias_the_mean_error_steers_the_correction():
    rng = np.random.default_rng(3)
    u = smooth_cases(rng, 64)
    errors = ErrorModel.fit(u, u + BUMP + 0.01 * rng.normal(size=u.shape), bias=False)
    assert (errors(u).mean == u).all()
    fixed = conserve(errors(u[0]), Integral(weights=ONES, total=(u[0] + BUMP).sum())).mean
    np.testing.assert_allclose(fixed, u[0] + BUMP, atol=0.08)


@given(st.integers(0, 100), st.integers(-14, 8))
def test_each_channel_may_have_its_own_units(seed, exponent):
    rng = np.random.default_rng(seed)
    u, truth = np.stack([in_gain(rng, 16), at_an_inlet(rng, 16)], axis=2)
    units = np.array([[1.0], [10.0**exponent]])

    def spread(scale):
        return ErrorModel.fit(u * scale, truth * scale)(u * scale).variance / scale**2

    np.testing.assert_allclose(spread(units), spread(1.0), rtol=1e-5)


def test_land_exact_channels_and_gaps():
    rng = np.random.default_rng(4)
    u, truth = np.stack([in_gain(rng, 100), in_gain(rng, 100)], axis=2)
    u[:, :, :5] = truth[:, :, :5] = truth[3] = truth[::7, 0, 20] = np.nan
    truth[:, 1] = u[:, 1]
    prior = ErrorModel.fit(u, truth)(u[1])
    assert (prior.variance[1, 5:] == 0).all()
    fixed = conserve(prior, Integral(weights=X > 0.1, total=np.nansum(truth[1], axis=1))).mean
    np.testing.assert_allclose(fixed, truth[1], atol=0.04)


def test_a_large_field_needs_no_square_matrix():
    generator = torch.Generator().manual_seed(0)
    u = torch.rand(8, 256, 512, generator=generator)  # its covariance would take 137 GB
    errors = ErrorModel.fit(u, u + 0.1 * torch.randn(u.shape, generator=generator))
    prior = errors(u[0])
    assert prior.mean.dtype == torch.float32
    assert prior.variance.mean() == pytest.approx(0.01, rel=0.15)


def test_survives_safetensors_and_half_precision(tmp_path):
    u, truth = at_an_inlet(np.random.default_rng(5), 40)
    errors = ErrorModel.fit(1e8 * u, 1e8 * truth)
    safetensors.torch.save_file(errors.state_dict(), tmp_path / "errors.safetensors")
    loaded = ErrorModel(**safetensors.torch.load_file(tmp_path / "errors.safetensors")).half()
    np.testing.assert_array_equal(dense(loaded, 1e8 * u[0]), dense(errors, 1e8 * u[0]))
    assert {(part.device.type, part.dtype) for part in loaded.to("meta", torch.half).buffers()} == {
        ("meta", torch.float64)
    }


U, TRUTH = in_gain(np.random.default_rng(6), 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ErrorModel.fit(U[:7], TRUTH[:7]), "at least 8 .* has 7"),
        (lambda: ErrorModel.fit(U[0], TRUTH[0]), r"\(cases, \*field\)"),
        (lambda: ErrorModel.fit(U, TRUTH.T), "same axes"),
        (lambda: ErrorModel.fit(U, U), "no error"),
        (lambda: ErrorModel.fit(U, TRUTH, max_rank=-1), "negative"),
        (lambda: ErrorModel.fit(U, TRUTH)(U[:, :40]), r"shape \(48,\)"),
    ],
)
def test_refuses(call, message):
    with pytest.raises(InputError, match=message):
        call()
