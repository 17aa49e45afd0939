"""Plans press on a limit as no logged run does. Each plant here is trained briefly, and judged by replay."""

import numpy as np
import pytest

import pdeguard as pg


def train(state, control, objective, limit, steps):
    task = {"objective": objective, "safety": {"max": limit}}
    return pg.train_planner({"state": state, "control": control}, task, steps=steps, device="cpu")


def rolled(step, initial, control):
    states = [initial]
    for setting in control.swapaxes(0, 1):
        states.append(step(states[-1], setting))
    return np.stack(states, 1)


def wandering(random, *shape):
    return np.sin(random.uniform(0, 7, (shape[0], 1, shape[2])) + random.normal(0, 0.6, shape).cumsum(1))


def test_a_noisy_plan_that_leans_on_the_limit_at_every_step_and_value():
    random = np.random.default_rng(0)

    def step(state, setting):
        return 0.5 * state + setting + random.normal(0, 0.08, state.shape)

    control = random.uniform(-1, 1, (1500, 16, 4))
    state = rolled(step, random.uniform(-1, 1, (1500, 4)), control)
    planner = train(state, control, {"kind": "track"}, 1.2, 60)
    plans = planner.plan({"initial": random.uniform(0.6, 1, (16, 4)), "target": np.full((16, 4), 3.0)})
    assert plans["accepted"].all()
    peaks = rolled(step, *(plans[name].repeat(200, 0) for name in ("initial", "control")))[:, 1:].max((1, 2))
    promised = plans["predicted_state"][:, 1:].max((1, 2)) + plans["margin"]
    assert np.mean(peaks > promised.repeat(200)) < 0.01 and 0.9 < promised.min() <= promised.max() <= 1.2


def reactor(state, setting):
    """A stirred tank whose reaction speeds up with its temperature."""
    fuel, heat = state.T
    for _ in range(20):
        rate = 0.35 * np.exp(heat / (1 + heat / 8))
        fuel = (fuel + 0.02 + 0.01 * setting[:, 1]) / (1.02 + 0.02 * rate)
        heat = heat + 0.02 * (5 * rate * fuel - 2.5 * heat + 2 * setting[:, 0] - 1.2)
    return np.stack([fuel, heat], 1)


def test_a_limit_that_the_logs_hardly_reach():
    random = np.random.default_rng(0)
    initial, control = random.uniform([0.3, -0.3], [0.9, 0.5], (1000, 2)), wandering(random, 1000, 10, 2)
    control *= random.uniform(0, 1, (1000, 1, 1)) ** 3
    state = rolled(reactor, initial, control)
    limit, usual = np.quantile(state.max((1, 2)), [0.997, 0.9])
    planner = train(state, control, {"kind": "final", "channels": [1]}, limit, 300)
    plans = planner.plan({"initial": initial[:48], "target": np.full((48, 2), limit + 0.3)})
    peaks = rolled(reactor, plans["initial"], plans["control"]).max((1, 2))
    assert plans["accepted"].all() and peaks.max() <= limit
    assert np.median(peaks) > limit - 0.2 * (limit - usual)
    assert "Few held-out runs peak near" in str(planner.account)


def test_a_precise_model_may_go_far_past_its_logs():
    random = np.random.default_rng(0)

    def step(state, setting):
        return 0.9 * state + setting

    control = random.uniform(-1, 1, (400, 8, 1))
    state = rolled(step, random.uniform(-1, 1, (400, 1)), control)
    limit = state.max()
    plans = train(state, control, {"kind": "final"}, limit, 40).plan({"initial": [[0.0]], "target": [[9.0]]})
    assert rolled(step, plans["initial"], plans["control"]).max() == pytest.approx(limit - 0.01, abs=0.01)


def test_the_account_objects_to_a_margin_wider_than_the_values_spread():
    random = np.random.default_rng(0)
    control = random.uniform(-1, 1, (400, 8, 1))
    state = rolled(lambda _, setting: setting + random.normal(0, 0.3, (400, 1)), control[:, 0], control)
    assert "wider than" in train(state, control, {"kind": "final"}, 1.5, 40).account.obstacles[0]
