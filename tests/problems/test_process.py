from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import expm

from pdeguard.problems.process.catalogue import DEVELOPMENT, HELD_BACK
from pdeguard.problems.process.logs import CaseSet, logged_runs
from pdeguard.problems.process.operation import Operation
from pdeguard.problems.process.policies import NOTCHES, POLICIES

PROCESSES = DEVELOPMENT | HELD_BACK
HEATER = replace(DEVELOPMENT["heater"], lengths=(200,))


def calm(process):
    """The same plant with no upsets and perfect sensors."""
    return replace(
        process, rates=lambda x, u, d, w: process.rates(x, u, d, 0 * w), noise=(0.0,) * len(process.noise)
    )


def step_response(process, control, steps):
    plant, readings = Operation(calm(process), 1, np.random.default_rng(0)), []
    for _ in range(steps):
        plant.advance(np.array([control], float), np.zeros((1, 0)))
        readings.append(plant.truth()[0, 0])
    return np.array(readings)


def test_the_heater_follows_the_exact_solution():
    a = np.array([[-1 / 12, 0], [1 / 3, -1 / 3]])
    exact = [80 + (expm(a * t) @ [-30, -30])[1] for t in range(1, 31)]
    np.testing.assert_allclose(step_response(HEATER, [100], 30), exact, atol=0.15)


def test_dead_time_inverse_response_and_instability_are_there():
    moved = abs(step_response(DEVELOPMENT["conveyor"], [100], 8) - 12) > 1e-9
    assert moved.tolist() == [False] * 6 + [True] * 2
    level = step_response(DEVELOPMENT["drum"], [60], 30)
    assert level[0] < -1 and level[-1] > 10
    rise = np.diff(step_response(DEVELOPMENT["exotherm"], [350.01], 20))
    assert (np.diff(rise) > 0).all()


def test_upsets_keep_unit_variance_and_their_time_constant():
    plant = Operation(HEATER, 20_000, np.random.default_rng(0))
    before = plant.w[0]
    plant.advance(np.full((20_000, 1), 50.0), np.zeros((20_000, 0)), substeps=80)
    np.testing.assert_allclose(np.cov(before, plant.w[0])[1], [np.exp(-1), 1], atol=0.06)


@pytest.mark.parametrize("name", PROCESSES)
def test_each_plant_gives_cases_inside_its_limit(name):
    process = PROCESSES[name]
    case_set = CaseSet.draw(process, POLICIES[process.policies[0]], 6)
    cases = case_set.cases()
    assert cases["history_control"].shape == (6, process.history, len(process.controls))
    assert (process.excess(cases["initial"]) < 0).all()
    assert process.excess(np.array(process.target)) >= 0
    held = cases["history_control"][:, -1:].repeat(process.horizon, 1)
    assert np.isfinite(process.cost(case_set.replay(held, 2))).all()


@pytest.mark.parametrize("name", ["conveyor", "fouling"])
def test_a_replay_goes_on_from_the_hidden_state_of_its_case(name):
    """The history, put through a fresh plant until that has forgotten its start, gives the same future."""
    process = replace(calm(DEVELOPMENT[name]), history=120)
    case_set = CaseSet.draw(process, POLICIES["moves"], 2)
    cases, plan = case_set.cases(), np.full((2, process.horizon, 1), 80.0)
    control = np.concatenate([cases["history_control"], plan], 1)
    known = np.concatenate([case_set.past["disturbance"], case_set.forecast], 1)
    plant, readings = Operation(process, 2, np.random.default_rng(0)), []
    for step in range(control.shape[1]):
        plant.advance(control[:, step], known[:, step])
        readings.append(plant.truth())
    np.testing.assert_allclose(readings[119], cases["initial"], atol=1e-6)
    np.testing.assert_allclose(np.stack(readings[120:], 1), case_set.replay(plan)[:, 0], atol=1e-6)


def test_replays_differ_by_repeat_and_leave_their_cases_alone():
    case_set, plan = CaseSet.draw(HEATER, POLICIES["open"], 3), np.full((3, 20, 1), 60.0)
    first = case_set.replay(plan, 2)
    assert (first[:, 0, -1] != first[:, 1, -1]).all()
    np.testing.assert_array_equal(case_set.replay(plan, 2), first)


def test_logs_have_their_lengths_gaps_and_rate():
    process = replace(DEVELOPMENT["column"], lengths=(60, 25), missing=0.3)
    runs = logged_runs(process, POLICIES["fast"])
    assert runs["substeps"] == 10
    assert [run.shape for run in runs["state"] + runs["control"]] == [(601, 2), (251, 2), (600, 2), (250, 2)]
    assert 0.1 < np.isnan(runs["state"][0]).mean() < 0.5 and np.isfinite(runs["control"][0]).all()


def test_only_an_excited_loop_moves_apart_from_its_readings():
    def unexplained(policy):
        runs = logged_runs(HEATER, POLICIES[policy])
        error, control = 50 - runs["state"][0][:-1, 0], runs["control"][0][:, 0]
        return abs(np.diff(control) - 3 * (np.diff(error) + error[1:] / 12)).max()

    assert unexplained("steady") < 1e-9
    assert min(unexplained("dither"), unexplained("moves")) > 1


def test_a_relay_and_an_operator_use_few_settings():
    relay, dialled = (logged_runs(HEATER, POLICIES[name])["control"][0] for name in ("onoff", "operator"))
    assert set(relay.ravel()) == {0, 100}
    assert not (dialled % (100 / NOTCHES)).any() and 0 < np.diff(dialled, axis=0).astype(bool).mean() < 0.5
