from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from pdeguard.errors import InputError
from pdeguard.io.columns import Columns
from pdeguard.io.runs import read_logs, read_runs

MEASURED = Path(__file__).parents[3] / "shared" / "measured"
U, Y = np.random.default_rng(0).normal(size=(2, 61)).round(6)


def logs(folder, frame, **table):
    pd.DataFrame(frame).to_csv(folder / "log.csv", index=False)
    return read_logs(folder / "log.csv", Columns(**{"state": "y", "control": "u"} | table))


def assert_series(read, y=Y, u=U):
    np.testing.assert_array_equal(read["state"], y[None, :, None])
    np.testing.assert_array_equal(read["control"], u[None, :-1, None])


def save_matlab_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["u"], file["y"] = U[None], Y[None]


def save_workbook(path):
    pd.DataFrame({"u": U, "y": Y}).to_excel(path, index=False, startrow=2, startcol=1)


@pytest.mark.parametrize(
    ("name", "save", "control", "state"),
    [
        ("a.csv", lambda path: pd.DataFrame({"u": U, "y": Y}).to_csv(path), "u", "y"),
        ("a.csv", lambda path: pd.DataFrame(np.c_[U, Y]).to_csv(path, index=False), 0, 1),
        ("a.dat", lambda path: np.savetxt(path, np.c_[U, Y]), [0], ["1"]),
        ("a.txt", lambda path: np.savetxt(path, np.c_[U, Y], "%12.6f", "\t"), 0, 1),
        ("a.xlsx", save_workbook, "u", "y"),
        ("a.mat", lambda path: savemat(path, {"u": U[:, None], "y": Y, "Ts": 1, "by": "me"}), "u", "y"),
        ("a.mat", lambda path: savemat(path, {"data": {"u": U, "y": Y}}), "u", "y"),
        ("a.mat", lambda path: savemat(path, {"data": np.c_[U, Y]}), 0, 1),
        ("a.mat", save_matlab_73, "u", "y"),
        ("a.npz", lambda path: np.savez(path, u=U[:-1], y=Y), "u", "y"),
    ],
)
def test_one_series_with_no_clock(tmp_path, name, save, control, state):
    save(tmp_path / name)
    read = read_logs(tmp_path / name, Columns(state=state, control=control, interval=4))
    assert_series(read)
    assert (read["interval"], read["substeps"], read["dated"], read["notes"]) == (4, 1, False, [])
    assert "interval" not in read_logs(tmp_path / name, Columns(state=state, control=control))


def test_names_that_the_table_lacks(tmp_path):
    np.savetxt(tmp_path / "a.dat", np.c_[U, Y])
    with pytest.raises(InputError, match="has no header"):
        read_logs(tmp_path / "a.dat", Columns(state="y", control="u"))
    for setting in ({"time": "time"}, {"time": "clock"}, {"run": "run"}, {"step": "k"}):
        with pytest.raises(InputError, match="has no column"):
            logs(tmp_path, {"u": U, "y": Y}, **setting)
    assert_series(logs(tmp_path, {"u": U, "y": Y}, **Columns(state="y", control="u").model_dump()))


def test_an_unnamed_clock_must_agree_with_the_rows(tmp_path):
    frame = {"t": np.r_[:30, 33:64] / 60, "u": U, "y": Y}
    with pytest.raises(InputError, match=r"'t' .* looks like a clock, and does not advance evenly"):
        logs(tmp_path, frame)
    assert_series(logs(tmp_path, frame, time=""))
    assert np.isnan(logs(tmp_path, frame, step="t")["state"][0]).nonzero()[0].tolist() == [30, 31, 32]
    with pytest.raises(InputError, match="advances by 1 where `interval` is 5"):
        logs(tmp_path, frame | {"t": np.arange(61)}, interval=5)
    assert_series(logs(tmp_path, {"T": 20 + U, "u": U, "y": Y}))
    read = logs(tmp_path, {"when": pd.date_range("2024-01-01", periods=61, freq="15min"), "u": U, "y": Y})
    assert (read["interval"], read["dated"], read["start"].tolist()) == (900, True, [1704067200])


@given(st.integers(0, 2**32), st.sampled_from([1, 2, 5]), st.sampled_from([0.998, 1, 1.005]))
@settings(max_examples=15)
def test_jitter_and_drift_blend_nothing(tmp_path_factory, seed, substeps, rate):
    time = 100 + rate * np.arange(61) + np.random.default_rng(seed).uniform(-0.07, 0.07, 61)
    read = logs(tmp_path_factory.mktemp("log"), {"time": time, "u": U, "y": Y}, interval=substeps)
    assert_series(read)
    assert read["substeps"] == substeps


