import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pdeguard.conformal.bands import Band
from pdeguard.errors import InputError

PROFILE = np.linspace(0.1, 2, 12)


def cases(rng, n):
    """Predictions, truths and std. Errors have heavy tails, and differ by case and by cell."""
    std = rng.lognormal(size=(n, 1))
    truths = rng.normal(size=(n, 12))
    return truths + std * PROFILE * rng.standard_t(3, size=(n, 12)), truths, std


def inside(band, predictions, truths, std=None):
    lower, upper = band(predictions, std)
    return (lower <= truths) & (truths <= upper)


@pytest.mark.parametrize("simultaneous", [False, True])
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("n", [19, 199])
def test_coverage_over_repeated_calibrations(simultaneous, relative, n):
    rng = np.random.default_rng(0)
    shares = []
    for _ in range(300):
        predictions, truths, std = cases(rng, n + 100)
        old, new = (std[:n], std[n:]) if relative else (None, None)
        band = Band.fit(predictions[:n], truths[:n], std=old, simultaneous=simultaneous)
        hits = inside(band, predictions[n:], truths[n:], new)
        shares.append(hits.all(axis=1).mean() if simultaneous else hits.mean())
    error = 3 * np.std(shares) / np.sqrt(len(shares))
    assert 0.9 - error <= np.mean(shares) <= 0.91 + error


@given(st.integers(0, 1000), st.integers(10, 25), st.booleans())
def test_few_cases_of_any_set_fall_outside_the_band_of_the_others(seed, n, simultaneous):
    """The counting argument behind the guarantee, which holds for every set of cases."""
    predictions, truths, _ = cases(np.random.default_rng(seed), n)
    hits = []
    for i in range(n):
        band = Band.fit(np.delete(predictions, i, 0), np.delete(truths, i, 0), simultaneous=simultaneous)
        hits.append(inside(band, predictions[i], truths[i]))
    shares = np.mean(np.all(hits, axis=1) if simultaneous else hits, axis=0)
    assert np.all(shares >= 0.9)


def test_simultaneous_band_follows_each_channels_units():
    predictions, truths, _ = cases(np.random.default_rng(1), 80)
    predictions, truths = predictions.reshape(40, 2, 12), truths.reshape(40, 2, 12)
    units = np.array([[1e5], [1e-12]])
    plain = Band.fit(predictions, truths, simultaneous=True)
    scaled = Band.fit(predictions * units, truths * units, simultaneous=True)
    np.testing.assert_allclose(scaled.width, plain.width.numpy() * units)


def test_a_front_that_hits_a_new_cell_in_each_case_gives_a_finite_band():
    band = Band.fit(np.eye(20, 50), np.zeros((20, 50)), simultaneous=True)
    assert (band.width >= 1).all() and (band.width < 10).all()


@pytest.mark.parametrize("simultaneous", [False, True])
@pytest.mark.parametrize("filled", [np.nan, 0.0])
def test_land_stays_nan_and_changes_nothing(simultaneous, filled):
    predictions, truths, _ = cases(np.random.default_rng(2), 30)
    predictions, truths = predictions.reshape(30, 3, 4), truths.reshape(30, 3, 4)
    sea = Band.fit(predictions[:, 1:], truths[:, 1:], simultaneous=simultaneous)
    predictions[:, 0], truths[:, 0] = np.nan, filled
    lower, _ = Band.fit(predictions, truths, simultaneous=simultaneous)(np.zeros((3, 4)))
    assert np.isnan(lower[0]).all()
    np.testing.assert_allclose(lower[1:], -sea.width)


def test_a_gap_is_left_out_but_a_nan_prediction_is_a_miss():
    predictions, truths = np.tile(np.arange(1.0, 20)[:, None], 4), np.zeros((19, 4))
    truths[:10, 1] = truths[:11, 2] = predictions[0, 3] = np.nan
    assert Band.fit(predictions, truths).width.tolist() == [18, 19, np.inf, 19]


def test_dry_cells_with_no_spread_get_no_width():
    predictions, truths, std = cases(np.random.default_rng(3), 30)
    wet = truths > 0
    band = Band.fit(predictions * wet, truths * wet, std=std * wet, simultaneous=True)
    lower, upper = band(predictions * wet, std * wet)
    assert ((upper > lower) == wet).all()


