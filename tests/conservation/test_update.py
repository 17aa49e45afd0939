"""Defaults, awkward priors, kinds of array, and bad input."""

import numpy as np
import pytest
import torch
from dense_reference import equation_5, relative_residual
from numpy.testing import assert_allclose, assert_array_equal

from pdeguard.conservation import (
    Bounds,
    Gaussian,
    Integral,
    Linear,
    Mixture,
    Monotone,
    conserve,
    smooth,
)
from pdeguard.conservation.grids import trapezoid
from pdeguard.errors import InputError

N = 40
X = np.linspace(0, 1, N) ** 2
W = trapezoid(X)
LAW = Integral(X, total=1.0)
FIELD = np.sin(8 * X)


def test_a_plain_array_is_shifted_evenly():
    assert_allclose(conserve(FIELD, LAW), FIELD + 1 - W @ FIELD)


@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e9])
def test_a_noisy_law_moves_a_plain_array_alike_in_any_units(unit):
    variance = (1 / W) / (1 / W).mean() * ((FIELD**2).mean() + (1 / W.sum()) ** 2)
    found = conserve(unit * FIELD, Integral(X, total=unit, noise_std=0.1 * unit))
    assert_allclose(found / unit, equation_5(FIELD, np.diag(variance), W, 1.0, 0.01)[0])


def test_dry_cells_stay_dry():
    wet = FIELD.clip(0)
    assert_allclose(conserve(FIELD, LAW, Bounds(lower=0)), wet / (W @ wet), rtol=1e-12)
    front = conserve((0.5 - X).clip(0) + 0.01 * (X < 0.5) * np.cos(90 * X) ** 2, LAW, Bounds(0), Monotone())
    assert not front[X > 0.5].any() and relative_residual(front, W, 1.0) < 1e-12


def test_a_field_that_is_all_dry_is_filled_evenly():
    assert_allclose(conserve(np.zeros(N), LAW, Bounds(0)), 1)
    assert not conserve(np.zeros(N), LAW.with_total(0), Bounds(0)).any()


def test_dry_cells_fill_only_when_the_wet_ones_are_full():
    assert_allclose(conserve([0.5, 0, 0], Integral(weights=1.0, total=2.0), Bounds(0, 1)), [1, 0.5, 0.5])


def test_certain_cells_move_only_if_they_must():
    u = conserve(Gaussian(FIELD, 1.0 * (X > 0.5)), LAW).mean
    assert_array_equal(u[X <= 0.5], FIELD[X <= 0.5])
    certain = conserve(Gaussian(FIELD, 0.0), LAW)
    assert_allclose([certain.mean, certain.variance], [conserve(FIELD, LAW), np.zeros(N)])


def test_each_member_of_an_ensemble_is_corrected():
    members = FIELD + np.random.default_rng(0).normal(size=(6, 3)) @ [X**0, X, X**2]
    posterior = conserve(Gaussian.from_samples(members), LAW)
    assert_allclose(
        posterior.members, [equation_5(u, np.cov(members.T), W, 1.0)[0] for u in members], atol=1e-12
    )
    assert_allclose(posterior.members.var(0, ddof=1), posterior.variance, atol=1e-12)


@pytest.mark.parametrize("disagreement", [0, 1e-12, 1e-7, 1e-4, 1e-3])
@pytest.mark.parametrize("form", ["members", "covariance"])
def test_an_ensemble_that_agrees_on_a_wrong_total(disagreement, form):
    rng = np.random.default_rng(0)
    members = FIELD + 0.1 * rng.normal(size=(10, N))
    members += (0.9 + disagreement * rng.normal(size=10) - members @ W)[:, None]
    dense = Gaussian(members.mean(0), covariance=np.cov(members.T))
    posterior = conserve(Gaussian.from_samples(members) if form == "members" else dense, LAW)
    assert relative_residual(np.vstack([posterior.mean, posterior.sample(5, seed=0)]), W, 1.0) < 1e-12
    assert abs(posterior.mean - members.mean(0)).max() < 0.4
    assert_allclose(posterior.variance, members.var(0, ddof=1), rtol=0.1)


def test_ensembles_with_nothing_to_learn_or_no_spread():
    members = conserve(np.random.default_rng(0).random((5, N)), LAW)
    assert_allclose(conserve(Gaussian.from_samples(members), LAW).members, members, atol=1e-13)
    assert_allclose(conserve(Gaussian.from_samples([FIELD] * 3), LAW).mean, conserve(FIELD, LAW))


def test_contradictory_laws_give_the_numbers():
    with pytest.raises(ValueError, match=r"contradict.*total of 1;.*total of 1\.001"):
        conserve(FIELD, LAW, LAW.with_total(1.001))
    with pytest.raises(ValueError, match="total is 1, but its weights allow only 0 to 0"):
        conserve(FIELD, Integral(X, total=1.0, mask=X > 2))


@pytest.mark.parametrize("bounds", [[], [Bounds(0)]])
def test_redundant_totals_need_only_agree_to_the_fields_precision(bounds):
    laws = [
        Integral(X, mask=mask, total=np.float32(b))
        for mask, b in ((X < 0.3, 0.1), (X >= 0.3, 0.6), (None, 0.7))
    ]
    assert relative_residual(conserve(FIELD.astype(np.float32), *laws, *bounds), W, 0.7) < 1e-6


