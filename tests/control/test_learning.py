"""Kinds of plant and task, each trained briefly and judged by replay."""

import h5py
import numpy as np
import pytest
from toy_plants import (
    AMBIENT,
    LIMIT,
    STEPS,
    TASK,
    furnace,
    furnace_cases,
    furnace_logs,
    networks_only,
    spring,
)

import pdeguard as pg
from pdeguard.control.models.neural.recurrent import Recurrent
from pdeguard.control.models.neural.stepper import Stepper
from pdeguard.control.models.parametric.stack import Stack
from pdeguard.io import large_runs


def train(runs, task, steps=300, **options):
    return pg.train_planner(runs, task, steps=steps, device="cpu", **options)


def test_steps_make_training_reproducible_and_large_files_are_read_in_pieces(tmp_path, monkeypatch):
    logs = furnace_logs(200)
    networks_only(monkeypatch)
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        file.update(logs)
    monkeypatch.setattr(large_runs, "LARGE", 0)
    planners = [train(logs, TASK, 20, seed=seed) for seed in (1, 0)]
    monkeypatch.setattr("pdeguard.workflows.control.logs_of", None)
    planners = [train(tmp_path / "runs.h5", TASK, 20), *reversed(planners)]
    assert planners[0].fingerprint == planners[1].fingerprint != planners[2].fingerprint


@pytest.mark.parametrize("programmed", [True, False])
def test_a_network_that_is_a_little_better_is_kept_unless_a_program_can_plan(programmed, monkeypatch):
    select = "pdeguard.control.models.select"
    monkeypatch.setattr("pdeguard.control.models.parametric.candidates.Candidates.exact", False)
    monkeypatch.setattr(f"{select}.extend", lambda *_: None)
    monkeypatch.setattr(f"{select}.fits_program", lambda *_: programmed)
    monkeypatch.setattr(f"{select}._error", lambda model, *_: 1.0 if isinstance(model, Stack) else 0.8)
    assert isinstance(train(furnace_logs(200), TASK, 4).model.plant.dynamics, Stack) == programmed


def test_a_plant_with_memory_plans_from_its_history():
    random = np.random.default_rng(0)

    def draw(count):
        start, force = random.normal(size=(2, count, 1)), random.uniform(-1, 1, (count, 10, 1))
        return start, force, spring(*start, force)

    _, force, state = draw(600)
    task = {"objective": {"kind": "final"}, "safety": {"min": -4, "max": 4}, "plant": {"history": 2}}
    planner = train({"state": state, "control": force}, task)
    assert planner.account.memory >= 1 and planner.account.relative_error < 1e-3

    start, force, state = draw(20)
    cases = {"initial": state[:, 2], "target": np.full((20, 1), 0.5)}
    plans = planner.plan(cases | {"history_state": state[:, :2], "history_control": force[:, :2]})
    assert (
        planner.plan(cases)["margin"] > 100 * plans["margin"]
    ).all()  # with no history, the speed is unknown
    true = spring(*start, np.concatenate([force[:, :2], plans["best_effort"]], 1))[plans["accepted"], 2:]
    assert len(true) >= 14 and np.abs(true).max() <= 4 and np.abs(true[:, -1] - 0.5).max() < 0.02


