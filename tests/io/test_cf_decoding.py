"""The decoder, against netCDF4's own reading of the same files."""

import h5py
import netCDF4
import numpy as np
import pytest

from pdeguard import InputError
from pdeguard.io.cf_decoding import decode, decoded
from pdeguard.io.raw.hdf5 import hdf5_datasets

STORED = [0, 3, -7, 100, 120, -100]


@pytest.mark.parametrize("kind", ["i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("packing", [{}, {"scale_factor": 0.25, "add_offset": 300.0}, {"scale_factor": -2.0}])
@pytest.mark.parametrize(
    "rules", [{}, {"missing_value": [3, -7]}, {"valid_range": [-7, 100]}, {"valid_min": 0}, {"valid_max": 3}]
)
def test_values_are_those_that_netcdf4_reads(kind, packing, rules):
    with netCDF4.Dataset("memory.nc", "w", diskless=True) as file:
        file.createDimension("x", len(STORED) + 2)  # the last two are never written
        stored = file.createVariable("u", kind, ("x",))
        stored[: len(STORED)] = STORED
        stored.setncatts(packing | {key: np.array(value, kind) for key, value in rules.items()})
        expected = stored[:].astype(float).filled(np.nan)
        stored.set_auto_maskandscale(False)
        np.testing.assert_array_equal(decode(stored), expected)
        np.testing.assert_array_equal(decoded(stored)[2:7].values, expected[2:7])


@pytest.mark.parametrize("says", [{"_Unsigned": "true"}, {"valid_range": np.array([0, 255], "i2")}])
def test_bytes_are_unsigned_where_the_file_says_so(says):
    stored = np.array([10, 200, 255], "u1").view("i1")
    np.testing.assert_array_equal(decode(stored, says | {"_FillValue": np.int8(-1)}), [10, 200, np.nan])


def test_markers_count_in_another_precision_or_as_text():
    stored = np.array([1, 1e20, -99.9], ">f4")
    values = decode(stored, {"_FillValue": 1e20, "missing_value": "-99.9"})
    np.testing.assert_array_equal(values, np.array([1, np.nan, np.nan], "f4"), strict=True)


def test_plain_integers_and_text_stay_as_they_are():
    for stored in (np.array([2**60 + 1]), np.array(["a"]), np.array(True)):
        np.testing.assert_array_equal(decode(stored), stored, strict=True)


@pytest.mark.parametrize(
    ("options", "rest"),
    [({"fillvalue": -9999}, np.nan), ({"chunks": (1, 2)}, np.nan), ({"chunks": (1, 2), "fillvalue": 0}, 0)],
)
def test_unwritten_hdf5_cells_are_missing_unless_a_starting_value_was_chosen(tmp_path, options, rest):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", (2, 3), "f8", **options)[:, :2] = [[0, 1], [2, 3]]
        np.testing.assert_array_equal(decode(file["u"]), [[0, 1, rest], [2, 3, rest]])
        np.testing.assert_array_equal(decoded(file["u"])[1, 1:].values, [3, rest])


def test_hdf5_links_are_followed(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["grid/x"] = [1.0, 2.0]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw/u"] = [3.0]
        file["soft"], file["hard"], file["raw/up"] = h5py.SoftLink("/raw/u"), file["raw/u"], file["/"]
        file["grid"] = h5py.ExternalLink("other.h5", "grid")
        found = {name: decode(item).tolist() for name, item in hdf5_datasets(file).items()}
        assert found == {"raw/u": [3], "soft": [3], "hard": [3], "grid/x": [1, 2]}
        file["lost"] = h5py.ExternalLink("gone.h5", "x")
        with pytest.raises(InputError, match=r"`lost` .* x in gone\.h5"):
            hdf5_datasets(file)
