import numpy as np
import pytest
import torch
from toy_plants import (
    AMBIENT,
    LIMIT,
    STEPS,
    TASK,
    diffusion_planner,
    furnace,
    furnace_cases,
    furnace_logs,
    furnace_planner,
    replayed,
)

import pdeguard as pg
from pdeguard.control import storage


def cost(state, cases):
    return ((state[:, -1] - cases["target"]) ** 2).mean()


@pytest.mark.parametrize(("trained", "share"), [(furnace_planner, 0.002), (diffusion_planner, 0.02)])
def test_plans_reach_the_target_and_stay_safe_in_replay(trained, share):
    cases = furnace_cases(60)
    planner = trained()
    before = storage.fingerprint(planner.model)
    plans = planner.plan(cases)
    state = furnace(cases["initial"], plans["best_effort"])
    assert plans["accepted"].sum() >= 57 and state[plans["accepted"]].max() <= LIMIT
    assert cost(state, cases) < share * cost(furnace(cases["initial"], 0 * plans["best_effort"]), cases)
    assert (np.abs(plans["best_effort"]) <= TASK["control"]["max"]).all()
    np.testing.assert_allclose(plans["predicted_state"], state, atol=1.0)
    assert storage.fingerprint(planner.model) == before


@pytest.mark.parametrize("trained", [furnace_planner, diffusion_planner])
def test_plans_with_no_margin_still_end_inside_the_limit(trained):
    cases = furnace_cases(4) | {"target": np.full((4, 3), LIMIT + 5)}
    plans = trained().using(margin_scale=0.0, tuning=0, refinement=30).plan(cases)
    assert plans["accepted"].all() and (plans["margin"] == 0).all()
    assert LIMIT - 1 < plans["predicted_state"].max((1, 2)).min() <= plans["predicted_state"].max() < LIMIT


@pytest.mark.parametrize("trained", [furnace_planner, diffusion_planner])
def test_a_plan_does_not_depend_on_its_batch(trained):
    cases, planner = furnace_cases(9), trained().using(tuning=0, refinement=50)
    together = planner.plan(cases)["control"]
    alone = planner.plan({name: array[[7, 2]] for name, array in cases.items()})["control"]
    assert np.abs((alone - together[[7, 2]]) / TASK["control"]["max"]).max() < 2e-3
    assert np.array_equal(planner.plan(cases)["control"], together)


def test_the_seed_changes_the_samples():
    planner, cases = diffusion_planner().using(tuning=0), furnace_cases(2)
    assert not np.array_equal(planner.plan(cases, seed=1)["best_effort"], planner.plan(cases)["best_effort"])


def test_a_planner_with_no_diffusion_model_needs_refinement():
    with pytest.raises(pg.InputError, match="no diffusion model"):
        furnace_planner().using(refinement=0).plan(furnace_cases(1))


def test_refusals_say_why_and_cannot_be_applied():
    cases = furnace_cases(4)
    cases["initial"][0, 1] = LIMIT + 0.5
    cases["initial"][1] -= 273.15
    cases["initial"][2] = 1e30
    plans = furnace_planner().plan(cases)
    assert plans["accepted"].tolist() == [False, False, False, True]
    assert plans["reason"][0].startswith("starts unsafe") and plans["reason"][3] == ""
    assert all(reason.startswith("outside the logs") for reason in plans["reason"][1:3])
    assert np.isnan(plans["control"][:3]).all() and np.array_equal(
        plans["control"][3], plans["best_effort"][3]
    )
    assert (np.abs(plans["best_effort"]) <= TASK["control"]["max"]).all()


def test_a_case_with_no_safe_plan_is_refused():
    forced = pg.calibrate(furnace_planner(), TASK | {"control": {"min": [25, 0.0025], "max": [30, 0.003]}})
    plans = forced.plan(furnace_cases(3))
    assert all(reason.startswith("no plan inside the margin") for reason in plans["reason"])
    assert (plans["slack"] < 0).all()


@pytest.mark.parametrize("beyond", [15, 5000])
def test_an_unsafe_target_gets_the_closest_safe_plan(beyond):
    cases = furnace_cases(6) | {"target": np.full((6, 3), LIMIT + beyond)}
    plans = replayed(furnace_planner().plan(cases))
    assert (
        plans["accepted"].all()
        and LIMIT - 4 < plans["state"][:, -1].max(1).min() <= plans["state"].max() <= LIMIT
    )
    assert (plans["predicted_cost"] > beyond**2).all()


def test_a_new_limit_and_coverage_need_no_training():
    planner, cases = furnace_planner(), furnace_cases(20)
    cases = {"initial": cases["initial"].clip(max=625), "target": cases["target"] + 20}
    plans = replayed(pg.calibrate(planner, TASK | {"safety": {"max": 630}}).plan(cases))
    assert plans["accepted"].all() and 627 < plans["state"].max() <= 630
    assert pg.calibrate(planner, coverage=0.8).model.margin.quantile < planner.model.margin.quantile
    strict = pg.calibrate(planner, coverage=0.9999)
    assert strict.model.margin.quantile > planner.model.margin.quantile and "Gaussian" in str(strict.account)
    assert pg.calibrate(planner, runs=furnace_logs(200, seed=9)).account.held_out == 1200
    with pytest.raises(pg.InputError, match="Train a new model"):
        pg.calibrate(planner, TASK | {"objective": {"kind": "track"}})