def test_kind_and_precision_are_kept():
    predictions, truths, _ = cases(np.random.default_rng(4), 30)
    band = Band.fit(list(torch.tensor(predictions)), truths[::-1][::-1])
    expected, _ = band(predictions)
    tensor, _ = band(torch.tensor(predictions, dtype=torch.float32))
    array, _ = band(predictions.astype(np.float32))
    masked, _ = band(np.ma.masked_greater(predictions, 1))
    assert tensor.dtype == torch.float32 and array.dtype == np.float32
    np.testing.assert_allclose(tensor, expected, atol=1e-5)
    assert (masked.mask == (predictions > 1)).all()


def test_one_number_for_each_case():
    assert Band.fit(np.arange(19), np.zeros(19), simultaneous=True)(100.0) == (83, 117)


ONES, ZEROS = np.ones((30, 4)), np.zeros((30, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Band.fit(ONES, ZEROS, coverage=0.98), "98% band needs at least 49 .* has 30"),
        (lambda: Band.fit(ONES[:0], ZEROS[:0]), "has 0"),
        (lambda: Band.fit(ONES, ZEROS, coverage=90), "between 0 and 1"),
        (lambda: Band.fit(ONES, ZEROS[:, :1]), r"\(30, 4\) and the truths \(30, 1\)"),
        (lambda: Band.fit(ONES * np.nan, ZEROS), "None of the 30"),
        (lambda: Band.fit(ONES * 1j, ZEROS), "real"),
        (lambda: Band.fit(ONES, ZEROS, std=-ONES), "120 negative"),
        (lambda: Band.fit(ONES, ZEROS, std=np.ones(30)), "does not broadcast"),
        (lambda: Band.fit(ONES, ZEROS, std=ZEROS), "30 have .* `std` is zero"),
        (lambda: Band.fit(ONES, ZEROS, std=ONES)(ONES), "fitted with `std`"),
        (lambda: Band.fit(ONES, ZEROS)(ONES[:, :1]), "last axes"),
    ],
)
def test_refuses(call, message):
    with pytest.raises(InputError, match=message):
        call()


def rain(cases, seed):
    """Mostly dry, with errors that grow with the amount and lean upward."""
    rng = np.random.default_rng(seed)
    predictions = rng.gamma(0.3, 5, (cases, 40))
    return predictions, predictions * rng.lognormal(0, 0.5, predictions.shape)


@pytest.mark.parametrize("by", ["prediction", "truth", "groups"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_heavy_rain_is_covered_once_it_is_a_group(by, symmetric):
    known, (predictions, truths) = rain(800, 0), rain(2000, 1)
    heavy = (truths if by == "truth" else predictions) >= 10
    how = {"groups": known[0] >= 10} if by == "groups" else {"bins": [1, 10], "by": by}

    def covered(band, *groups):
        lower, upper = band(predictions, None, *groups)
        assert lower.min() >= 0
        return ((lower <= truths) & (truths <= upper))[heavy].mean()

    assert covered(Band.fit(*known, lower=0)) < 0.4
    grouped = Band.fit(*known, lower=0, symmetric=symmetric, **how)
    assert 0.86 < covered(grouped, *[heavy] * (by == "groups")) < (1 if by == "truth" else 0.94)


def test_an_asymmetric_band_misses_alike_on_both_sides():
    known, fresh = (np.random.default_rng(seed).exponential(size=(4000, 10)) for seed in (0, 1))
    lower, upper = Band.fit(0 * known, known, symmetric=False)(np.zeros(10))
    np.testing.assert_allclose([lower.mean(), upper.mean()], -np.log([0.95, 0.05]), rtol=0.1)
    for options in ({"symmetric": False}, {"groups": np.arange(10) % 2}):
        lower, upper = Band.fit(0 * known, known, simultaneous=True, **options)(
            0 * fresh, groups=options.get("groups")
        )
        assert 0.88 < ((lower <= fresh) & (fresh <= upper)).all(1).mean() < 0.97


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"upper": 5}, "beyond `upper`"),
        ({"bins": [1e4]}, "Group 1 has values in 0"),
        ({"bins": [2, 1]}, "rising"),
        ({"groups": 0.5}, "whole numbers"),
        ({"by": "truth"}, "`bins`"),
    ],
)
def test_refuses_bounds_and_groups_that_cannot_serve(options, message):
    with pytest.raises(InputError, match=message):
        Band.fit(*rain(50, 0), **options)
