import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.columns import Columns
from pdeguard.io.plans import read_cases, read_plans, write_plans

NAMED = Columns(state=["Level A", "Level B"], control="pump", output="purity", disturbance="feed")


def make(state=(2,), track=False):
    """Cases, plans and a replay with every array. The second case is refused."""
    random = np.random.default_rng(0)

    def draw(**shapes):
        return {name: random.normal(size=(3, *shape)) for name, shape in shapes.items()}

    frames = (5,) if track else ()
    cases = draw(initial=state, target=(*frames, *state), initial_output=(1,), target_output=(*frames, 1))
    cases |= draw(current_control=(1,), disturbance=(4, 1), history_state=(2, *state), history_output=(2, 1))
    cases |= draw(history_control=(2, 1), history_disturbance=(2, 1))
    cases["case"], cases["target"][:, 0] = np.array(["007", "=SUM(A1)", "Öl; 1,5"]), np.nan
    plans = cases | draw(control=(4, 1), best_effort=(4, 1), predicted_state=(5, *state), margin=(2,))
    plans |= draw(predicted_output=(5, 1), predicted_cost=()) | {"slack": np.array([0.1, -np.inf, np.nan])}
    plans |= {"accepted": np.array([True, False, True]), "reason": np.array(["", "too hot, by 2 K", ""])}
    plans["plan_id"] = np.array(["00123", "1e5", "ab"])
    replay = plans | draw(state=(5, *state), output=(5, 1))
    replay["control"][1] = replay["state"][1] = replay["output"][1] = np.nan
    return cases, plans, replay


def assert_same(read, expected):
    assert read.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(read[name], expected[name], err_msg=name, strict=True)


def edited(folder, arrays, edit):
    write_plans(folder / "a.csv", arrays, NAMED)
    edit(pd.read_csv(folder / "a.csv", dtype=str)).to_csv(folder / "a.csv", index=False)
    return read_plans(folder / "a.csv", NAMED)


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".nc", ".mat", ".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize(
    ("columns", "state", "track"),
    [(NAMED, (2,), False), (NAMED, (2,), True), (None, (2, 3), False), (None, (), True)],
)
def test_round_trips_are_exact(tmp_path, suffix, columns, state, track):
    for arrays, read in zip(make(state, track), (read_cases, read_plans, read_plans), strict=True):
        write_plans(tmp_path / f"a{suffix}", arrays, columns)
        assert_same(read(tmp_path / f"a{suffix}", columns), arrays)


def test_filling_in_the_measured_columns_makes_a_replay(tmp_path):
    _, plans, _ = make()

    def fill(frame):
        ran = (frame["accepted"] == "true") & (frame["step"].astype(int) > 0)
        frame.loc[ran, "Level A"] = frame.loc[ran, "Level B"] = frame["step"]
        return frame.assign(remark="by hand").sort_values("step", kind="stable")

    replay = edited(tmp_path, plans, fill)
    state = replay.pop("state")
    assert_same(replay, plans)
    np.testing.assert_array_equal(state[::2, 0], plans["initial"][::2])
    assert state[2, 1:, 1].tolist() == [1, 2, 3, 4]
    assert np.isnan(state[1]).all()