def test_a_log_faster_than_the_most_substeps_keeps_the_amount_fed(tmp_path):
    time = np.arange(361)
    read = logs(tmp_path, {"time": time, "u": time % 2, "y": time}, interval=120)
    assert read["substeps"] == 60
    np.testing.assert_array_equal(read["state"].ravel(), time[::2])
    np.testing.assert_allclose(read["control"], 0.5)


def test_what_an_even_log_lacks_is_nan(tmp_path):
    y, u = Y.astype(object), U.astype(object)
    y[[0, 5, 9, 20]], u[[7, 30, 31]] = ["", "Bad", "", -9999], ["", "Bad", -9999]
    frame = pd.DataFrame({"time": range(61), "u": u, "y": y}).drop([40, *range(50, 55)])
    expected_y, expected_u = Y.copy(), U.copy()
    expected_y[[0, 5, 9, 20, 40, *range(50, 55)]] = expected_u[[7, 30, 31, *range(50, 55)]] = np.nan
    expected_u[40] = U[39]  # held over a short gap in the stamps
    assert_series(logs(tmp_path, frame), expected_y, expected_u)


def test_a_control_logged_only_on_change_holds(tmp_path):
    u = np.where(np.arange(61) % 20, np.nan, U)
    read = logs(tmp_path, {"time": range(61), "u": u, "y": Y}, max_hold=20)
    assert_series(read, u=U[np.arange(61) // 20 * 20])


@pytest.mark.parametrize("long", [True, False])
def test_signals_on_rows_of_their_own(tmp_path, long):
    time = 10.0 * np.arange(61)
    frame = pd.concat([pd.DataFrame({"time": time, "y": Y}), pd.DataFrame({"time": time + 0.1, "u": U})])
    frame = frame.melt("time", var_name="tag").dropna() if long else frame
    read = logs(tmp_path, frame, tag="tag" if long else None)
    assert_series(read)
    assert read["interval"] == 10


def test_a_slow_state_between_the_instants_is_bridged_only_on_request(tmp_path):
    frame = {"time": range(61), "u": 1, "y": np.where(np.arange(61) % 20 == 3, np.arange(61), np.nan)}
    with pytest.raises(InputError, match=r"'y' has the fewest readings.*max_gap"):
        logs(tmp_path, frame, interval=5)
    state = logs(tmp_path, frame, interval=5, max_gap=20)["state"].ravel()
    np.testing.assert_allclose(state, [np.nan, *range(5, 45, 5), *[np.nan] * 4])


def test_uneven_stamps_are_bridged_and_long_gaps_split(tmp_path):
    time = np.cumsum(np.random.default_rng(0).integers(4, 18, 61)) + 10**9 * (np.arange(61) > 30)
    read = logs(tmp_path, {"time": time, "u": 1, "y": time % 10**9}, interval=10)
    assert len(read["state"]) == 2
    for start, state in zip(read["start"], read["state"], strict=True):
        np.testing.assert_allclose(state[:, 0], start % 10**9 + 10 * np.arange(len(state)), atol=1e-6)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("table", [{}, {"interval": 1}])
def test_experiments_keep_their_own_clocks_and_lengths(tmp_path, labelled, table):
    time = np.r_[:10, :21, :30] + np.random.default_rng(0).uniform(0, 0.05, 61)
    labels = {"run": np.repeat([9, 10, 11], [10, 21, 30])} if labelled else {}
    read = logs(tmp_path, labels | {"time": time, "u": U, "y": Y}, **table)
    for role, values, end in (("state", Y, None), ("control", U, -1)):
        assert [one[:, 0].tolist() for one in read[role]] == [
            p[:end].tolist() for p in np.split(values, [10, 31])
        ]
    runs = read_runs(tmp_path / "log.csv", Columns(state="y", control="u", window=9, **table))
    assert runs["state"][:, 0, 0].tolist() == Y[[0, 10, 19, 31, 40, 49]].tolist()


@pytest.mark.parametrize(
    "order",
    [
        np.r_[60:-1:-1],
        np.random.default_rng(0).permutation(61),
        np.r_[:40, 20:61],
        np.r_[:9, 10:50, 9, 50:61],
    ],
    ids=["newest first", "shuffled", "exported twice", "one late"],
)
def test_rows_out_of_order_are_no_restart(tmp_path, order):
    assert_series(logs(tmp_path, pd.DataFrame({"time": range(61), "u": U, "y": Y}).iloc[order]))


def test_experiments_that_cannot_be_told_apart_are_refused(tmp_path):
    with pytest.raises(InputError, match="several experiments"):
        logs(tmp_path, {"time": np.arange(61) // 2, "u": U, "y": Y})


def test_arrays_may_lack_readings(tmp_path):
    state = np.random.default_rng(0).random((4, 6, 2))
    state[0, 1, 0], state[1, 2, 1], state[2, 3] = np.nan, -9999, np.inf
    np.savez(tmp_path / "a.npz", state=state, control=np.ones((4, 5)))
    read = read_logs(tmp_path / "a.npz")
    np.testing.assert_array_equal(read["state"], np.where(np.abs(state) <= 1, state, np.nan))
    assert "-9999" in read["notes"][0]


@pytest.mark.parametrize(
    ("name", "table", "rows"),
    [
        ("cascaded_tanks.csv", {"state": "yEst", "control": "uEst", "interval": 4}, 1024),
        ("dryer.dat", {"state": 1, "control": 0}, 1000),
        ("dutch_house_1.csv", {"state": "yTi", "control": "Thm", "disturbance": ["Ta", "Ps"]}, 4181),
        ("tclab_mimo_b.txt", {"state": "Temperature 1", "control": "Heater 1", "time": "Time (sec)"}, 201),
        ("tclab_sine2.csv", {"state": "T1", "control": "Q1", "interval": 5}, 901),
    ],
)
def test_measured_files_are_read_as_they_are(name, table, rows):
    if not MEASURED.is_dir():
        pytest.skip("the measured plants are not here")
    state = read_logs(MEASURED / name, Columns(**table))["state"]
    first = Columns(**table).state[0]
    frame = pd.read_csv(MEASURED / name, sep="[,;\t] *", engine="python", header=None if first == "1" else 0)
    frame.columns = [str(column).strip('"') for column in frame.columns]
    assert state.shape == (1, rows, 1)
    np.testing.assert_allclose(state.ravel(), frame[first], 1e-12)


def test_the_sheet_with_numbers_or_the_named_one(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"about": ["a step test"]}).to_excel(book, sheet_name="Read me", index=False)
        pd.DataFrame({"u": U, "y": Y}).to_excel(book, sheet_name="May", index=False)
    assert_series(read_logs(tmp_path / "a.xlsx", Columns(state="y", control="u")))
    with pd.ExcelWriter(tmp_path / "a.xlsx", mode="a") as book:
        pd.DataFrame({"u": Y, "y": U}).to_excel(book, sheet_name="June", index=False)
    with pytest.raises(InputError, match=r"\['May', 'June'\].*`sheet`"):
        read_logs(tmp_path / "a.xlsx", Columns(state="y", control="u"))
    assert_series(read_logs(tmp_path / "a.xlsx", Columns(state="y", control="u", sheet="june")), U, Y)


@pytest.mark.parametrize("name", ["a.xlsx", "a.mat"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.5])
def test_a_file_that_was_cut_short(tmp_path, name, kept):
    path = tmp_path / name
    save_workbook(path) if name == "a.xlsx" else savemat(path, {"u": U, "y": Y})
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="Cannot read"):
        read_logs(path, Columns(state="y", control="u"))


@pytest.mark.parametrize("words", [[False, True], ["OFF", "On"]])
def test_a_switch_may_be_logged_in_words(tmp_path, words):
    assert_series(logs(tmp_path, {"u": np.take(words, (U > 0) * 1), "y": Y}), u=(U > 0) * 1.0)


def test_a_switchs_word_among_numbers_is_a_bad_reading(tmp_path):
    read = logs(tmp_path, {"u": U, "y": [*Y[:5], "OFF", *Y[6:]]})
    assert_series(read, y=np.r_[Y[:5], np.nan, Y[6:]])


@pytest.mark.parametrize("index", [False, True])
def test_exports_may_be_joined_with_their_headers(tmp_path, index):
    frame = pd.DataFrame({"time": pd.date_range("2024-05-01", periods=len(U), freq="min"), "u": U, "y": Y})
    (tmp_path / "log.csv").write_text("".join(part.to_csv(index=index) for part in (frame[:30], frame[30:])))
    assert_series(read_logs(tmp_path / "log.csv", Columns(state="y", control="u")))


def test_durations_as_pandas_writes_them_are_seconds(tmp_path):
    read = logs(tmp_path, {"time": pd.to_timedelta(np.arange(61), "h"), "u": U, "y": Y})
    assert_series(read)
    assert read["interval"] == 3600
