"""Labelled arrays."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from gridded import RADIUS, assert_held, drifting, globe, globe_area
from hypothesis import given
from hypothesis import strategies as st

import pdeguard as pg
from pdeguard import conservation
from pdeguard.labelled import Bounds, Gaussian, Integral, budget, cell_weights

DIMS = ("member", "time", "y", "x")
AXIS = np.linspace(0, 1, 4)
# Every dimension has one length, so that only the names can align them.
FIELD = xr.DataArray(
    drifting(4, 4, 4, 4), {"time": AXIS, "y": AXIS**2, "x": AXIS**3}, DIMS, "u", {"units": "m"}
)
WEIGHTS = xr.DataArray(drifting(4, 4, seed=1), {"y": FIELD.y, "x": FIELD.x}, DIMS[2:])
TOTAL = xr.DataArray(24 * drifting(4, 4, seed=2), {"time": AXIS}, DIMS[:2])
ORDERS = st.permutations(DIMS)


@given(ORDERS, ORDERS)
def test_laws_align_by_name_and_by_coordinate(field_order, law_order):
    def turned(array):
        return array.transpose(*law_order, missing_dims="ignore").isel(x=[2, 0, 3, 1], missing_dims="ignore")

    field, lower = FIELD.transpose(*field_order), 0.5 * WEIGHTS
    new = pg.conserve(
        field, Integral(weights=turned(WEIGHTS), total=turned(TOTAL)), Bounds(lower=turned(lower))
    )
    plain = pg.conserve(
        FIELD.data, Integral(weights=WEIGHTS.data, total=TOTAL.data), Bounds(lower=lower.data)
    )
    xr.testing.assert_identical(new.copy(data=field.data), field)
    np.testing.assert_allclose(new.transpose(*DIMS), plain, rtol=1e-10)
    xr.testing.assert_allclose((new * WEIGHTS).sum(("x", "y")), TOTAL, rtol=1e-12, check_dim_order=False)


@given(ORDERS)
def test_coordinates_a_mask_and_nested_integrals(order):
    field, mask = FIELD.transpose(*order), WEIGHTS.T > 1.3
    new = pg.conserve(field, Integral(field.x, field.y, mask=mask, total=TOTAL), Integral(field.x, total=3))
    xr.testing.assert_allclose(new.where(mask, 0).integrate(["x", "y"]), TOTAL, check_dim_order=False)
    np.testing.assert_allclose(new.integrate("x"), 3)


@pytest.mark.parametrize("kind", [Integral, conservation.Integral])
def test_plain_arguments_go_by_position(kind):
    new = pg.conserve(FIELD, kind(weights=WEIGHTS.data, total=TOTAL.data))
    np.testing.assert_allclose((new * WEIGHTS).sum(("x", "y")), TOTAL)


def test_plain_and_labelled_arguments_mix():
    field = FIELD.transpose("y", "member", "x", "time")
    for law in (Integral(weights=WEIGHTS.data, total=TOTAL), Integral(weights=WEIGHTS, total=TOTAL.data)):
        np.testing.assert_allclose((pg.conserve(field, law) * WEIGHTS).sum(("x", "y")), TOTAL)
    plain = pg.conserve(FIELD.data, Integral(FIELD.y, FIELD.x, total=TOTAL))
    np.testing.assert_allclose(FIELD.copy(data=plain).integrate(["x", "y"]), TOTAL)


def test_land_stays_nan_under_weights_of_latitude_alone():
    q = globe().q.astype(np.float32).transpose("lon", "time", "lat")
    q[:3, :, :2] = q[4, 2] = q[:, 3] = np.nan
    weights = np.cos(np.deg2rad(q.lat))
    before = (q * weights).sum(("lat", "lon"))
    new = pg.conserve(q, Integral(weights=weights, mask=q.notnull(), total=before[0]), Bounds(lower=0.1))
    xr.testing.assert_equal(new.isnull(), q.isnull())
    assert new.dtype == np.float32
    assert_held((new * weights).sum(("lat", "lon"))[:3], before[:3], rtol=1e-6)


def test_cell_weights_and_the_sphere():
    dataset = globe().transpose("lon", "lat", "time")
    xr.testing.assert_allclose(cell_weights(dataset.q), globe_area().T)
    new = pg.conserve(dataset.q, Integral.on_sphere(dataset.lat, dataset.lon, radius=RADIUS, total=1e15))
    np.testing.assert_allclose((new * globe_area()).sum(("lat", "lon")), 1e15)
    dataset["size"], dataset.q.attrs["cell_measures"] = globe_area() / 7, "area: size"
    weights = cell_weights(dataset, "q")
    xr.testing.assert_allclose(weights, globe_area().T / 7)
    assert "cell_measures" in weights.source


def test_a_budget_by_name():
    field, flux = FIELD.transpose("x", "time", "y", "member"), TOTAL.T / 10
    new = pg.conserve(field, budget(field.time, field.y, field.x, initial=TOTAL[:, 0], flux=flux))
    expected = TOTAL.isel(time=0, drop=True) + flux.cumulative_integrate("time")
    xr.testing.assert_allclose(new.integrate(["x", "y"]), expected, check_dim_order=False)


def test_a_labelled_posterior_matches_the_plain_one():
    variance, factor = WEIGHTS / 9, xr.DataArray(drifting(2, 4, 4), dims=("rank", "y", "x"))
    field, law = FIELD.transpose("x", "member", "y", "time"), Integral(weights=WEIGHTS, total=TOTAL)
    posterior = pg.conserve(Gaussian(field, variance, factor=factor), law)
    plain = pg.conserve(Gaussian(FIELD.data, variance.data, factor=np.moveaxis(factor.data, 0, -1)), law)
    assert isinstance(posterior, pg.Posterior)
    assert (posterior.mean.dims, posterior.mean.attrs) == (field.dims, field.attrs)
    np.testing.assert_allclose(posterior.mean.transpose(*DIMS), plain.mean)
    np.testing.assert_allclose(posterior.std.transpose(*DIMS), plain.std)
    np.testing.assert_allclose(posterior.log_density(FIELD).transpose(*DIMS), plain.log_density(FIELD.data))
    assert posterior.residual.dims == ("member", "time")
    draws = posterior.sample(3, seed=0)
    assert draws.dims == ("draw", *field.dims)
    np.testing.assert_allclose((draws * WEIGHTS).sum(("x", "y")) / TOTAL, 1)
    np.testing.assert_allclose(
        posterior.joint_log_density(draws), plain.joint_log_density(draws.transpose("draw", *DIMS).data)
    )


def test_an_ensemble_and_a_mixture():
    field, law = FIELD.transpose("x", "member", "y", "time"), Integral(weights=WEIGHTS, total=TOTAL[0])
    members = pg.conserve(Gaussian.from_samples(field, dim="member"), law).members
    assert members.dims == ("member", "x", "y", "time")
    np.testing.assert_allclose((members * WEIGHTS).sum(("x", "y")) / TOTAL[0], 1)
    posterior = pg.conserve(pg.Mixture([Gaussian(field, 0.1), Gaussian(field + 1, 0.2)]), law)
    np.testing.assert_allclose((posterior.mean * WEIGHTS).sum(("x", "y")) / TOTAL[0], 1)
    assert posterior.weights.dims == ("component", "member", "time")


def test_monotone_follows_its_axis():
    field = FIELD[0].transpose("x", "time", "y")
    new = pg.conserve(field, Integral(field.x, total=1), pg.Monotone(axis=0))
    assert (new.diff("x") <= 0).all()
    np.testing.assert_allclose(new.integrate("x"), 1)


def test_saving_a_field_that_was_packed_keeps_the_correction(tmp_path):
    globe().to_netcdf(
        tmp_path / "in.nc", encoding={"q": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}}
    )
    q = xr.load_dataset(tmp_path / "in.nc").q
    pg.conserve(q, Integral(weights=cell_weights(q), total=1e15)).to_netcdf(tmp_path / "out.nc")
    np.testing.assert_allclose(
        (xr.load_dataarray(tmp_path / "out.nc") * globe_area()).sum(("lat", "lon")), 1e15
    )


@pytest.mark.parametrize(
    ("field", "laws", "message"),
    [
        (FIELD.to_dataset(), [Integral(FIELD.x, total=1)], "Dataset"),
        (FIELD, [Integral(weights=WEIGHTS.rename(x="z"), total=1)], "dimension 'z'"),
        (FIELD, [Integral(weights=WEIGHTS[:, :3], total=1)], "no single value at x = 1"),
        (FIELD, [Integral(FIELD.x, total=1), Integral(FIELD.y, total=1)], "must cover"),
        (FIELD, [Integral(FIELD.y, total=1), pg.Linear(np.ones(4), 1)], "Transpose"),
    ],
)
def test_labels_that_do_not_fit_are_refused(field, laws, message):
    with pytest.raises(pg.InputError, match=message):
        pg.conserve(field, *laws)


def test_plain_arrays_do_not_import_xarray():
    code = (
        "import sys, pdeguard as pg, pdeguard.workflows.cluster; from pdeguard.labelled import Integral;"
        "pg.conserve([1.0, 2.0], Integral([0, 1], total=1)); assert not {'xarray', 'pandas'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
