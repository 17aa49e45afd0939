import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear
from scipy.signal import lfilter

from pdeguard.bench.catalogue import run_benchmark
from pdeguard.bench.series import feedback, measured
from pdeguard.bench.series.arx import ARX, margin, series_of
from pdeguard.bench.series.qp import solve_qp
from pdeguard.bench.series.records import Experiments

MEASURED = Path(__file__).parents[3] / "shared" / "measured"


@pytest.fixture
def data():
    if not MEASURED.is_dir():
        pytest.skip("the measured plants are not beside this checkout")
    return MEASURED


@given(st.integers(0, 10_000), st.integers(1, 6), st.integers(0, 5), st.sampled_from([1.0, 300.0]))
def test_the_quadratic_program_agrees_with_bounded_least_squares(seed, size, rows, stiffness):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(size + 4, size)), 3 * random.normal(size=size + 4)
    g, h = stiffness * random.normal(size=(rows, size)), stiffness * random.normal(size=rows)
    bounds = np.r_[-np.ones(size), np.zeros(rows)], np.r_[np.ones(size), np.full(rows, np.inf)]
    matrix = np.block([[a, np.zeros((len(a), rows))], [g, np.eye(rows)]])
    wanted = lsq_linear(matrix, np.r_[b, h], bounds, method="bvls", tol=1e-14, max_iter=1000).x[:size]
    np.testing.assert_allclose(solve_qp(a, b, g, h, -np.ones(size), np.ones(size)), wanted, atol=1e-3)


def test_arx_recovers_a_delayed_plant_from_experiments_with_gaps():
    u = np.random.default_rng(0).normal(size=(3, 200, 1))
    y = lfilter([0, 0, 0, 0.5], [1, -1.2, 0.4], u, axis=1) + 7
    logged = y.copy()
    logged[0, 50:60] = np.nan
    model = ARX.select([(logged[0], u[0, :-1]), (logged[1, :90], u[1, :89])], history=5, horizon=10)
    np.testing.assert_allclose(model.predict(y[2:, :6], u[2:, :-1]), y[2:, 6:], atol=1e-7)


def test_the_margin_covers_whole_runs_of_a_known_noise():
    random = np.random.default_rng(0)
    y = lfilter([1], [1, -0.8], random.normal(size=(20_001, 1)), axis=0)
    model = ARX.fit([(y, random.normal(size=(20_000, 1)))], order=1)
    edge = margin(model.sample_errors(15, 20_000, random), 0.9)
    fresh = lfilter([1], [1, -0.8], random.normal(size=(20_000, 15, 1)), axis=1)
    assert (fresh <= edge).all(1).mean() == pytest.approx(0.9, abs=0.03)


def test_a_cut_keeps_whole_steps_and_shares_only_its_overlap():
    rows = np.arange(118.0)[:, None]
    early, late = Experiments([(rows, rows[:-1])], controls=1, substeps=3).cut(0.75, overlap=4)
    (y, v), (later, _) = early.coarse()[0], late.coarse()[0]
    assert y[:, 0].tolist() == list(range(0, 90, 3)) and v[:, 0].tolist() == list(range(1, 87, 3))
    assert later[:, 0].tolist() == list(range(78, 118, 3))


def test_arx_has_its_known_errors_on_the_measured_plants(cli, data):
    known = {"tanks": 0.56, "dryer": 0.077, "tclab_mimo": 0.49, "house3": 0.38, "house1": 1.17}
    done = cli("bench", "measured", "--data", data, "--methods", "arx", "--plants", ",".join(known), "--json")
    figures = json.loads(done.out)["comparisons"]["Methods"]
    assert {name: figures[f"{name}: ARX"]["error"] for name in known} == pytest.approx(known, rel=0.04)


def test_a_planner_is_given_what_arx_is_given(data, monkeypatch):
    def train(runs, task, **budget):
        model = ARX.select(series_of(runs), task["plant"]["history"], task["plant"]["horizon"])

        def predict(cases):
            now = cases["initial"][:, None]
            inputs = [np.hstack([cases[f"history_{n}"], cases[n]]) for n in ("control", "disturbance")]
            ahead = model.predict(np.hstack([cases["history_state"], now]), np.concatenate(inputs, 2))
            mean = np.hstack([now, ahead])
            return {"predicted_state": mean, "lower_state": mean - 100, "upper_state": mean - 50}

        return SimpleNamespace(predict=predict)

    monkeypatch.setattr(measured, "train_planner", train)
    rows = {row.key: row.value for row in run_benchmark("measured", data=data, plants=("house1",)).rows}
    assert rows == pytest.approx(
        {"house1_ratio": 1, "missed_lower": 0, "missed_upper": 1, "widest_band": 25 / 1.17}, rel=0.01
    )


def test_validation_never_reads_the_test_part(data, tmp_path):
    table = np.loadtxt(data / "dryer.dat")
    table[700:] = table[:300]
    np.savetxt(tmp_path / "dryer.dat", table)
    original, changed = (
        measured.run_measured("dryer", folder, validation=True, methods=("arx",))["ARX"]
        for folder in (data, tmp_path)
    )
    assert vars(changed) == pytest.approx(vars(original))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["measured"], "--data"),
        (["measured", "--data", "."], "tanks.csv"),
        (["feedback", "--plants", "x"], "'x'"),
    ],
)
def test_what_cannot_be_run_is_named(cli, arguments, named):
    done = cli("bench", *arguments)
    assert done.status == 2 and named in done.err


def test_refusals_count_in_the_cost_and_not_in_the_unsafe_share():
    _, case_set = feedback.prepare("valve", "open", cases=4)
    control = np.array([100.0, 0, 100, 100])[:, None, None].repeat(12, 1)  # the open valve is unsafe
    some, none = (
        feedback.score(case_set, {"best_effort": control, "accepted": np.arange(4) < count})
        for count in (2, 0)
    )
    assert (some.accepted, some.unsafe, none.accepted, none.unsafe) == (0.5, 0.5, 0, 0)
    assert some.cost == none.cost > 100


def test_the_peers_plans_lean_on_the_limit_of_a_linear_plant_and_keep_it():
    runs, case_set = feedback.prepare("heater", "open", cases=16)
    plans = feedback.plan_with_arx(runs, case_set)
    assert plans["accepted"].all() and feedback.score(case_set, plans).unsafe < 0.15
    assert -4 < np.median(case_set.process.excess(case_set.replay(plans["best_effort"])).max(-1)) < 0


def test_the_feedback_table_judges_our_plans_against_the_peers(monkeypatch):
    def plan(cases, seed):
        count = len(cases["initial"])
        return {"best_effort": np.full((count, 12, 1), 100.0), "accepted": np.ones(count, bool)}

    monkeypatch.setattr(feedback, "train_planner", lambda runs, task, **budget: SimpleNamespace(plan=plan))
    table = run_benchmark("feedback", plants=("valve",), quick=True)
    assert {row.key: row.met for row in table.rows} == {
        "valve_open_unsafe": False,
        "valve_open_accepted": True,
        "valve_open_cost_ratio": False,
    }
