"""Bands and error models of DataArrays give what those of plain arrays give, in any order of the labels."""

import numpy as np
import pytest
import xarray as xr
from safetensors.torch import load, save

import pdeguard as pg

RNG = np.random.default_rng(0)
GRID = {"name": ["u", "v"], "lat": np.linspace(0, 80, 9)}
SEA = xr.DataArray(GRID["lat"] > 0, {"lat": GRID["lat"]})
PREDICTIONS = xr.DataArray(RNG.random((60, 2, 9)), GRID, ("case", *GRID), "q").where(SEA)
TRUTHS = PREDICTIONS + RNG.normal(size=PREDICTIONS.shape) * (1 + GRID["lat"] / 10)


def turned(array):
    return array.isel(lat=slice(None, None, -1), name=[1, 0]).transpose("lat", ...)


@pytest.mark.parametrize("options", [{}, {"symmetric": False, "upper": 99}, {"bins": [0.5]}])
def test_a_band_follows_the_labels(options):
    band = pg.Band.fit(turned(PREDICTIONS), TRUTHS, std=1 + PREDICTIONS.lat, dim="case", **options)
    plain = pg.Band.fit(PREDICTIONS.values, TRUTHS.values, std=1 + GRID["lat"], **options)
    for new in (PREDICTIONS[0], turned(PREDICTIONS[0])):
        for edge, expected in zip(
            band(new, 1 + new.lat), plain(PREDICTIONS.values[0], 1 + GRID["lat"]), strict=True
        ):
            xr.testing.assert_identical(edge.copy(data=new.data), new)
            np.testing.assert_allclose(edge.sel(GRID).transpose(*GRID), expected)
            assert edge.sel(lat=0).isnull().all()


def test_another_grid_is_refused():
    band = pg.Band.fit(PREDICTIONS, TRUTHS)
    with pytest.raises(pg.InputError, match="no single value at lat"):
        band(PREDICTIONS.assign_coords(lat=GRID["lat"] + 1))
    curved = PREDICTIONS.rename(lat="j").drop_vars("j").assign_coords(lat=("j", GRID["lat"]))
    with pytest.raises(pg.InputError, match="`lat` differs"):
        pg.Band.fit(curved, TRUTHS.values)(curved[..., ::-1])


def test_an_error_model_keeps_labels_and_land_through_a_file():
    errors = pg.ErrorModel(**load(save(pg.ErrorModel.fit(PREDICTIONS, turned(TRUTHS)).state_dict())))
    fixed = pg.conserve(errors(turned(PREDICTIONS[:3])), pg.Integral(weights=SEA * 0 + 1, total=2))
    plain = pg.ErrorModel.fit(PREDICTIONS.values, TRUTHS.values)(PREDICTIONS.values[:3])
    expected = pg.conserve(plain, pg.Integral(weights=np.ones(9), mask=SEA.values, total=2))
    np.testing.assert_allclose(fixed.mean.sel(GRID).transpose("case", *GRID), expected.mean)
    assert fixed.mean.dims == turned(PREDICTIONS).dims
