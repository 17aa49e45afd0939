import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from pdeguard.errors import InputError
from pdeguard.io.columns import Columns
from pdeguard.io.plans import read_cases, write_plans
from pdeguard.io.runs import read_runs

RANDOM = np.random.default_rng(0)
RUNS = {
    "state": RANDOM.normal(size=(11, 4, 2)),
    "control": RANDOM.normal(size=(11, 3, 1)),
    "output": RANDOM.normal(size=(11, 4, 1)),
    "disturbance": RANDOM.normal(size=(11, 3, 1)),
}
NAMED = Columns(state=["Level A", "Level B"], control="pump", output="purity", disturbance="feed")


def assert_same(read, expected):
    assert read.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(read[name], expected[name])


def rows():
    return pd.DataFrame(
        {"Run": run, "Step": k + 1, "level a": RUNS["state"][run, k, 0], "LEVEL_B": RUNS["state"][run, k, 1]}
        | {"purity": RUNS["output"][run, k, 0], "remark": "fine"}
        | ({"pump": RUNS["control"][run, k, 0], "feed": RUNS["disturbance"][run, k, 0]} if k < 3 else {})
        for run in range(11)
        for k in range(4)
    )


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".nc", ".csv", ".parquet"])
def test_written_fields_read_back(tmp_path, suffix):
    runs = RUNS | {"state": np.random.default_rng(1).normal(size=(11, 4, 3, 2))}
    write_plans(tmp_path / f"a{suffix}", runs)
    assert_same(read_runs(tmp_path / f"a{suffix}"), runs)


def test_safediffcon_layout(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/pde_4-2"], file["train/pde_4-2_f"] = RUNS["state"], RUNS["control"]
    assert_same(read_runs(tmp_path / "a.h5"), {name: RUNS[name] for name in ("state", "control")})
    assert_same(read_cases(tmp_path / "a.h5"), {"initial": RUNS["state"][:, 0], "target": RUNS["state"]})


def test_netcdf_axes_in_another_order_on_one_time_axis(tmp_path):
    control = np.concatenate([RUNS["control"], RUNS["control"][:, :1]], 1)
    data = xr.Dataset(
        {"State": (("run", "Time", "x"), RUNS["state"]), "control": (("run", "Time", "u"), control)}
    )
    data.transpose("Time", "x", "u", "run").to_netcdf(tmp_path / "a.nc")
    assert_same(read_runs(tmp_path / "a.nc"), {name: RUNS[name] for name in ("state", "control")})
    data.rename(run="trial").transpose("Time", ...).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(InputError, match="none is known to count the runs"):
        read_runs(tmp_path / "b.nc")
    np.testing.assert_array_equal(read_runs(tmp_path / "b.nc", Columns(run="trial"))["state"], RUNS["state"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"control": np.zeros((11, 4, 1))}, r"needs \(11, 3, \.\.\.\)"),
        ({"start": np.zeros((11, 2))}, "one time for each run"),
        ({"output": np.zeros((5, 4, 1))}, "count the 11 runs"),
        ({"state": np.full((11, 4, 2), np.nan)}, "NaN or infinite in 88"),
        ({"state": np.zeros(11)}, r"needs \(runs, steps \+ 1"),
    ],
)
def test_arrays_that_are_no_runs(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **RUNS | change)
    with pytest.raises(InputError, match=message):
        read_runs(tmp_path / "a.npz")


def test_rows_in_any_order_by_step_or_by_time(tmp_path):
    frame = rows().sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    frame["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.pop("Step") + 7 * frame["Run"], "min")
    frame.to_parquet(tmp_path / "a.parquet")
    assert_same(read_runs(tmp_path / "a.csv", NAMED), RUNS)
    assert_same(read_runs(tmp_path / "a.parquet", NAMED), RUNS)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda f: pd.concat([f, f[5:6]]), "line 46 repeats run '1'"),
        (lambda f: f.drop(index=6), "advances by 2 in run '1'"),
        (lambda f: f.drop(index=7), "Run '1' .* has 3 rows, and most have 4"),
        (lambda f: f.assign(pump=f["pump"].drop(index=5)), "line 7: '' in column 'pump'"),
        (lambda f: f.assign(purity=f["purity"].mask(f.index == 3, -9999)), "line 5.*is `bad`"),
        (lambda f: f.rename(columns={"pump": "pumps"}), "The nearest is 'pumps'"),
    ],
)
def test_faulty_rows_are_named(tmp_path, edit, message):
    edit(rows()).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=message):
        read_runs(tmp_path / "a.csv", NAMED.model_copy(update={"bad": (-9999,)}))


@pytest.mark.parametrize(
    "settings",
    [
        {"state": ["a", "A"]},
        {"state": "reason"},
        {"state": "a", "valid": {"b": [0, 1]}},
        {"state": "a", "valid": {"a": [1, 0]}},
        {"state": "a", "tag": "name"},
        {"state": [1, "1"]},
        {"states": ["a"]},
    ],
)
def test_inconsistent_settings(settings):
    with pytest.raises(ValidationError):
        Columns(**settings)


def series(folder, frame, history=0, **settings):
    pd.DataFrame(frame).to_csv(folder / "log.csv", index=False)
    columns = Columns(**{"state": "level", "control": "pump", "interval": 10, "window": 2} | settings)
    return read_runs(folder / "log.csv", columns, history)