@pytest.mark.parametrize("deleted", [[0], [3], [6], range(7)])
def test_a_plan_that_lost_rows_is_absent(tmp_path, deleted):
    _, _, replay = make()
    read = edited(tmp_path, replay, lambda frame: frame.drop(index=deleted))
    for name in replay:
        np.testing.assert_array_equal(read[name], replay[name][1:])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda f: pd.concat([f, f[3:4]]), "line 23 repeats case '007'"),
        (lambda f: f.assign(accepted=["false", *f["accepted"][1:]]), "`accepted` differs"),
        (lambda f: f[f["step"] != "4"], "has all its rows, steps -2 to 4"),
        (lambda f: f.assign(accepted="maybe"), "neither true nor false"),
        (lambda f: f.assign(step=["99", *f["step"][1:]]), "past the plan's 4 steps"),
        (lambda f: f.assign(step=["", *f["step"][1:]]), "not a count of steps"),
        (lambda f: f.drop(columns="Level B"), "no column 'Level B'"),
    ],
)
def test_faulty_replays_are_named(tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        edited(tmp_path, make()[2], edit)


def test_cases_typed_by_hand(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("level a,level b,Target level a,Target level b,current pump\n1,2,3,,5\n")
    expected = {"initial": [[1.0, 2]], "target": [[3, np.nan]], "current_control": [[5.0]]}
    assert_same(read_cases(path, NAMED), expected)

    path.write_text("case,step,level a,level b,pump,feed\nA,-1,1,2,3,4\nA,0,5,6,,7\nA,1,,,,8\n")
    expected = {"case": ["A"], "initial": [[5.0, 6]], "disturbance": [[[7.0], [8]]]}
    expected |= {
        "history_state": [[[1.0, 2]]],
        "history_control": [[[3.0]]],
        "history_disturbance": [[[4.0]]],
    }
    assert_same(read_cases(path, NAMED), expected)

    path.write_text("level a,level b\n1,\n")
    with pytest.raises(InputError, match="`initial` is NaN"):
        read_cases(path, NAMED)
    with pytest.raises(InputError, match="no columns for the first state"):
        read_cases(path)


def test_a_target_follows_the_axes_of_the_first_state(tmp_path):
    field = np.arange(18.0).reshape(2, 3, 3)
    data = {
        "initial": (("y", "x", "case"), field.transpose(1, 2, 0)),
        "target": (("x", "y", "case"), field.T),
    }
    xr.Dataset(data).to_netcdf(tmp_path / "a.nc")
    assert_same(read_cases(tmp_path / "a.nc"), {"initial": field, "target": field})


def test_what_a_table_cannot_hold_is_refused_before_writing(tmp_path):
    with pytest.raises(InputError, match="different label"):
        write_plans(tmp_path / "a.csv", make()[1] | {"case": np.array(["a", "b", "a"])})
    with pytest.raises(InputError, match="names 2 state columns"):
        write_plans(tmp_path / "a.csv", make((3,))[1], NAMED)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".nc", ".mat", ".csv", ".parquet", ".xlsx"])
@pytest.mark.parametrize("columns", [NAMED, Columns(state=[1, 2], control=0, output=3, disturbance=4)])
def test_cases_to_predict_and_their_prediction(tmp_path, suffix, columns):
    cases, plans, _ = make()
    cases["control"] = plans["control"]
    cases["history_state"][0, 0] = cases["control"][1, 2:] = cases["disturbance"][1, 2:] = np.nan
    write_plans(tmp_path / f"a{suffix}", cases, columns)
    assert_same(read_cases(tmp_path / f"a{suffix}", columns), cases)
    prediction = cases | {"flagged": np.array([False, True, False]), "reason": np.array(["", "far out", ""])}
    for shift, kind in enumerate(("lower", "predicted", "upper")):
        prediction |= {f"{kind}_{role}": plans[f"predicted_{role}"] + shift for role in ("state", "output")}
    write_plans(tmp_path / f"a{suffix}", prediction, columns)
    assert_same(read_plans(tmp_path / f"a{suffix}", columns), prediction)


def test_history_may_have_failed_readings_and_the_present_may_not(tmp_path):
    path, columns = tmp_path / "a.csv", Columns(state="level", control="pump")
    path.write_text("step,level,pump\n-4,1,1\n-3,Bad,1\n-2,-9999,1\n-1,2,\n0,3,5\n1,,6\n2,,7\n")
    cases = read_cases(path, columns)
    np.testing.assert_array_equal(cases["history_state"].ravel(), [1, np.nan, np.nan, 2])
    assert cases["control"].ravel().tolist() == [5, 6, 7]
    path.write_text("level\n1\n2.5\n-9999\n")
    with pytest.raises(InputError, match="holds -9999 for case 2"):
        read_cases(path, columns)


def test_a_control_needs_an_axis_of_steps(tmp_path):
    np.savez(tmp_path / "a.npz", initial=np.ones((3, 2)), control=np.ones(3))
    with pytest.raises(InputError, match=r"needs \(cases, steps"):
        read_cases(tmp_path / "a.npz")


def test_a_total_is_no_case(tmp_path):
    path, columns = tmp_path / "a.csv", Columns(state="level")
    cases = "case,level,target level\nMax,1,2\nB,2.5,4\nC,3,7\n"
    path.write_text(cases + "Total,6.5,13\n")
    assert read_cases(path, columns)["case"].tolist() == ["Max", "B", "C"]
    for row, message in (("Total,1,1", "is not the sum"), ("Yhteensä,6.5,13", "line 5 is the sum")):
        path.write_text(cases + row, "utf-8")
        with pytest.raises(InputError, match=message):
            read_cases(path, columns)