@pytest.mark.parametrize("kind", [Stepper, Recurrent])
def test_a_network_keeps_each_stated_delay(kind, tmp_path, monkeypatch):
    def late(initial, control):
        first = np.concatenate([0 * control[:, :2, :1], control[:, :-2, :1]], 1)
        return furnace(initial, np.concatenate([first, control[..., 1:]], 2))

    networks_only(monkeypatch)
    monkeypatch.setattr("pdeguard.control.models.neural.fit.Stepper", kind)
    logs = furnace_logs(400)
    logs["state"] = late(logs["state"][:, 0], logs["control"])
    train(logs, TASK | {"plant": {"delay": [2, 0]}}, 150, output=tmp_path / "model")
    planner = pg.load_planner(tmp_path / "model", device="cpu")
    assert isinstance(planner.model.plant.dynamics, kind)

    initial, control = np.full((3, 3), AMBIENT), np.zeros((3, STEPS, 2))
    control[1, 1:, 0], control[2, 1:, 1] = 10, 0.002
    predicted = planner.predict({"initial": initial, "control": control})["predicted_state"]
    effect, true = (run[1:] - run[0] for run in (predicted, late(initial, control)))
    np.testing.assert_array_equal(np.abs(effect).max(2) > 1e-3, np.abs(true).max(2) > 0)
    assert np.abs(effect - true).max() < 0.3 * np.abs(true).max()


def test_a_forecast_disturbance_and_a_clock_are_planned_around():
    random, daily = np.random.default_rng(0), 6 * np.sin(np.arange(STEPS))[:, None] ** 3
    logs, feed = furnace_logs(600), random.uniform(-8, 8, (600, STEPS, 1))
    state = furnace(logs["state"][:, 0], logs["control"], feed + daily)
    planner = train({"state": state, "control": logs["control"], "disturbance": feed}, TASK)
    cases = furnace_cases(12) | {"disturbance": random.uniform(-6, 6, (12, STEPS, 1))}
    plans = planner.plan(cases)
    true = furnace(cases["initial"], plans["control"], cases["disturbance"] + daily)
    np.testing.assert_allclose(true, plans["predicted_state"], atol=1.5)
    assert true.max() <= LIMIT
    assert "disturbance" in planner.plan(cases | {"disturbance": cases["disturbance"] + 100})["reason"][0]


def test_an_output_is_raised_up_to_a_limit_on_another():
    def outputs(state):
        return np.stack([(state[..., 2] - AMBIENT).cumsum(1), state[..., :2].mean(-1)], -1)

    logs = furnace_logs(600)
    task = TASK | {
        "objective": {"kind": "raise", "of": "output", "channels": [0]},
        "safety": {"of": "output", "channels": [1], "max": 620},
    }
    planner = train(logs | {"output": outputs(logs["state"])}, task)
    plans = planner.plan({"initial": AMBIENT + np.linspace(-10, 10, 12).reshape(4, 3)})
    true = outputs(furnace(plans["initial"], plans["control"]))
    assert true[..., 1].max() <= 620
    assert true[:, -1, 0].min() > np.quantile(outputs(logs["state"])[:, -1, 0], 0.95)


def test_a_long_run_is_tracked_on_some_channels(tmp_path):
    random = np.random.default_rng(0)
    control = random.uniform(-1, 1, (400, 24, 2)) * TASK["control"]["max"]
    logs = {"state": furnace(AMBIENT + random.uniform(-20, 20, (400, 3)), control), "control": control}
    planner = train(logs, TASK | {"objective": {"kind": "track", "channels": [0]}}, 200)
    target = np.full((2, 25, 3), np.nan)
    target[:, 1:, 0] = AMBIENT + 15 * np.sin(np.arange(24) / 3)
    plans = planner.plan({"initial": np.full((2, 3), AMBIENT), "target": target})
    assert np.nanmax(np.abs(furnace(plans["initial"], plans["control"]) - target)) < 1.5


@pytest.mark.slow
def test_a_hidden_state_gets_a_recurrent_model_that_survives_saving(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pdeguard.control.models.neural.fit.RACE_SHARES", (0.3, 0.3)
    )  # a short budget, mostly racing
    networks_only(monkeypatch)
    control = np.random.default_rng(0).normal(0, 0.6, (500, 12, 1))
    state = np.concatenate([0 * control[:, :1], control], 1)
    state[:, 9:] += control[:, :1]  # the first control comes back, later than any window reaches
    task = {"objective": {"kind": "raise"}, "safety": {"max": 1.5}, "margin": {"coverage": 0.9}}
    planner = train({"state": state, "control": control}, task, 1000, output=tmp_path / "model")
    assert isinstance(planner.model.plant.dynamics, Recurrent)
    loaded, case = pg.load_planner(tmp_path / "model", device="cpu"), {"initial": np.zeros((1, 1))}
    np.testing.assert_allclose(loaded.plan(case)["best_effort"], planner.plan(case)["best_effort"], atol=1e-3)