@pytest.mark.parametrize(
    "change", [lambda runs: runs, lambda runs: runs[500:].round(5), lambda runs: runs[::-1].astype("f4")]
)
def test_the_training_logs_cannot_calibrate(change):
    logs = furnace_logs(1000)
    with pytest.raises(pg.InputError, match="trained or calibrated on"):
        pg.calibrate(
            furnace_planner(),
            runs=logs | {"state": change(logs["state"]), "control": change(1e4 * logs["control"]) / 1e4},
        )


def test_nor_can_the_same_runs_twice():
    once = pg.calibrate(furnace_planner(), runs=furnace_logs(100, seed=9))
    with pytest.raises(pg.InputError, match="trained or calibrated on"):
        pg.calibrate(once, runs=furnace_logs(100, seed=9))


def test_rate_limits_start_from_the_control_in_force():
    rate = [12.0, 0.001]
    planner = pg.calibrate(furnace_planner(), TASK | {"control": TASK["control"] | {"rate": rate}})
    cases = furnace_cases(8)
    with pytest.raises(pg.InputError, match="current_control"):
        planner.plan(cases)
    now = np.tile([-20.0, 0.0], (8, 1))
    now[0, 0] = 100
    plans = replayed(planner.plan(cases | {"current_control": now}))
    assert plans["accepted"].tolist() == [False] + 7 * [True] and "now in force" in plans["reason"][0]
    assert (np.abs(np.diff(plans["control"], axis=1, prepend=now[:, None]))[1:] <= rate).all()
    assert plans["state"][1:].max() <= LIMIT


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cases: cases.pop("target"), "no array 'target'"),
        (lambda cases: cases.update(initial=cases["initial"][:, :2]), r"\(3, 2\).*\(cases, 3\)"),
        (lambda cases: cases.update(target=cases["target"][:2]), "same number of cases"),
        (lambda cases: cases["initial"].__setitem__((1, 1), np.nan), "NaN"),
        (lambda cases: cases["target"].__setitem__((2, 0), np.nan), "first in case 2"),
        (lambda cases: cases.update(initial=np.empty((0, 3))), "no cases"),
    ],
)
def test_bad_cases_are_named(change, message):
    cases = furnace_cases(3)
    change(cases)
    with pytest.raises(pg.InputError, match=message):
        furnace_planner().plan(cases)


def test_feedback_holds_the_limit_where_the_open_loop_breaks_it():
    planner, push = furnace_planner(), 2.0
    case = {"initial": np.full(3, AMBIENT + 25), "target": np.full(3, LIMIT - 3)}
    plans = planner.plan({name: array[None] for name, array in case.items()})
    assert furnace(case["initial"][None], plans["control"], push)[:, -1].max() > LIMIT
    controller, states = pg.Controller(planner, case), [case["initial"]]
    for _ in range(STEPS):
        action = controller.step(states[-1])
        states.append(furnace(states[-1][None], action.best_effort[None, None], push)[0, 1])
    assert action.accepted and np.max(states[2:]) <= LIMIT  # nothing warned of the first push
    assert np.abs(states[-1] - case["target"]).max() < 5
    with pytest.raises(pg.InputError, match="steps are over"):
        controller.step(states[-1])


def test_the_controller_says_when_it_has_no_safe_plan_and_can_run_on():
    case = {"initial": np.full(3, AMBIENT), "target": np.full(3, AMBIENT + 20)}
    controller = pg.Controller(furnace_planner(), case, recede=True)
    state = case["initial"]
    for _ in range(3 * STEPS):
        action = controller.step(state)
        state = furnace(state[None], action.control[None, None])[0, 1]
        assert action.accepted and action.plan.shape == (STEPS, 2)
    action = controller.step(np.full(3, LIMIT + 5))
    assert not action.accepted and "starts unsafe" in action.reason
    assert np.isnan(action.control).all() and np.isfinite(action.best_effort).all()


def test_a_saved_planner_plans_the_same(tmp_path):
    furnace_planner().save(tmp_path / "model")
    loaded, cases = pg.load_planner(tmp_path / "model", device="cpu"), furnace_cases(3)
    assert loaded.fingerprint == furnace_planner().fingerprint
    np.testing.assert_allclose(
        loaded.plan(cases)["control"], furnace_planner().plan(cases)["control"], rtol=1e-3
    )


def test_calibration_does_not_depend_on_the_callers_random_state():
    found = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        found.append(pg.calibrate(furnace_planner(), coverage=0.9, runs=furnace_logs(20, 3)).fingerprint)
    assert found[0] == found[1]