def test_a_float32_sum_over_millions_of_cells():
    field = np.random.default_rng(0).uniform(280, 300, 4_000_000).astype(np.float32)
    total = field.sum(dtype=float) * (1 + 3e-6)
    posterior = conserve(Gaussian(field, 1.0), Integral(weights=1.0, total=total))
    assert posterior.mean.dtype == np.float32 and abs(posterior.mean.sum(dtype=float) / total - 1) < 1e-7


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_tensor_keeps_its_precision_and_the_residual_is_its_own(dtype):
    posterior = conserve(Gaussian(torch.tensor(FIELD).to(dtype), 0.1), LAW, Bounds(0.1))
    assert posterior.mean.dtype == posterior.variance.dtype == posterior.sample(2).dtype == dtype
    assert posterior.residual.item() == pytest.approx(posterior.mean.double().numpy() @ W - 1, rel=1e-5)
    assert abs(posterior.residual) < torch.finfo(dtype).eps and posterior.mean.double().min() >= 0.1


@pytest.mark.filterwarnings("error")
def test_any_numpy_array_is_read_and_left_alone():
    frozen = FIELD.copy()
    frozen.flags.writeable = False
    for array in (
        frozen,
        FIELD[::-1].copy()[::-1],
        FIELD.astype(">f8"),
        FIELD.tolist(),
        np.repeat(FIELD, 2)[::2],
    ):
        assert_allclose(conserve(array, LAW), FIELD + 1 - W @ FIELD)
        assert_allclose(conserve(array, LAW, LAW), FIELD + 1 - W @ FIELD)
        assert_array_equal(array, np.sin(8 * X))
    assert_array_equal(conserve(np.array([1, 2]), Integral(weights=1, total=4)), [1.5, 2.5])


@pytest.mark.parametrize("bounds", [[], [Bounds(0)]])
def test_nan_outside_the_mask_stays_and_poisons_nothing(bounds):
    sea = X < 0.7
    members = np.where(sea, np.random.default_rng(0).random((6, N)), np.nan)
    law, bare = (
        Integral(weights=np.where(sea, W, np.nan), mask=sea, total=0.3),
        Integral(weights=W[sea], total=0.3),
    )
    for make in (lambda m: Gaussian(m[0], m[1]), lambda m: Gaussian.from_samples(m, variance=0.1)):
        ours, theirs = conserve(make(members), law, *bounds), conserve(make(members[:, sea]), bare, *bounds)
        assert_allclose([ours.mean[sea], ours.variance[sea]], [theirs.mean, theirs.variance], atol=1e-10)
        assert np.isnan([ours.mean[~sea], ours.variance[~sea], ours.sample(1)[0, ~sea]]).all()
        assert abs(ours.residual) < 1e-14
        assert bounds or ours.joint_log_density(ours.mean) == pytest.approx(
            theirs.joint_log_density(theirs.mean)
        )
    masked = conserve(np.ma.masked_invalid(members[0]), law, *bounds)
    assert_array_equal(masked.mask, ~sea)
    assert_allclose(masked.compressed(), conserve(members[0, sea], bare, *bounds))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conserve(np.where(X > 0.9, np.nan, FIELD), LAW), r"3 NaN.*mask="),
        (lambda: conserve(np.where(X > 0.9, np.inf, FIELD), LAW, Bounds(0, 2)), "3 NaN or infinite"),
        (lambda: conserve(Gaussian(FIELD, np.where(X > 0.9, np.nan, 1)), LAW), "`variance` has 3 NaN"),
        (lambda: conserve(FIELD, LAW.with_total(np.nan)), "`total` has 1 NaN"),
        (lambda: conserve(FIELD, Integral(X, total=1, noise_std=-1)), "negative"),
        (lambda: conserve(FIELD, LAW, Bounds(np.nan)), "at least nan"),
        (lambda: conserve(FIELD[1:], LAW), r"\(40,\).*\(39,\)"),
        (lambda: conserve(np.ones((4, N)), LAW.with_total(np.ones((4, 1)))), r"\(4, 1\).*\(4,\)"),
        (lambda: conserve(FIELD, Integral(X, X, total=1)), "span 2 axes"),
        (lambda: conserve(FIELD, Linear(np.ones((2, 7)))), "7 cells"),
        (lambda: conserve(FIELD, 1.0), "Expected a law"),
        (lambda: conserve(["a"], LAW), "must hold numbers"),
        (lambda: conserve(FIELD * 1j, LAW), "complex"),
        (lambda: conserve(np.ones((N, 0)), LAW), "some values"),
        (lambda: Gaussian(FIELD, X - 0.001), "2 negative"),
        (lambda: Gaussian(FIELD, np.ones(3)), r"\(3,\).*\(40,\)"),
        (lambda: Gaussian(FIELD, 1, factor=np.ones((3, N))), "`factor` has shape"),
        (lambda: Gaussian([0, 0], covariance=[[1, 2], [2, 1]]), "eigenvalue -1"),
        (lambda: Gaussian([0, 0], covariance=[[1, 0], [0.5, 1]]), "asymmetric"),
        (lambda: Gaussian.from_samples([FIELD]), "2 or more"),
        (lambda: Mixture([Gaussian(FIELD, 1)] * 2, [1, -1]), "1 negative"),
        (lambda: smooth(Gaussian.from_samples([FIELD, X])), "`variance` alone"),
        (lambda: Integral([0, 1, 1, 2], total=1), "1 repeated or unsorted"),
        (lambda: Integral([0, 1, 2], period=1.5, total=1), "period of 1.5"),
        (lambda: Integral.on_sphere([0, 180], [0, 10], total=1), "Latitude comes before"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
