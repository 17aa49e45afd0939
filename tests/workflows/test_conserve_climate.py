"""NetCDF and Zarr with CF metadata."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from gridded import LAT, LON, assert_held, drifting, globe, globe_area

import pdeguard as pg
from pdeguard.io.gridded import blocks

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
FORMATS = ["NETCDF4", "NETCDF3_CLASSIC", 2, 3]


@pytest.fixture
def correct(tmp_path):
    """Saves a dataset and corrects `q`. Gives the input and output as xarray reads them, and the drift."""

    def run(dataset, kind="NETCDF4", encoding=None, **options):
        suffix = ".nc" if isinstance(kind, str) else ".zarr"
        paths = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
        if suffix == ".nc":
            dataset.to_netcdf(paths[0], format=kind, encoding=encoding)
        else:
            dataset.to_zarr(paths[0], zarr_format=kind, encoding=encoding, mode="w")
        (drift,) = pg.conserve_file(*paths, var="q", **options)
        return *(xr.load_dataset(path) for path in paths), drift

    return run


def total(field, weights=None):
    return (field.astype(float) * (globe_area() if weights is None else weights)).sum(("lat", "lon"))


@pytest.mark.parametrize("kind", FORMATS)
def test_the_total_is_held_and_nothing_else_changes(correct, kind):
    dataset = globe().assign(label=("time", list("abcd")), scalar=3)
    old, new, drift = correct(dataset, kind)
    assert_held(total(new.q), total(old.q))
    xr.testing.assert_identical(new.assign(q=new.q.copy(data=old.q.data)), old)
    np.testing.assert_allclose(drift.before.total, total(old.q))
    assert drift.drift_before == pytest.approx(float(abs(1 - total(old.q)[0] / total(old.q)).max()), rel=0.1)
    assert drift.drift_after < 1e-12


def test_descending_latitudes_any_axis_order_and_letter_case(correct):
    dataset = globe().isel(lat=slice(None, None, -1)).transpose("lon", "time", "lat")
    old, new, drift = correct(dataset.rename(lat="LAT", lon="Longitude", time="Time", q="Q"), total=5e14)
    assert new.Q.dims == old.Q.dims
    np.testing.assert_allclose(total(new.Q.rename(LAT="lat", Longitude="lon")), 5e14, rtol=1e-12)
    assert drift.over == ("Longitude", "LAT")


def test_latitudes_at_the_poles_own_half_a_band(correct):
    old, new, _ = correct(globe().assign_coords(lat=np.linspace(90, -90, 6)))
    edges = np.sin(np.deg2rad([90, 72, 36, 0, -36, -72, -90]))
    bands = xr.DataArray(-np.diff(edges), dims="lat")
    assert_held(total(new.q, bands), total(old.q, bands))


@pytest.mark.parametrize("values", [2**22, 100, 10])
def test_members_and_levels_each_keep_their_total_in_blocks_of_any_size(correct, monkeypatch, values):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", values)
    dataset = globe().assign(q=(("member", "lat", "time", "lev", "lon"), drifting(2, 6, 4, 3, 8, time=2)))
    old, new, _ = correct(dataset)
    assert_held(total(new.q), total(old.q), axis=1)


def test_a_total_that_could_be_per_level_asks(correct):
    dataset = globe().expand_dims(lev=[850, 500])
    with pytest.raises(pg.InputError, match="--over lat,lon for each, or --over lev,lat,lon"):
        correct(dataset, total=1e15)
    np.testing.assert_allclose(total(correct(dataset, total=1e15, over="lat,lon")[1].q), 1e15)


def test_forecasts_are_held_along_their_lead_time(correct):
    dataset = globe().assign(q=(("time", "step", "lat", "lon"), drifting(4, 3, 6, 8, time=1)))
    old, new, _ = correct(dataset)
    assert_held(total(new.q), total(old.q), axis=1)


def test_first_is_the_earliest_time(correct):
    old, new, _ = correct(globe().isel(time=slice(None, None, -1)))
    assert_held(total(new.q)[::-1], total(old.q)[::-1])


@pytest.mark.parametrize(
    ("methods", "summed"),
    [
        ("area: sum", True),
        ("time: mean lat: lon: sum", True),
        ("area: mean time: sum (interval: 1 hr)", False),
    ],
)
def test_a_sum_over_each_cell_is_not_weighted_again(correct, methods, summed):
    dataset = globe().assign(area=globe_area())
    dataset.q.attrs |= {"cell_methods": methods, "cell_measures": "area: area"}
    old, new, _ = correct(dataset)
    assert_held(*(total(d.q, 1 if summed else None) for d in (new, old)))


def test_weights_come_from_the_user_then_cell_measures_then_bounds(correct):
    edges = np.array([-90.0, -70, -20, 0, 25, 50, 90])
    dataset = globe().assign(
        mine=(("lon", "lat"), drifting(8, 6, seed=2)),
        size=(("lat", "lon"), drifting(6, 8, seed=3)),
        lat_edges=(("lat", "two"), np.stack([edges[1:], edges[:-1]], 1)),
    )
    dataset.lat.attrs["bounds"] = "lat_edges"
    bands = xr.DataArray(np.diff(np.sin(np.deg2rad(edges))), dims="lat")
    for measures, given, weights, said in [
        ("area: size", "mine", dataset["mine"], "`mine`"),
        ("area: size", None, dataset["size"], "cell_measures"),
        ("area: areacella", None, bands, "bounds.*`areacella`, which is not here"),
    ]:
        dataset.q.attrs["cell_measures"] = measures
        old, new, drift = correct(dataset, weights=given)
        assert_held(total(new.q, weights), total(old.q, weights))
        assert all(part in drift.weights for part in said.split(".*"))


def test_an_area_is_found_by_its_name_unless_it_changes_with_time(correct):
    area = globe_area() * drifting(6, 8)
    for stored, weights in [(area, area), (globe().other, None)]:
        old, new, _ = correct(globe().assign(area=stored))
        assert_held(total(new.q, weights), total(old.q, weights))


def test_made_up_dimension_names_count_as_none(correct):
    old, new, _ = correct(xr.DataArray(drifting(4, 9)).to_dataset(name="q"))
    assert_held(new.q.sum("dim_1"), old.q.sum("dim_1"))


def test_a_volume_measure_integrates_the_levels_too(correct):
    dataset = globe().assign(
        q=(("time", "lev", "lat", "lon"), drifting(4, 3, 6, 8), {"cell_measures": "area: a volume: v"}),
        v=(("lev", "lat", "lon"), drifting(3, 6, 8, seed=1)),
        a=globe_area(),
    )
    _, new, _ = correct(dataset, total=400)
    np.testing.assert_allclose(total(new.q, new.v).sum("lev"), 400)


def test_weights_from_another_file(correct, tmp_path):
    area = globe_area() * drifting(6, 8)
    area.to_dataset(name="areacella").to_netcdf(tmp_path / "area.nc")
    for weights in (tmp_path / "area.nc", f"{tmp_path / 'area.nc'}:areacella"):
        old, new, _ = correct(globe(), weights=weights)
        assert_held(total(new.q, area), total(old.q, area))
    with pytest.raises(pg.InputError, match="other values of `lat`"):
        correct(globe().isel(lat=slice(None, None, -1)), weights=tmp_path / "area.nc")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("fill", [np.nan, -999.0, 1e20])
def test_land_stays_missing_even_as_it_moves(correct, kind, fill):
    dataset = globe().astype(np.float32)
    dataset.q[:, :2, :3] = dataset.q[2, 4] = dataset.q[3] = np.nan
    old, new, drift = correct(dataset, kind, {"q": {"_FillValue": fill}}, gaps="empty")
    np.testing.assert_array_equal(new.q.isnull(), dataset.q.isnull())
    assert_held(total(new.q)[:3], total(old.q)[:3], rtol=1e-6)
    assert (new.q.dtype, drift.after.missing) == (np.float32, dataset.q.isnull().sum())
    np.testing.assert_equal(new.q.encoding["_FillValue"], old.q.encoding["_FillValue"])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("scale", [0.01, -0.01])
def test_packed_integers_become_floats(correct, kind, scale):
    dataset = globe().assign(label=("time", list("abcd")))
    dataset.q[:, 0, 0] = np.nan
    packing = {"dtype": "int16", "scale_factor": scale, "add_offset": 1.5, "_FillValue": -32767}
    old, new, _ = correct(dataset, kind, {"q": packing, "other": packing})
    assert_held(total(new.q), total(old.q))
    xr.testing.assert_identical(new.assign(q=new.q.copy(data=old.q.data)), old)
    assert new.q[:, 0, 0].isnull().all()
    assert new.other.encoding["dtype"] == np.int16


@pytest.mark.parametrize("limits", [{"valid_range": np.int16([-80, 100])}, {"valid_min": np.int16(-80)}])
def test_a_packed_valid_range_still_means_the_same(correct, tmp_path, limits):
    dataset = globe()
    dataset.q.attrs |= limits
    packing = {"dtype": "int16", "scale_factor": -0.01, "add_offset": 1.5, "_FillValue": -32767}
    _, new, _ = correct(dataset, encoding={"q": packing}, total=1.1e15)
    with netCDF4.Dataset(tmp_path / "out.nc") as file:
        assert not np.ma.is_masked(file["q"][:])
    assert new.q.max() == pytest.approx(2.3)
    np.testing.assert_allclose(total(new.q), 1.1e15)


def test_rounding_on_write_is_turned_off(correct):
    old, new, _ = correct(globe(), encoding={"q": {"least_significant_digit": 2, "zlib": True}})
    assert_held(total(new.q), total(old.q))
    assert new.q.encoding["zlib"]


@pytest.mark.parametrize("bounds", [False, True])
def test_a_repeated_meridian_counts_once(correct, bounds):
    dataset = xr.concat([globe(), globe().isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    if bounds:
        dataset["lon_bnds"] = (("lon", "two"), (dataset.lon.data[:, None] + [-22.5, 22.5]) % 360)
    old, new, _ = correct(dataset)
    assert_held(total(new.q[..., :-1]), total(old.q[..., :-1]))
    np.testing.assert_allclose(new.q[..., 0], new.q[..., -1], rtol=1e-14)


def test_tiny_values_on_huge_cells(correct):
    old, new, _ = correct(1e-12 * globe().astype(np.float32), lower=0)
    assert_held(total(new.q), total(old.q), rtol=1e-6)


def test_bounds_hold_with_a_stored_total(correct):
    dataset = globe() - 1.3
    dataset["mass"] = ("time", [1.5e14, 1.4e14, 1.3e14, 1e14])
    _, new, drift = correct(dataset, total="mass", lower=0, upper=0.6)
    np.testing.assert_allclose(total(new.q), dataset.mass, rtol=1e-12)
    assert (new.q.min(), new.q.max()) == (drift.after.lowest, drift.after.highest) == (0, 0.6)


def test_the_correction_follows_a_stored_variance(correct):
    spread = xr.DataArray(drifting(8, 6), dims=("lon", "lat"))
    old, new, _ = correct(globe().assign(spread=spread), variance="spread")
    gain = spread * globe_area() / total(spread * globe_area())
    xr.testing.assert_allclose(new.q, old.q + (total(old.q)[0].item() - total(old.q)) * gain)


def test_corners_of_a_curvilinear_grid(correct):
    """The faces of an octahedron have equal areas, whatever their corners' order."""
    lon = np.array([[[a, a + 90, a + 90, a] for a in (0, 90, 180, 270)]] * 2, float)
    lat = np.array([[[0, 0, 90, 90]] * 4, [[0, 0, -90, -90]] * 4], float)
    dataset = xr.Dataset(
        {
            "q": (("t", "j", "i"), drifting(3, 2, 4)),
            "blat": (("j", "i", "v"), lat),
            "blon": (("j", "i", "v"), lon),
        },
        {
            "nav_lat": (("j", "i"), lat.mean(-1), {"bounds": "blat"}),
            "nav_lon": (("j", "i"), lon.mean(-1), {"bounds": "blon"}),
        },
    )
    _, new, drift = correct(dataset, total=float(globe_area().sum()))
    np.testing.assert_allclose(new.q.mean(("j", "i")), 1)
    assert "corners" in drift.weights


