"""Masks, gaps, other files and runs: what real output brings, and what must not pass for drift."""

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import scipy.io
import xarray as xr
from gridded import assert_held, drifting, globe, globe_area

import pdeguard as pg

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
AREA, SEA = globe_area(), (globe_area() * 0 + globe().lon < 200).drop_vars(["lat", "lon"])
X = np.linspace(0, 1, 9) ** 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def correct(data, encoding=None, **options):
    data.to_netcdf("in.nc", encoding=encoding)
    (drift,) = pg.conserve_file("in.nc", "out.nc", **{"var": "q"} | options)
    return xr.load_dataset("out.nc", decode_times=False).q, drift


def total(field, weights=AREA):
    return (field * weights).sum(("lat", "lon"))


@pytest.mark.parametrize(
    ("name", "mask"), [("wet_c", SEA), ("mask", SEA), ("landmask", ~SEA), ("LSM", ~SEA * 2)]
)
@pytest.mark.parametrize("packing", [None, {"q": {"dtype": "i4", "scale_factor": 1e-8, "_FillValue": -1}}])
def test_land_stored_as_zero_stays_zero(name, mask, packing):
    data = globe().where(SEA, 0).assign({name: mask * 1})
    new, drift = correct(data, packing, lower=0.5)
    assert_held(total(new), total(data.q), rtol=1e-8)
    assert (new.where(~SEA, 0) == 0).all()
    assert drift.extent[0] == pytest.approx((AREA * SEA).sum())


def test_a_mask_that_is_not_the_fields_is_used_only_when_asked():
    data = globe().assign(landmask=~SEA * 1)
    assert_held(total(correct(data)[0]), total(data.q))
    new, _ = correct(data, mask="~landmask")
    assert_held(total(new, AREA * SEA), total(data.q, AREA * SEA))
    xr.testing.assert_equal(new.where(~SEA), data.q.where(~SEA))


def test_a_bare_array_on_a_mesh_needs_its_sizes():
    np.savez("in.npz", field=drifting(4, 9), triangles=np.zeros((5, 3), int))
    np.save("sizes.npy", 1 + X)
    with pytest.raises(pg.InputError, match="`triangles` beside it"):
        pg.conserve_file("in.npz", "out.npz")
    pg.conserve_file("in.npz", "out.npz", weights="sizes.npy")
    assert_held(np.load("out.npz")["field"] @ (1 + X), drifting(4, 9) @ (1 + X))


def test_a_bare_array_on_a_sheared_grid():
    x, y = np.meshgrid(2.0 * np.arange(6), np.arange(5.0))
    np.savez("in.npz", u=drifting(3, 5, 6), X=x, Y=3 * y + x)
    pg.conserve_file("in.npz", "out.npz", total=12)
    np.testing.assert_allclose(6 * np.load("out.npz")["u"].sum((1, 2)), 12)


def test_a_mesh_file_gives_metrics_thicknesses_and_the_fields_own_mask():
    sea, cells = np.arange(6) > np.c_[[0, 0, 1]][..., None] + np.zeros((3, 5, 6)), ("t", "z", "y", "x")
    mesh = {name: (("t", "y", "x"), drifting(1, 5, 6, seed=k)) for k, name in enumerate(("e1t", "e2t"))}
    mesh |= {"fmask": (cells, sea[None] | (np.arange(6) > 0)), "tmask": (cells, sea[None])}
    xr.Dataset(mesh | {"e3t_0": (cells, 10 * sea[None] + 1)}).to_netcdf("mesh_mask.nc")
    data = xr.Dataset({"q": (("time_counter", "deptht", "y", "x"), drifting(2, 3, 5, 6) * sea)})
    new, _ = correct(data, weights="mesh_mask.nc", over="deptht,y,x", total=50)
    np.testing.assert_allclose((new.values * 11 * mesh["e1t"][1] * mesh["e2t"][1]).sum((1, 2, 3)), 50)
    assert not new.values[:, ~sea].any()
    with pytest.raises(pg.InputError, match="`name` must hold numbers"):
        correct(data.assign(name=("x", list("abcdef"))), weights="name")


def test_one_field_weights_another():
    new, _ = correct(data := globe(), density="other")
    assert_held(total(new * data.other), total(data.q * data.other))
    data[["other"]].assign_coords(time=data.time.copy(data=[4, 5, 6, 7])).to_netcdf("later.nc")
    with pytest.raises(pg.InputError, match="other values of `time`"):
        correct(data, density="later.nc")
    with pytest.raises(pg.InputError, match="Correct `other` first"):
        correct(data, density="other", var=["q", "other"])