@given(st.integers(0, 2**32))
def test_uneven_series_against_a_second_by_second_sum(tmp_path_factory, seed):
    random = np.random.default_rng(seed)
    time = np.r_[0, random.integers(1, 25, 30).cumsum()]
    frame = pd.DataFrame({"time": time, "level": 3 + 0.5 * time, "pump": random.normal(size=31)})
    untidy = pd.concat([frame, frame[:5]]).sample(frac=1, random_state=0)
    runs = series(tmp_path_factory.mktemp("log"), untidy, history=1)
    count = time[-1] // 30
    np.testing.assert_array_equal(runs["start"], 30 * np.arange(count))
    np.testing.assert_allclose(runs["state"][..., 0], 3 + 0.5 * (runs["start"][:, None] + [0, 10, 20, 30]))
    each_second = frame["pump"].to_numpy()[:-1].repeat(np.diff(time))[: 30 * count]
    np.testing.assert_allclose(
        runs["control"][..., 0], each_second.reshape(count, 3, 10).mean(-1), atol=1e-12
    )


def test_windows_bridge_a_bad_value_and_never_a_gap(tmp_path):
    time = np.arange(0, 200, 10)
    level = time.astype(object)
    level[2], level[8:12] = "Bad", ["I/O Timeout", -9999, "", 1e6]
    settings = {"bad": [-9999], "valid": {"Level": [-1e4, 500]}}
    runs = series(tmp_path, {"time": time, "level": level, "pump": time / 7}, **settings)
    assert runs["start"].tolist() == [0, 20, 40, 120, 140, 160]
    np.testing.assert_array_equal(runs["state"][..., 0], runs["start"][:, None] + [0, 10, 20])
    np.testing.assert_array_equal(runs["control"][..., 0], runs["state"][:, :-1, 0] / 7)
    assert "4 of 19 readings of 'level'" in runs["notes"][0]


def test_an_excursion_between_instants_and_clashing_stamps_are_noted(tmp_path):
    runs = series(tmp_path, {"time": [0, 5, 10, 15, 15, 20], "level": [1, 9, 2, 50, 60, 1], "pump": 1})
    assert runs["state"].ravel().tolist() == [1, 2, 1]
    assert "2 that disagree" in runs["notes"][0]
    assert "up to 7 beyond" in runs["notes"][-1]


def test_long_form_with_a_control_logged_only_when_it_changes(tmp_path):
    readings = [(t, "LEVEL", t) for t in range(0, 90, 10)] + [(5, "other", "12:30")]
    readings += [(0, "pump", 1), (55, "pump", 3), (80, "pump", 0)]
    frame = pd.DataFrame(readings, columns=["time", "tag", "value"])
    assert series(tmp_path, frame, tag="tag")["start"].tolist() == [60]
    assert series(tmp_path, frame, tag="tag", max_hold=60)["control"].ravel().tolist() == [1] * 5 + [2, 3, 3]
    frame.loc[len(frame)] = 20, "pump", "Bad"
    assert series(tmp_path, frame, tag="tag", max_hold=60)["start"].tolist() == [60]


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M"],
)
def test_date_formats(tmp_path, form):
    dates = pd.date_range("2024-03-12", periods=5, freq="13h")
    runs = series(tmp_path, {"time": dates.strftime(form), "level": 1, "pump": 2}, interval=13 * 3600)
    assert runs["start"].tolist() == [dates[0].timestamp(), dates[2].timestamp()]


def test_ambiguous_dates_need_a_format(tmp_path):
    frame = {"time": [f"01/02/2024 00:00:{s}0" for s in range(3)], "level": 1, "pump": 2}
    with pytest.raises(InputError, match=r"day or the month first.*date_format"):
        series(tmp_path, frame)
    assert series(tmp_path, frame, date_format="%d/%m/%Y %H:%M:%S")["start"] == 1706745600


def test_the_hour_that_a_clock_repeats_is_left_out(tmp_path):
    dates = pd.date_range("2024-10-26 23:00Z", periods=25, freq="10min")
    local = dates.tz_convert("Europe/Oslo").tz_localize(None)
    frame = {"time": local, "level": np.arange(25), "pump": 2}
    runs = series(tmp_path, frame, interval=600, timezone="Europe/Oslo")
    assert runs["state"][:, 0, 0].tolist() == [0, 2, 18, 20, 22]
    np.testing.assert_array_equal(runs["start"], dates[0].timestamp() + 600 * runs["state"][:, 0, 0])
    with pytest.raises(InputError, match="Unknown timezone"):
        series(tmp_path, frame, timezone="Oslo")


def test_series_that_give_no_runs_or_too_many(tmp_path):
    frame = {"time": [0, 1e4, 2e4], "level": 1, "pump": 2}
    with pytest.raises(InputError, match="has 0 steps of 10 s, where a run needs 2"):
        series(tmp_path, frame)
    with pytest.raises(InputError, match="GiB"):
        series(tmp_path, frame, interval=1e-6, max_gap=1e4)
    with pytest.raises(InputError, match="0 good readings of 'pump'"):
        series(tmp_path, frame | {"pump": "Error 503"})
    with pytest.raises(InputError, match=r"line 3: '\(2\)' in column 'pump' is not a plain number"):
        series(tmp_path, frame | {"pump": ["1", "(2)", "3"]})
