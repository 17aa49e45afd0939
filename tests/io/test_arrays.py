import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.arrays import as_array, check_suffix, numeric, read_arrays, require, write_arrays

SUFFIXES = [".npz", ".h5", ".nc", ".NPZ", ".HDF5"]
ARRAYS = {
    "state": np.random.default_rng(0).normal(size=(2, 3, 4)),
    "single": np.array([1.5, np.nan, np.inf], np.float32),
    "accepted": np.array([True, False]),
    "reason": np.array(["", "zu heiß, 温度"]),
    "count": np.array(3),
    "flag": np.array(True),
    "title": np.array("one"),
    "none": np.zeros((0, 2)),
    "file": np.arange(2),
}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_arrays(path, ARRAYS)
    read = read_arrays(path)
    assert list(tmp_path.iterdir()) == [path]
    assert read.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(read[name], array, strict=True)


def test_numpy_reads_ours_and_we_read_numpys(tmp_path):
    write_arrays(tmp_path / "a.npz", ARRAYS)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["state"], ARRAYS["state"])
    np.savez_compressed(tmp_path / "b.npz", State=ARRAYS["state"].astype(">f8"), tag=np.array([b"x"]))
    read = read_arrays(tmp_path / "b.npz")
    np.testing.assert_array_equal(read["state"], ARRAYS["state"], strict=True)
    assert read["tag"].tolist() == ["x"]


@pytest.mark.parametrize("suffix", SUFFIXES[:3])
def test_unusable_files(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    with pytest.raises(InputError, match="no file"):
        read_arrays(path)
    write_arrays(path, {"u": [1], "U": [2]})
    with pytest.raises(InputError, match="letter case"):
        read_arrays(path)
    for content in (path.read_bytes()[:200], b"", b"a,b\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="Cannot read"):
            read_arrays(path)


def test_pickles_and_unknown_suffixes_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", state=np.array([{}]))
    with pytest.raises(InputError, match="pickled"):
        read_arrays(tmp_path / "a.npz")
    with pytest.raises(InputError, match=r"\.npz, \.h5"):
        check_suffix("a.pkl")


def test_a_small_file_that_claims_terabytes_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("u.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
        )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", (2**40,), "f8", chunks=(16,))
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("u", 2**40)
        file.createVariable("u", "f8", ("u",), chunksizes=(2**16,))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"8,192\.0 GiB|needs 8,796,093,022,336"):
            read_arrays(path)


def test_small_integers_count_as_the_floats_that_they_become(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", (2**33,), "i1", chunks=(2**16,))
    with pytest.raises(InputError, match=r"64\.0 GiB"):
        read_arrays(tmp_path / "a.h5")


@pytest.mark.parametrize("version", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize("steps", [3, None])
def test_netcdf_3_that_lacks_its_last_byte_is_refused(tmp_path, version, steps):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=f"NETCDF3_{version}") as file:
        file.setncatts({"history": "made " * 99, "range": np.int16([1, 2, 3])})
        file.createDimension("time", steps)
        file.createVariable("count", "i4")[...] = 7
        file.createVariable("u", "f8", ("time",), fill_value=-1.0)[:3] = [1, 2, 3]
    assert read_arrays(path)["u"].tolist() == [1, 2, 3]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        read_arrays(path)


@pytest.mark.parametrize("suffix", [".nc", ".h5"])
def test_packed_and_unwritten_values_are_decoded(tmp_path, suffix):
    with netCDF4.Dataset(path := tmp_path / f"a{suffix}", "w") as file:
        file.createDimension("run", 3)
        file.createVariable("packed", "i2", ("run",), fill_value=-1).scale_factor = 0.5
        file.createVariable("plain", "f4", ("run",))
        file["packed"][:2] = file["plain"][:2] = [1.5, 2]
    for name in ("packed", "plain"):
        np.testing.assert_array_equal(read_arrays(path)[name], [1.5, 2, np.nan])


def test_checks_give_names_counts_and_places():
    with pytest.raises(InputError, match=r"no array 'control'.*'state'"):
        require({"state": 0}, ["state", "control"], "runs.npz")
    with pytest.raises(InputError, match=r"2 of its 4 values, first at index \[0, 1\]"):
        numeric([[0, np.nan], [np.inf, 1]], "state")
    with pytest.raises(InputError, match="1 of its 2"):
        numeric([np.nan, np.inf], "target", allow_nan=True)
    with pytest.raises(InputError, match="complex"):
        numeric([1j], "state")
    assert numeric([1, 2], "state").dtype == np.float64


def test_masks_survive_in_lists():
    member = np.ma.array([1, -9999], mask=[False, True])
    np.testing.assert_array_equal(as_array([[member, [2, np.ma.masked]]]), [[[1, np.nan], [2, np.nan]]])


def test_text_in_netcdf_3_is_read_in_its_encoding(tmp_path):
    xr.Dataset({"case": ("n", ["été", "b"])}).to_netcdf(tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    assert read_arrays(tmp_path / "a.nc")["case"].tolist() == ["été", "b"]
