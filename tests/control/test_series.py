"""One noisy series, as plants give it: with gaps, dead time and feedback.

Each is judged by the true plant.
"""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from toy_plants import networks_only

import pdeguard as pg
from pdeguard.control.data.series import Series, interpolated, overlaps, stitched

POLE, GAIN, H = 0.85, 2.0, 12
TASK = {"objective": {"kind": "track"}, "safety": {"max": 1.0}, "plant": {"horizon": H}}


def logged(rows, law=None, seed=0, delay=0, upset=0.02, noise=0.01, substeps=1):
    """y' = a y + (1 − a) GAIN u + an unlogged, lasting upset. With no `law`, u takes random steps."""
    random, pole = np.random.default_rng(seed), POLE ** (1 / substeps)
    push = (
        lfilter([upset * 0.44 / substeps], [1, -(0.9 ** (1 / substeps))], random.normal(size=rows))
        / substeps**0.5
    )
    wanted = random.uniform(-0.7, 0.7, rows).repeat(8 * substeps)
    true, y, u = np.zeros(rows + 1), noise * random.normal(size=rows + 1), np.zeros(rows)
    for k in range(rows):
        u[k] = wanted[k] if law is None else law(y[k], wanted[k])
        true[k + 1] = pole * true[k] + (1 - pole) * GAIN * u[k - delay] * (k >= delay) + push[k]
        y[k + 1] += true[k + 1]
    return {"state": y[None, :, None], "control": u[None, :, None]} | (
        {"substeps": substeps} if substeps > 1 else {}
    )


def train(runs, steps=30, **sections):
    return pg.train_planner(runs, TASK | sections, steps=steps, device="cpu")


@functools.cache
def trained():
    return train(logged(2000))


def step_response(planner, history=0):
    past = {"history_state": np.zeros((2, history, 1)), "history_control": np.zeros((2, history, 1))}
    control = np.array([0.2, -0.2])[:, None, None].repeat(H, 1)
    up, down = planner.predict(past | {"initial": np.zeros((2, 1)), "control": control})["predicted_state"]
    return (up - down)[:, 0] / 0.4


TRUE_RESPONSE = GAIN * (1 - POLE ** np.arange(H + 1))


@pytest.mark.parametrize("rows", [150, 2000])
def test_a_series_of_any_length_gives_the_true_response(rows):
    planner = trained() if rows == 2000 else train(logged(rows, upset=0.003))
    np.testing.assert_allclose(step_response(planner), TRUE_RESPONSE, atol=0.15)
    assert not planner.account.obstacles and planner.model.diffusion is None


def test_missing_readings_and_controls_and_unequal_experiments():
    runs, random = [logged(rows, seed=rows) for rows in (700, 9, 400)], np.random.default_rng(0)
    runs = {name: [run[name][0] for run in runs] for name in ("state", "control")}
    for state in runs["state"]:
        state[random.random(len(state)) < 0.15] = np.nan
    runs["control"][0][300:320] = np.nan
    np.testing.assert_allclose(step_response(train(runs)), TRUE_RESPONSE, atol=0.2)


@pytest.mark.parametrize("known", [{}, {"delay": 7}])
def test_dead_time_is_found_or_taken_from_the_task(known):
    planner = train(logged(1500, delay=7, upset=0.003), plant={"horizon": H, "history": 10} | known)
    response = step_response(planner, 10)
    np.testing.assert_allclose(response, np.r_[np.zeros(7), TRUE_RESPONSE[:-7]], atol=0.1)
    assert planner.account.memory <= 10 and (not known or not response[:8].any())


def test_a_stated_sign_that_the_logs_contradict_refuses_plans():
    assert not train(logged(500), 5, plant={"horizon": H, "gain": 1}).account.obstacles
    assert "contradict" in train(logged(500), 5, plant={"horizon": H, "gain": -1}).account.obstacles[-1]


@pytest.mark.parametrize(
    ("law", "substeps"),
    [
        (lambda y, wanted: 2 * (0.2 * wanted - y), 1),
        (lambda y, wanted: np.sign(0.5 * wanted - y) * 0.6, 1),
        (lambda y, wanted: 6 * (0.2 * wanted - y), 4),
    ],
    ids=["proportional", "relay", "fast"],
)
def test_feedback_is_found_and_does_not_bias_the_response(law, substeps):
    planner = train(
        logged(5000, law, upset=0.04, noise=0.003, substeps=substeps), 10, plant={"horizon": H, "history": 6}
    )
    assert planner.account.feedback and planner.model.plant.layout.substeps == substeps
    # A tight loop hides the slow response most, so the tolerance grows with it.
    np.testing.assert_allclose(step_response(planner, 6), TRUE_RESPONSE, rtol=0.3, atol=0.05)


def test_open_loop_logs_are_seldom_taken_for_feedback():
    assert sum(train(logged(400, seed=seed), 1).account.feedback for seed in range(6)) <= 1