@pytest.mark.parametrize("packed", [False, True])
def test_netcdf_groups_and_types_survive(tmp_path, packed):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        for name, values in {"lat": LAT, "lon": LON}.items():
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", name)[:] = values
        file.createDimension("time", None)
        file.createDimension("time_edges", 5)
        file.createVariable("time", "f8", "time_edges")[:] = range(5)
        sky = file.createEnumType("u1", "sky_t", {"clear": 0, "cloud": 1})
        group = file.createGroup("ocean")
        group.source = "a model"
        group.createVariable("sky", sky, "lat")[:] = np.uint8([0, 1] * 3)
        group.createVariable("remark", str, "lat")[0] = "south"
        q = group.createVariable("q", "i2" if packed else "f8", ("time", "lat", "lon"), compression="zlib")
        q.scale_factor = 0.001 if packed else 1.0
        q[:] = drifting(4, 6, 8)
    pg.conserve_file(tmp_path / "in.nc", tmp_path / "out.nc", var="q")
    with netCDF4.Dataset(tmp_path / "in.nc") as old, netCDF4.Dataset(tmp_path / "out.nc") as new:
        assert_held(*((file["ocean/q"][:] * globe_area().data).sum((1, 2)) for file in (new, old)))
        assert new.dimensions["time"].isunlimited()
        assert new["ocean/q"].filters() == old["ocean/q"].filters()
        assert (new["ocean"].source, new["ocean/remark"][0]) == ("a model", "south")
        assert new["ocean/sky"].datatype.enum_dict == {"clear": 0, "cloud": 1}


@pytest.mark.parametrize("version", [2, 3])
def test_a_bare_zarr_array_keeps_its_zeros_as_values(tmp_path, version):
    values = drifting(4, 9) * (np.arange(9) > 2)
    zarr.create_array(tmp_path / "in.zarr", data=values, chunks=(1, 4), zarr_format=version)
    (drift,) = pg.conserve_file(tmp_path / "in.zarr", tmp_path / "out.zarr")
    new = zarr.open_array(tmp_path / "out.zarr")
    assert_held(new[:].sum(1), values.sum(1))
    assert (new.chunks, new.metadata.zarr_format, drift.after.missing) == ((1, 4), version, 0)


def test_a_truncated_file_is_refused(tmp_path):
    for kind in FORMATS[:2]:
        globe(40).to_netcdf(tmp_path / "in.nc", format=kind)
        (tmp_path / "cut.nc").write_bytes((tmp_path / "in.nc").read_bytes()[:9000])
        with pytest.raises(pg.InputError, match=r"cut\.nc"):
            pg.conserve_file(tmp_path / "cut.nc", tmp_path / "out.nc", var="q")
