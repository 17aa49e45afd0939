"""Grids, headings and missing values as people really save them."""

import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from gridded import assert_held, drifting

import pdeguard as pg

X, Y = np.linspace(0, 1, 7) ** 2, np.linspace(0, 2, 5) ** 2


@pytest.mark.parametrize(
    "grid", [{"x": X[:, None], "y": Y[None]}, dict(zip("XY", np.meshgrid(X, Y), strict=True))]
)
def test_columns_and_meshgrids_are_coordinates(tmp_path, grid):
    np.savez(tmp_path / "in.npz", u=drifting(4, 5, 7), **grid)
    pg.conserve_file(tmp_path / "in.npz", tmp_path / "out.npz", var="u", total=3)
    np.testing.assert_allclose(np.trapezoid(np.trapezoid(np.load(tmp_path / "out.npz")["u"], X), Y), 3)


@pytest.mark.parametrize(("steps", "area"), [({"dx": 0.1}, 0.01), ({"dx": 0.1, "dy": 0.5}, 0.05)])
def test_a_stored_spacing_gives_the_cell_size(tmp_path, steps, area):
    np.savez(tmp_path / "in.npz", u=drifting(4, 5, 7), **steps)
    pg.conserve_file(tmp_path / "in.npz", tmp_path / "out.npz", var="u", total=3)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["u"].sum((1, 2)) * area, 3)


def correct(tmp_path, header):
    (tmp_path / "in.csv").write_text(f"{header}\n0,1,2,3,2\n1,1,2,4,2\n2,1,3,4,2\n")
    return pg.conserve_file(tmp_path / "in.csv", tmp_path / "out.csv")


@pytest.mark.parametrize(
    "header",
    ["t,0.0,0.5O,0.75,1.0", "t,0.0,,0.5,1.0", "t,0,0.5,0.75,l.0", "t,u_0,u_1,u_2,u_3x", "t,#REF!,1,2,3"],
)
def test_a_garbled_heading_is_refused(tmp_path, header):
    with pytest.raises(pg.InputError, match="is not named like them"):
        correct(tmp_path, header)


@pytest.mark.parametrize("header", ["t,u_0,u_1,u_2,u_mean", "t,mass,0.0,0.5,1.0", "t,0.0,0.5,1.0,co2"])
def test_another_quantity_beside_the_field_is_kept(tmp_path, header):
    assert correct(tmp_path, header)[0].drift_after < 1e-12


def test_no_setting_is_offered_that_the_command_lacks(tmp_path):
    (tmp_path / "in.csv").write_text("t;x;u\n0;0;1.000\n0;1;2.000\n1;0;1.500\n1;1;2.500\n")
    with pytest.raises(pg.InputError, match=r"commas between cells\.$"):
        pg.conserve_file(tmp_path / "in.csv", tmp_path / "out.csv")


U = np.ma.masked_array((1000 * drifting(4, 7)).round(), np.arange(28).reshape(4, 7) % 7 == 3)


def save_netcdf(path, kind, values, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time"), file.createDimension("x", 7)
        file.createVariable("u", kind, ("time", "x"))[:] = values
        file["u"].setncatts(attrs)


@pytest.mark.parametrize("name", ["default.nc", "text.nc", "fill.h5", "fill.zarr"])
def test_a_marker_outside_the_usual_attributes_is_no_value(tmp_path, name):
    source, output = tmp_path / name, tmp_path / f"out-{name}"
    if name == "default.nc":
        save_netcdf(source, "i2", U)
    elif name == "text.nc":
        save_netcdf(source, "f8", U.filled(-999), missing_value="-999")
    elif name == "fill.h5":
        with h5py.File(source, "w") as file:
            file.create_dataset("u", data=U.filled(-999), fillvalue=-999)
    else:
        zarr.open_group(source, mode="w").create_array("u", data=U.filled(-999), fill_value=-999)
    pg.conserve_file(source, output)
    new = (zarr.open if output.is_dir() else h5py.File)(output, mode="r")["u"][:]
    assert_held(np.ma.masked_array(new, U.mask).sum(1), U.sum(1))
    np.testing.assert_equal(new[U.mask], np.nan if name == "default.nc" else -999)


def test_an_array_that_started_from_ones_has_no_marker(tmp_path):
    zarr.ones((4, 7), store=tmp_path / "in.zarr")[:, 1:] = U.data[:, 1:]
    assert pg.conserve_file(tmp_path / "in.zarr", tmp_path / "out.zarr")[0].after.missing == 0


def test_a_rebuilt_netcdf_file_keeps_unwritten_flags_and_any_compression(tmp_path):
    save_netcdf(tmp_path / "in.nc", "i2", U)
    with netCDF4.Dataset(tmp_path / "in.nc", "r+") as file:
        file.createVariable("sky", file.createEnumType("u1", "cloud", {"clear": 0}), ("x",))[:2] = [0, 0]
        file.createDimension("n", 4000)
        for name in ("szip", "blosc_lz4", "zstd"):
            file.createVariable(name, "f4", ("n",), compression=name)[:] = 1
    pg.conserve_file(tmp_path / "in.nc", tmp_path / "out.nc", var="u")
    with netCDF4.Dataset(tmp_path / "in.nc") as old, netCDF4.Dataset(tmp_path / "out.nc") as new:
        assert new["sky"].datatype.enum_dict == {"clear": 0}
        for name in old.variables.keys() - {"u"}:
            assert (new[name][:].tolist(), new[name].filters()) == (
                old[name][:].tolist(),
                old[name].filters(),
            )