def test_a_saturated_sensor_is_predicted_as_it_reads_and_planned_as_the_plant_is(tmp_path):
    runs = logged(1500, upset=0.003)
    train(runs | {"state": runs["state"].clip(max=0.4)}, 60, safety={"max": 0.45}).save(tmp_path / "model")
    planner, start = pg.load_planner(tmp_path / "model"), {"initial": np.zeros((1, 1))}
    control = np.r_[np.full(8, 0.55), np.full(4, -0.3)]

    def true(control):
        return lfilter([(1 - POLE) * GAIN], [1, -POLE], control)

    predicted = planner.predict(start | {"control": control[None, :, None]})["predicted_state"][0, 1:, 0]
    np.testing.assert_allclose(predicted, true(control).clip(max=0.4), atol=0.08)
    assert predicted.max() == pytest.approx(0.4)
    plans = planner.plan(start | {"target": np.full((1, 1), 0.8)})
    assert plans["accepted"][0] and 0.25 < true(plans["control"][0, :, 0]).max() < 0.45


@pytest.mark.parametrize("digits", [2, 12])
def test_logs_of_one_sine_give_the_true_response_or_refuse_plans(digits):
    phase = iter(range(800))
    runs = logged(800, lambda y, _: round(0.6 * np.sin(0.2 * next(phase)), digits), upset=0.002)
    planner = train(runs, 5, plant={"horizon": H, "history": 20})
    assert planner.account.obstacles or np.abs(step_response(planner, 20) - TRUE_RESPONSE).max() < 0.2


@pytest.mark.parametrize("network", [False, True])
def test_a_loop_with_nothing_of_its_own_refuses_plans_and_names_a_test(network, monkeypatch):
    if network:
        networks_only(monkeypatch)
        monkeypatch.setattr("pdeguard.control.models.select.NONLINEAR", -1)
    planner = train(logged(2000, lambda y, _: -2 * y), 5)
    plans = planner.plan({"initial": [[0.0]], "target": [[0.05]]})
    assert ("network" in planner.account.model) == network
    assert not plans["accepted"][0] and "Log a test" in plans["reason"][0]


def test_controls_that_unlogged_upsets_drown_refuse_plans():
    obstacles = train(logged(3000, lambda _, wanted: 0.05 * wanted, upset=0.1), 1).account.obstacles
    assert any("lost in the model's error" in obstacle for obstacle in obstacles)


def test_answers_to_readings_that_the_log_lost_are_no_moves_of_the_controls_own():
    for law, refused in ((lambda y, _: -2 * y, True), (lambda y, wanted: 2 * (0.2 * wanted - y), False)):
        runs = logged(4000, law, noise=0.03)
        runs["state"][0, 1:][np.random.default_rng(0).random(4000) < 0.1] = np.nan
        assert bool(train(runs, 1).account.obstacles) == refused


def test_an_upset_that_lasts_a_run_and_that_the_operator_offsets():
    random = np.random.default_rng(0)
    upset, state = random.normal(size=(400, 1)), [random.normal(size=(400, 1))]
    control = -upset[:, None] + 0.1 * random.normal(size=(400, 8, 1))
    for k in range(8):
        state.append(0.5 * state[-1] + control[:, k] + upset)
    planner = train({"state": np.stack(state, 1), "control": control}, 5, plant={})
    # With no history the upset is unknown, and it moves the state by twice its own size.
    assert planner.account.feedback and min(planner.account.margins.values()) > 2 * 2


def test_peaks_between_instants_are_kept_within_the_limit():
    def swing(start, valve):
        states = [start]
        for setting in valve.repeat(6, 1).T:
            level, speed = states[-1].T
            speed = 0.85 * speed + 0.4 * (setting - level)
            states.append(np.stack([level + speed, speed], 1))
        return np.stack(states, 1)

    valve = np.random.default_rng(0).uniform(0, 1, (1, 300))
    runs = {"state": swing(np.zeros((1, 2)), valve), "control": valve.repeat(6, 1)[..., None], "substeps": 6}
    aim = {"channels": [0]}
    planner = train(
        runs, 5, objective={"kind": "final"} | aim, safety={"max": 0.9} | aim, plant={"horizon": 3}
    )
    plans = planner.plan({"initial": [[0.1, 0], [0.5, 0]], "target": [[1.0, 0]] * 2})
    peaks = swing(plans["initial"], plans["control"][..., 0])[..., 0].max(1)
    assert (peaks > 0.85).all() and (peaks <= 0.9).all()


def test_overlapping_windows_count_as_the_series_that_they_came_from():
    runs, rows = logged(300), np.arange(300 - H)[:, None] + np.arange(H + 1)
    windows = {"state": runs["state"][0, rows], "control": runs["control"][0, rows[:, :-1]]}
    shuffled = {
        name: array[np.random.default_rng(0).permutation(len(rows))] for name, array in windows.items()
    }
    (series,) = stitched(shuffled, overlaps(shuffled, adjacent=False))
    assert np.array_equal(series["state"], runs["state"][0, :-1])
    assert train(shuffled, 1, plant={}).account.effective_size < 1.1 * 300 / H


