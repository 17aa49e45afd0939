from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_plants import LIMIT, STEPS, TASK, diffusion_planner, furnace, furnace_cases, furnace_logs

from pdeguard.baselines.baseline import Baseline, Course, Driver, Lessons
from pdeguard.baselines.catalogue import BASELINES
from pdeguard.baselines.cdt import NEAR_BEST, DecisionTransformer, _on_front
from pdeguard.baselines.cloning import SafeCloning
from pdeguard.baselines.pid import PID
from pdeguard.control.data.cases import Cases
from pdeguard.training.budget import Budget
from pdeguard.training.loop import seeded

CASES = furnace_cases(40)


@pytest.fixture(scope="module")
def lessons():
    return Lessons(diffusion_planner().model, furnace_logs(1000))


def steer(baseline, push=0.0, **settings):
    """The furnace's states and controls under a baseline, with an unmeasured push at each step."""
    driver, states, controls = Driver(baseline, CASES, settings), [CASES["initial"]], []
    for step in range(STEPS):
        controls.append(driver(step, {"state": states[-1]}))
        states.append(furnace(states[-1], controls[-1][:, None], push)[:, 1])
    return np.stack(states, 1), np.stack(controls, 1)


def cost(state):
    return np.mean((state[:, -1] - CASES["target"]) ** 2)


@pytest.mark.parametrize(
    ("name", "settings", "most_unsafe"),
    [
        ("BC", {"shrink": 0}, 40),
        ("BC-Safe", {"shrink": 0.01}, 20),
        ("CDT", {"cushion": 0.3}, 20),
        ("SL-Lag", {"cushion": 0.1, "effort": 1e-5}, 0),
        ("MPC-Lag", {"cushion": 0.1, "effort": 1e-5}, 0),
        ("TREBI", {"cushion": 0.1, "guidance": 0.1}, 10),
    ],
)
def test_each_baseline_controls_a_plant_it_was_not_written_for(lessons, name, settings, most_unsafe):
    with seeded(0):
        baseline = BASELINES[name][0](lessons)
        baseline.learn(Budget(steps=80))
    state, control = steer(baseline, **settings)
    assert cost(state) < 0.05 * cost(furnace(CASES["initial"], 0 * control))
    assert (state.max((1, 2)) > LIMIT).sum() <= most_unsafe
    assert (np.abs(control) <= np.float32(TASK["control"]["max"])).all()
    pushed = steer(baseline, push=2.0, **settings)[1]
    assert np.array_equal(pushed, control) != baseline.feedback


def test_the_multipliers_hold_a_limit_that_the_target_lies_beyond(lessons):
    baseline = BASELINES["SL-Lag"][0](lessons)
    driver = Driver(baseline, CASES | {"target": 0 * CASES["target"] + 655}, {"cushion": 0.03, "effort": 0})
    control = np.stack([driver(step, {}) for step in range(STEPS)], 1)
    last = furnace(CASES["initial"], control)[:, -1]
    assert np.abs(last.max(1) - LIMIT).max() < 3


def test_safe_cloning_imitates_the_safe_logs_alone(lessons):
    safe = np.flatnonzero(lessons.logs["state"].max((1, 2)) <= LIMIT)
    assert SafeCloning(lessons).teachers().tolist() == safe.tolist()


def test_the_excess_to_come_is_the_worst_of_the_later_frames(lessons):
    peaks = lessons.logs["state"].max(2)
    expected = np.stack([peaks[:, step + 1 :].max(1) - LIMIT for step in range(STEPS)], 1)
    np.testing.assert_allclose(lessons.runs.excess * lessons.model.margin.size, expected, atol=1e-3)


@pytest.mark.parametrize("lags", [1, 2])
def test_a_policy_sees_a_run_as_it_saw_the_logs(lessons, monkeypatch, lags):
    monkeypatch.setattr(type(lessons.model.plant), "memory", lags - 1)
    state, control = (lessons.logs[name][:3] for name in ("state", "control"))
    cases = Cases.of({"initial": state[:, 0], "target": state[:, -1]}, lessons.model.criteria)
    course = Course(lessons.model, cases)
    for step in range(1, STEPS):
        course.observe(control[:, step - 1], {"state": state[:, step]})
    torch.testing.assert_close(torch.stack(course.features, 1), replace(lessons).runs.features[:3])


def test_the_transformer_cannot_see_ahead(lessons):
    with seeded(0):
        model = DecisionTransformer(lessons)
        model.learn(Budget(steps=5))
    features, returns, steps = lessons.runs.features[:4, :5], torch.zeros(4, 5, 2), torch.arange(5)
    changed = returns.index_fill(1, torch.tensor(3), 1.0)
    with torch.no_grad():
        moved = (model(features, returns, steps)[0] - model(features, changed, steps)[0]).abs().amax((0, 2))
    assert (moved > 0).tolist() == [False, False, False, True, True]


@given(st.integers(0, 2**32 - 1))
def test_the_front_is_what_no_safer_run_clearly_beats(seed):
    shortfall, excess = np.random.default_rng(seed).normal(size=(2, 30))
    beaten = ((excess < excess[:, None]) & (shortfall + NEAR_BEST < shortfall[:, None])).any(1)
    assert _on_front(torch.tensor(shortfall), torch.tensor(excess)).tolist() == (~beaten).tolist()


def test_pid_follows_its_formula(lessons):
    course = Course(lessons.model, Cases.of(CASES, lessons.model.criteria))
    controls = PID(lessons).steer(course, p=2.0, i=0.5, d=3.0)
    first = CASES["target"] - CASES["initial"]
    np.testing.assert_allclose(next(controls), 2 * first)
    course.observe(np.zeros((len(first), 2)), {"state": CASES["initial"] + 1})
    np.testing.assert_allclose(next(controls), 2 * (first - 1) + 0.5 * first - 3)


def test_a_method_without_feedback_is_never_shown_the_plant(lessons):
    class Peeking(Baseline):
        feedback = False

        def steer(self, course):
            while True:
                yield course.states[-1][:, :2] - 600

    control = steer(Peeking(lessons))[1]
    assert (control == control[:, :1]).all()