@pytest.mark.parametrize("chunks", [None, {"time": 1}])
def test_gaps_that_move_are_not_spread_over_good_values(chunks):
    data = globe()
    data.q[:, 0, 0] = data.q[2, 0, 1] = np.nan
    data.q[2, 0, 0] = 1  # as many gaps as at other times
    with pytest.raises(pg.InputError, match=r"first at time 2.*--gaps skip"):
        correct(data)
    new, _ = correct(data, gaps="skip")
    xr.testing.assert_equal(new[2], data.q[2])
    assert_held(total(new)[[0, 1, 3]], total(data.q)[[0, 1, 3]])
    q = data.q.chunk(chunks) if chunks else data.q
    with pytest.raises(pg.InputError, match="notnull"):
        pg.conserve(q, pg.Integral(weights=AREA, total=1e15)).compute()
    np.testing.assert_allclose(
        total(pg.conserve(q, pg.Integral(weights=AREA, total=1e15, mask=q.notnull()))), 1e15
    )


def test_gaps_may_move_with_the_share_of_ice():
    ice = (globe().other > 1.3) * globe().other / 3
    data = (
        globe().where(ice > 0).assign(ice=ice.assign_attrs(standard_name="sea_ice_area_fraction", units="1"))
    )
    data.q.attrs["cell_methods"] = "area: time: mean where sea_ice"
    assert_held(total(correct(data)[0] * ice), total(data.q * ice))


@pytest.mark.parametrize("code", [-9999, -999.9, 1e20])
def test_an_undeclared_marker_is_asked_about(code):
    data = globe().where(SEA, code).astype("f4")
    with pytest.raises(pg.InputError, match="--missing"):
        correct(data)
    with pytest.raises(pg.InputError, match="marker"):
        pg.conserve(data.q, pg.Integral(weights=AREA, total=1e15))
    new, _ = correct(data, missing=code)
    assert_held(total(new.where(SEA)), total(data.q.where(SEA)), rtol=1e-6)
    assert (new.where(~SEA, code) == np.float32(code)).all()
    assert correct(data, missing="none")[1].after.missing == 0


def test_no_corrected_value_reads_as_missing_or_contradicts_its_range():
    data = globe() - 1.4
    data.q.attrs["actual_range"] = [data.q.min().item(), data.q.max().item()]
    new, _ = correct(data, {"q": {"_FillValue": 0.0}}, lower=0)
    pg.conserve(
        xr.load_dataset("in.nc").q, pg.Integral(weights=AREA, total=1e13), pg.Bounds(lower=0)
    ).to_netcdf("x.nc")
    for field in (new, xr.load_dataarray("x.nc")):
        assert field.notnull().all() and field.min() < 1e-300
        assert [*field.actual_range] == [field.min(), field.max()]


def test_a_labelled_result_keeps_only_a_valid_range_that_holds():
    q = globe().q.assign_attrs(valid_min=0, valid_max=3)
    assert pg.conserve(q, pg.Integral(weights=AREA, total=3e15)).attrs == {"units": "kg m-2", "valid_min": 0}


def test_a_stored_filter_does_not_round_a_labelled_result():
    globe().astype("f4").to_zarr(
        "in.zarr", zarr_format=2, encoding={"q": {"filters": [numcodecs.BitRound(3)]}}
    )
    pg.conserve(xr.load_dataset("in.zarr").q, pg.Integral(weights=AREA, total=8e14)).to_zarr(
        "out.zarr", zarr_format=2
    )
    np.testing.assert_allclose(total(xr.load_dataset("out.zarr").q), 8e14, rtol=1e-6)


def test_an_external_measure_is_found_if_it_is_of_the_same_model():
    area, data = AREA * drifting(6, 8) / 2, globe().assign_attrs(source_id="ours")
    data.q.attrs["cell_measures"] = "area: areacella"
    xr.Dataset({"areacella": area**2}, attrs={"source_id": "theirs"}).to_netcdf("areacella_fx_theirs.nc")
    assert "which is not here" in correct(data)[1].weights
    xr.Dataset({"areacella": area}, attrs={"source_id": "ours"}).to_netcdf("areacella_fx_ours.nc")
    assert_held(total(correct(data)[0], area), total(data.q, area))
    np.testing.assert_allclose(pg.cell_weights(xr.load_dataset("in.nc"), "q"), area)


