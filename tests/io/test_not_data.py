"""Numbers, cells and rows that are no readings."""

from decimal import Decimal

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pdeguard.control.data.logs import logs_of
from pdeguard.errors import InputError
from pdeguard.io import large_runs
from pdeguard.io.columns import Columns
from pdeguard.io.runs import read_logs, read_runs
from pdeguard.io.sentinels import without_sentinels

NAMED = Columns(state="level", control="pump")
LEVELS = np.array([18.5, 21.0, -3.25, 20.0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("code", [-9999, -999, -999.9, 9999, 99999.9, -32768, 65535, 1e20, 9.96921e36, -3e38])
def test_a_code_far_from_the_readings_is_missing(code, dtype):
    values = np.c_[np.r_[LEVELS, code], np.r_[LEVELS, 7]].astype(dtype)
    read, notes = without_sentinels(values, "state", axes=1)
    np.testing.assert_array_equal(
        read, np.c_[np.r_[LEVELS, np.nan], np.r_[LEVELS, 7]].astype(dtype), strict=True
    )
    assert len(notes) == 1 and values[-1, 0] == dtype(code)


@pytest.mark.parametrize("values", [[1013, 999, 1020], [0, 500, 980, 999], [-100, -99, 40], [0, 5, 12345]])
def test_a_code_among_the_readings_is_one(values):
    read, notes = without_sentinels(np.array(values, float), "level")
    assert (read.tolist(), notes) == (values, [])


def test_an_unclear_code_must_be_declared():
    valve = np.array([0.0, 999, 0, 999])
    with pytest.raises(InputError, match=r"'pump' holds 999 \(2 times\).*bad = \[999\].*valid"):
        without_sentinels(valve, "control", NAMED)
    for name in ("pump", "control"):
        declared = Columns(control="pump", valid={name: (0, 1000)})
        np.testing.assert_array_equal(without_sentinels(valve, "control", declared)[0], valve)
    assert np.isnan(without_sentinels(valve, "control", Columns(bad=[999]))[0]).tolist() == [0, 1, 0, 1]


def outside_valid_range(folder):
    with netCDF4.Dataset(folder / "a.nc", "w") as file:
        file.createDimension("run", 2), file.createDimension("time", 3)
        file.createVariable("control", "f8", ("run", "time"))[:] = 1
        state = file.createVariable("state", "f8", ("run", "time"))
        state.valid_range, state[:] = [200.0, 400.0], [[300, 301, 0]] * 2
    return folder / "a.nc"


def unwritten_and_linked(folder):
    with h5py.File(folder / "logger.h5", "w") as file:
        file.create_dataset("x", (2, 3), "f8", chunks=(2, 2))[:, :2] = [300, 301]
    with h5py.File(folder / "a.h5", "w") as file:
        file["control"], file["state"] = np.ones((2, 2)), h5py.ExternalLink("logger.h5", "x")
    return folder / "a.h5"


def coded(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file["control"], file["state"] = np.ones((2, 2)), [[300, 301, -9999]] * 2
    return folder / "a.h5"


@pytest.mark.parametrize("save", [outside_valid_range, unwritten_and_linked, coded])
def test_cells_that_are_no_readings(tmp_path, monkeypatch, save):
    path, expected = save(tmp_path), [[300, 301, np.nan]] * 2
    np.testing.assert_array_equal(read_logs(path)["state"], expected)
    with pytest.raises(InputError, match=r"(NaN or infinite|failed reading) in 2"):
        read_runs(path)
    if path.suffix == ".h5":
        monkeypatch.setattr(large_runs, "LARGE", 0)
        with large_runs.opened(path) as stored:
            np.testing.assert_array_equal(stored["state"][:2], expected)
            np.testing.assert_array_equal(stored["state"][np.array([1, 0])], expected)
        with h5py.File(path) as file:
            state = logs_of({"state": file["state"], "control": np.ones((2, 2))}, None)["state"]
            assert not isinstance(state, np.ndarray)
            np.testing.assert_array_equal(state[:2], expected)


@pytest.mark.parametrize("decimal", [None, ","])
def test_parquet_numbers_have_no_decimal_mark(tmp_path, decimal):
    level = pa.array([Decimal("1.250"), Decimal("1.375"), Decimal("0.100")], pa.decimal128(9, 3))
    pq.write_table(
        pa.table({"level": level, "pump": [1, 2, 4], "note": ["0,5", "", ""]}), tmp_path / "a.parquet"
    )
    read = read_logs(tmp_path / "a.parquet", NAMED.model_copy(update={"decimal": decimal}))
    assert read["state"].ravel().tolist() == [1.25, 1.375, 0.1]


@pytest.mark.parametrize("timezone", [None, "Europe/Oslo", "Asia/Tokyo"])
@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S%z", "%d.%m.%Y %H:%M %z"])
def test_stamps_with_summer_and_winter_offsets(tmp_path, form, timezone):
    dates = pd.date_range("2024-10-27 00:00", periods=9, freq="30min", tz="Europe/Oslo")
    pd.DataFrame({"time": dates.strftime(form), "level": range(9), "pump": 1}).to_csv(tmp_path / "a.csv")
    read = read_logs(tmp_path / "a.csv", NAMED.model_copy(update={"timezone": timezone}))
    assert read["state"].ravel().tolist() == [*range(9)]
    assert (read["start"][0], read["interval"]) == (dates[0].timestamp(), 1800)


def dated_log(folder, form, start="2024-03-12 12:00", **table):
    dates = pd.date_range(start, periods=30, freq="1h", tz="UTC")
    pd.DataFrame({"time": dates.strftime(form), "level": range(30), "pump": 1}).to_csv(folder / "a.csv")
    read = read_logs(folder / "a.csv", NAMED.model_copy(update=table))
    assert read["state"].ravel().tolist() == [*range(30)]
    assert (read["start"][0], read["interval"]) == (dates[0].timestamp(), 3600)


@pytest.mark.parametrize("day", ["%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%b %d, %Y"])
@pytest.mark.parametrize("clock", [" %H:%M", " %I:%M:%S %p", " %H:%M:%S.%f"])
def test_dates_as_programs_write_them(tmp_path, day, clock):
    dated_log(tmp_path, day + clock, "2024-03-13 12:00")


@pytest.mark.parametrize("form", ["%y-%m-%d %H:%M", "%d/%m/%y %H:%M"])
def test_a_short_year_that_may_come_first_or_last_must_be_declared(tmp_path, form):
    with pytest.raises(InputError, match=r"or a short year.*date_format"):
        dated_log(tmp_path, form)
    dated_log(tmp_path, form, date_format=form)


@pytest.mark.parametrize(
    "text",
    [
        "time,level,pump\ns,m,1/s\n0,1,5\n1,2,6\n2,4,7\n",
        "time,level,pump\n10:00:00,1,5\n10:00:01,2,6\n10:00:02,4,7\n\nExported by the night shift\n",
        "time level pump\n0 1 5\n1 2 6\n2 4 7\nEND\n",
        "row,level,pump\na,1,5\nb,2,6\nc,4,7\nTotal,7,18\nAverage,2.3,6\n",
    ],
)
def test_units_notes_and_totals_are_no_readings(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert read_logs(tmp_path / "a.csv", NAMED)["state"].ravel().tolist() == [1, 2, 4]


def test_with_no_clock_an_empty_row_is_a_step_and_a_blank_line_is_not(tmp_path):
    (tmp_path / "a.csv").write_text("level,pump\n1,5\n\n2,6\n,\n4,7\n5,9\n")
    read = read_logs(tmp_path / "a.csv", NAMED)
    np.testing.assert_array_equal(read["state"].ravel(), [1, 2, np.nan, 4, 5])
    np.testing.assert_array_equal(read["control"].ravel(), [5, 6, np.nan, 7])
