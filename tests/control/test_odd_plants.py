"""Logs as plants really give them: switches, extreme units, and noisy tags that the task never reads."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_plants import LIMIT, STEPS, TASK, furnace, furnace_cases, furnace_logs, networks_only

import pdeguard as pg
from pdeguard.control.data.runs import Layout
from pdeguard.control.task.actuators import Actuators

FREE = {"objective": {"kind": "final"}, "safety": {"max": LIMIT}}


def relay_furnace(initial, control):
    """Its first heater is on or off, whatever is asked of it."""
    return furnace(initial, np.stack([np.where(control[..., 0] > 0.5, 12, -12), control[..., 1]], -1))


def test_a_switch_is_planned_on_or_off():
    logs, cases = furnace_logs(600), furnace_cases(16)
    logs["control"][..., 0] = logs["control"][..., 0] > 0
    logs["state"] = relay_furnace(logs["state"][:, 0], logs["control"])
    cases["target"] = relay_furnace(cases["initial"], logs["control"][:16])[:, -1].clip(max=LIMIT - 2)
    planner = pg.train_planner(logs, FREE, steps=300, device="cpu")
    plans = planner.plan(cases)
    state = relay_furnace(cases["initial"], plans["best_effort"])
    assert set(plans["best_effort"][..., 0].ravel()) == {0, 1} and "settings 1 apart" in str(planner.account)
    assert plans["accepted"].all() and state.max() <= LIMIT
    assert ((state[:, -1] - cases["target"]) ** 2).mean() < 0.02 * cases["target"].var()
    alone = planner.plan({name: array[3:4] for name, array in cases.items()})
    assert np.array_equal(alone["control"][0], plans["control"][3])
    controller = pg.Controller(planner, {name: array[0] for name, array in cases.items()})
    assert controller.step(cases["initial"][0]).control[0] in (0, 1)
    freed = pg.calibrate(planner, FREE | {"control": {"increment": 0}}).plan(cases)
    assert len(set(freed["best_effort"][..., 0].ravel())) > STEPS


def gears(**ranges):
    logged = torch.arange(6.0, dtype=torch.float64).view(1, 6, 1)
    task = pg.Task.of(FREE | {"control": ranges})
    return Actuators.of(task, Layout((1,), (1,), (0,), (0,), 6), logged[0, [0, -1]], logged)


@given(st.lists(st.floats(-9, 9), min_size=2, max_size=8), st.floats(1, 4), st.floats(0.5, 3))
def test_settings_meet_the_range_and_the_rate(wanted, now, rate):
    in_force = torch.tensor([[now]], dtype=torch.float64)
    control = gears(min=0.5, max=4.5, rate=rate).project(torch.tensor(wanted).view(1, -1, 1), in_force)
    assert set(control.flatten().tolist()) <= {1, 2, 3, 4}
    assert control.flatten().diff(prepend=in_force[0]).abs().max() <= rate


def test_a_range_between_two_settings_is_an_error():
    with pytest.raises(pg.InputError, match="no setting"):
        gears(min=1.2, max=1.8)


def test_units_whose_squares_overflow_single_precision():
    logs, cases = furnace_logs(400), furnace_cases(8)
    logs["state"] = (1e19 * logs["state"]).astype(np.float32)
    planner = pg.train_planner(logs, TASK | {"safety": {"max": 1e19 * LIMIT}}, steps=150, device="cpu")
    plans = planner.plan({name: 1e19 * array for name, array in cases.items()})
    state = furnace(cases["initial"], plans["control"])
    assert state.max() <= LIMIT and np.abs(state[:, -1] - cases["target"]).mean() < 1


def test_a_noisy_output_that_the_task_ignores_does_not_spoil_the_model():
    logs = furnace_logs(400)
    noisy = logs | {"output": np.random.default_rng(0).normal(size=(400, STEPS + 1, 3))}
    plain, other = (pg.train_planner(runs, TASK, steps=20, device="cpu").account for runs in (logs, noisy))
    assert max(plain.relative_error, other.relative_error) < 1e-3 and not other.obstacles


def test_a_failed_reading_among_the_logs_is_named():
    logs = furnace_logs(200)
    logs["state"][5, 3, 1] = -123456
    planner = pg.train_planner(logs, TASK, steps=1, device="cpu")
    assert "`state` spans -1.235e+05" in planner.account.obstacles[0]
    plans = planner.plan(furnace_cases(2))
    assert not plans["accepted"].any() and "spans" in plans["reason"][0] and "refused" in planner.assurance()


def test_a_loggers_code_among_the_logs_is_a_missing_reading():
    logs = furnace_logs(200)
    logs["state"][5, 3, 1] = -9999
    planner = pg.train_planner(logs, TASK, steps=8, device="cpu")
    assert planner.account.relative_error < 0.01 and "-9999" in planner.notes[0]


def test_a_command_with_a_time_budget_resumes(cli, tmp_path, monkeypatch):
    class KilledError(Exception):
        pass

    def kill(*_, **__):
        raise KilledError

    networks_only(monkeypatch)
    np.savez(tmp_path / "runs.npz", **furnace_logs(200))
    (tmp_path / "task.toml").write_text(f'[objective]\nkind = "final"\n[safety]\nmax = {LIMIT}')
    monkeypatch.chdir(tmp_path)
    command = ("control", "train", "runs.npz", "--task", "task.toml", "--minutes", 0.01, "-o", "model")
    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr("pdeguard.training.checkpoint.EVERY", 0)
        patch.setattr("pdeguard.control.train.calibration", kill)
        cli(*command)
    monkeypatch.setattr("pdeguard.cli.shared.START_AND_EXIT", 0.3)  # start-up never takes the same time twice
    assert "Resuming" in cli(*command).err