def cases_from(runs, history, starts):
    past, state, control = np.add.outer(starts, np.arange(-history, 0)), runs["state"][0], runs["control"][0]
    future = control[np.add.outer(starts, np.arange(H))]
    return {
        "initial": state[starts],
        "history_state": state[past],
        "history_control": control[past],
        "control": future,
    }


def test_a_case_may_bring_any_history_and_is_planned_as_it_is_alone():
    planner, cases = trained(), cases_from(logged(400, seed=5), 200, [250, 300, 350])
    cases["initial"] = cases["initial"].clip(max=0.5)
    cases["history_state"][1] = cases["history_control"][1] = np.nan
    cases["history_state"][2, -3] = np.nan
    plans = planner.plan(cases | {"target": np.ones((3, 1))})
    bare = planner.plan({"initial": cases["initial"][1:2], "target": [[1.0]]})
    np.testing.assert_allclose(plans["best_effort"][1], bare["best_effort"][0], atol=1e-4)
    assert np.isfinite(plans["predicted_state"]).all()


def test_predictions_of_any_length_stay_finite_and_flag_what_is_outside_the_logs():
    control = np.zeros((3, 500, 1))
    control[1], control[2, 5:] = 1e30, np.nan
    found = trained().predict({"initial": [[0.0], [-1e30], [0.0]], "control": control})
    assert found["flagged"].tolist() == [False, True, False] and "outside the logs" in found["reason"][1]
    assert all(np.isfinite(found[f"{edge}_state"][:2]).all() for edge in ("lower", "predicted", "upper"))
    assert np.isnan(found["upper_state"][2, 6:]).all() and np.isfinite(found["upper_state"][2, :6]).all()


def test_validation_agrees_with_predictions_made_by_hand():
    planner, later = trained(), logged(600, seed=3)
    history = planner.model.plant.layout.history
    starts = np.arange(history, 600 - H + 1)
    found, checked = planner.predict(cases_from(later, history, starts)), planner.validate(later)
    true = later["state"][0, np.add.outer(starts, np.arange(1, H + 1))]
    assert checked.error == pytest.approx(
        np.sqrt(np.mean((found["predicted_state"][:, 1:] - true) ** 2)), rel=1e-3
    )
    assert checked.hold_error == pytest.approx(np.sqrt(np.mean((found["initial"][:, None] - true) ** 2)))
    assert checked.upper_missed == pytest.approx((true > found["upper_state"][:, 1:]).any(1).mean(), abs=0.01)
    assert checked.error < 1.15 * checked.arx_error and not checked.seen
    np.testing.assert_allclose(checked.step_responses[0, :, 0], TRUE_RESPONSE, atol=0.2)
    assert planner.validate(logged(2000)).seen and planner.validate(logged(30, seed=4)).windows


def test_several_files_train_together(cli, tmp_path):
    for name, rows in (("a", 200), ("b", 300)):
        runs = logged(rows, seed=rows)
        pd.DataFrame({"y": runs["state"][0, :-1, 0], "u": runs["control"][0, :, 0]}).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    task = tmp_path / "task.toml"
    task.write_text('[objective]\nkind="track"\n[safety]\nmax=1\n[table]\nstate="y"\ncontrol="u"\nwindow=10')
    command = ("control", "train", tmp_path / "a.csv", tmp_path / "b.csv", "--task", task, "--steps", 1)
    assert cli(*command, "-o", tmp_path / "model").status == 0
    assert 40 <= pg.load_planner(tmp_path / "model").account.held_out <= 50


@pytest.mark.parametrize(
    ("rows", "plant", "message"),
    [
        (500, {}, "horizon"),
        (20, {"horizon": 30}, "longest stretch"),
        (40, {"horizon": 30}, "Log more"),
        (9000, {"horizon": 5000}, "limit"),
    ],
)
def test_a_series_that_cannot_serve_its_horizon_says_so(rows, plant, message):
    with pytest.raises(pg.InputError, match=message):
        train(logged(rows), plant=plant)


@given(st.lists(st.booleans(), min_size=2, max_size=12).filter(any))
def test_missing_readings_are_interpolated_as_numpy_does(read):
    values, at = np.sin(np.arange(len(read))), np.flatnonzero(read)
    filled = interpolated(torch.tensor(np.where(read, values, np.nan))[None])[0]
    np.testing.assert_allclose(filled, np.interp(np.arange(len(read)), at, values[at]), atol=1e-7)


def test_a_short_gap_in_a_control_is_held_and_a_long_one_ends_the_experiment():
    control = np.array([np.nan, 1, np.nan, np.nan, 2, np.nan, np.nan, np.nan, 3.0])[:, None]
    series = Series.of([{"state": np.zeros((10, 1)), "control": control}])
    assert series.age.tolist() == [0, 0, 1, 2, 3, 4, 5, 6, 0, 1]
    assert series.arrays["control"][1:7, 0].tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("runs", [np.zeros((9, 2)), [{"state": [0.0]}]])
def test_logs_that_are_neither_files_nor_named_arrays_are_refused(runs):
    with pytest.raises(pg.InputError, match="Logs are files, or one dictionary"):
        pg.train_planner(runs, {"objective": {"kind": "track"}, "safety": {"max": 1}}, steps=1)