def test_python_functions_are_stored_by_name_and_supplied_again(tmp_path):
    @pg.named("evenness", version=2)
    def evenness(runs):
        return runs.state[:, -1].var(-1) + (runs.state[:, -1].mean(-1) - 620) ** 2

    @pg.named("gap")
    def gap(runs):
        return (runs.state[:, 1:, 0] - runs.state[:, 1:, 2]).abs()

    task = {"objective": {"kind": "custom", "function": evenness}, "safety": {"score": gap, "max": 10}}
    train(furnace_logs(600), task, output=tmp_path / "model")
    with pytest.raises(pg.InputError, match="'evenness', version 2"):
        pg.load_planner(tmp_path / "model", functions=[gap, pg.named("evenness")(evenness.call)])
    plans = pg.load_planner(tmp_path / "model", functions=[evenness, gap]).plan(
        {"initial": np.full((1, 3), AMBIENT)}
    )
    true = furnace(plans["initial"], plans["control"])[0]
    assert np.abs(true[:, 0] - true[:, 2]).max() <= 10 and np.abs(true[-1] - 620).max() < 2


def test_a_declared_budget_is_conserved_and_a_wrong_one_refused():
    from pdeguard.problems.aquifer import Aquifer

    logs, task = pg.simulate("aquifer", 170), Aquifer().task()
    plans, budget = train(logs, task, 30).plan(pg.simulate("aquifer", 2, cases=True)), task["budget"]
    gained = np.diff(budget["weights"] * plans["predicted_state"].astype(float).sum((2, 3)), axis=1)
    np.testing.assert_allclose(
        gained, plans["best_effort"] @ budget["control"] + budget["constant"], atol=1.0
    )
    with pytest.raises(pg.InputError, match="do not obey"):
        train(logs, task | {"budget": budget | {"control": 10.0}})


def test_the_account_names_locked_actuators_and_hopeless_logs():
    logs = furnace_logs(300)
    first = logs["control"][..., :1]
    control = np.concatenate([logs["control"], 2 * first + 1, np.ones_like(first)], -1)
    account = train(
        logs | {"control": control}, {"objective": {"kind": "final"}, "safety": {"max": LIMIT}}, 40
    ).account
    assert [note.split()[1] for note in account.notes if "never moved" in note] == ["0", "2", "3"]
    assert not account.obstacles and str(account).endswith("The logs support this task.")
    noise = {"state": np.random.default_rng(0).normal(size=logs["state"].shape), "control": logs["control"]}
    assert "may not support" in str(train(noise, TASK, 10).account)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda logs: {name: array[:4] for name, array in logs.items()}, r"\[plant\] horizon"),
        (lambda logs: logs | {"control": logs["control"][:, 1:]}, r"\(200, 7, 3\).*\(200, 5, 2\)"),
        (lambda logs: {"state": logs["state"]}, "no array 'control'"),
        (lambda logs: logs | {"state": logs["state"] * [1, np.nan, 1]}, "Value 1 of `state` has no reading"),
        (lambda logs: logs | {"control": 0 * logs["control"]}, "never changes"),
        (lambda logs: logs | {"control": logs["control"] + 100}, "overlaps"),
    ],
)
def test_bad_logs_are_named_and_leave_nothing(tmp_path, change, message):
    with pytest.raises(pg.InputError, match=message):
        train(change(furnace_logs(200)), TASK, output=tmp_path / "model")
    assert not list(tmp_path.iterdir())