@pytest.mark.parametrize(
    ("path", "sizes"), [("/area", [1, 2, 3]), ("../grid/area", [1, 5, 9]), ("area", [9, 1, 1])]
)
def test_a_packed_measure_in_another_group(path, sizes):
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("time", 2), file.createDimension("cell", 3)
        for name, values in {"area": [1, 2, 3], "grid/area": [1, 5, 9], "ocean/area": [9, 1, 1]}.items():
            file.createVariable(name, "i2", "cell").scale_factor = 0.5
            file[name][:] = values
        file.createVariable("ocean/u", "f8", ("time", "cell"))[:] = drifting(2, 3)
        file["ocean/u"].cell_measures = f"area: {path}"
    pg.conserve_file("in.nc", "out.nc", total=7)
    with netCDF4.Dataset("out.nc") as file:
        np.testing.assert_allclose(file["ocean/u"][:].data @ sizes, 7)


@pytest.mark.parametrize("labelled", [False, True])
def test_hdf5_scales_count_and_linked_files_are_left_alone(folder, labelled):
    with h5py.File("part.h5", "w") as part:
        part["u"], part["radius"] = drifting(4, 9), X
        part["u"].dims[1].attach_scale(part["radius"])
        if labelled:
            part["u"].dims[0].label, part["u"].dims[1].label = "t", "x"
    with h5py.File("in.h5", "w") as file:
        file["run" if labelled else "u"] = h5py.ExternalLink("part.h5", "/" if labelled else "u")
        file["same"] = h5py.SoftLink(name := "/run/u" if labelled else "/u")
    before = (folder / "part.h5").read_bytes()
    pg.conserve_file("in.h5", "elsewhere/out.h5")
    with h5py.File("elsewhere/out.h5") as file:
        assert_held(np.trapezoid(file[name][:], X), np.trapezoid(drifting(4, 9), X))
    assert (folder / "part.h5").read_bytes() == before


@pytest.mark.parametrize("version", ["6", "7", "7.3"])
def test_matlab_files(version):
    arrays = {"u": (99 * drifting(9, 4, time=1)).astype("i4"), "x": X[:, None], "t": np.arange(4.0)[None]}
    if version == "7.3":
        with h5py.File("in.mat", "w", userblock_size=512) as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values.T).attrs["MATLAB_class"] = np.bytes_(
                    "int32" if name == "u" else "double"
                )
        with open("in.mat", "r+b") as file:  # noqa: PTH123
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    else:
        scipy.io.savemat("in.mat", arrays | {"note": {"by": "us"}}, do_compression=version == "7")
    pg.conserve_file("in.mat", "out.mat")
    if version == "7.3":
        with h5py.File("out.mat") as file:
            new = file["u"][:].T
            assert (file["u"].attrs["MATLAB_class"], file.userblock_size) == (b"double", 512)
    else:
        new, note = map(scipy.io.loadmat("out.mat", simplify_cells=True).get, ("u", "note"))
        assert note == {"by": "us"}
    assert_held(np.trapezoid(new, X, axis=0), np.trapezoid(arrays["u"], X, axis=0))


@pytest.mark.parametrize("snapshots", [False, True])
def test_the_files_of_a_run_share_the_total_of_the_earliest(cli, folder, snapshots):
    data = globe(6)[["q"]].assign_coords(
        time=np.datetime64("2000-01-01", "ns") + np.arange(6).astype("m8[D]")
    )
    cuts = {"c": 0, "a": 1, "b": 5} if snapshots else {"c": [0, 1], "a": [2], "b": [3, 4, 5]}
    for name, cut in cuts.items():  # each counts its days from its own first date
        data.isel(time=cut).to_netcdf(f"run_{name}.nc")
    assert cli("conserve", *sorted(folder.glob("run_*")), "-o", "fixed", "--report", "drift.html").status == 0
    (drift,) = pg.conserve_file("run_*.nc", "fixed")
    for name in cuts:
        np.testing.assert_allclose(total(xr.load_dataset(f"fixed/run_{name}.nc").q), total(data.q)[0].item())
    assert drift.after.total.shape == (3 if snapshots else 6,)
    (folder / "fixed" / "mine.txt").touch()
    for paths, output, message in [
        ("run_*.nc", "fixed", "holds more"),
        ("run_*.nc", "all.nc", "Name a folder"),
    ]:
        with pytest.raises(pg.InputError, match=message):
            pg.conserve_file(paths, output)
    data.to_netcdf("run_d.nc")
    with pytest.raises(pg.InputError, match="one run"):
        pg.conserve_file("run_*.nc", "other")
