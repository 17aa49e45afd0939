"""Plans press on a limit as no logged run does. Each plant here is trained briefly, and judged by replay."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pdeguard as pg
from pdeguard.control.data.cases import Cases
from pdeguard.control.optimize.programmed import instances
from pdeguard.control.optimize.quadratic import Program
from pdeguard.control.optimize.sqp import restored, solve
from pdeguard.control.safety.margin import ErrorScale, _conformal
from pdeguard.control.settings import Settings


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
    assert np.mean(peaks > 1.2) < 0.02 and plans["predicted_state"][:, 1:].max((1, 2)).min() > 0.75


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
    planner = train(state, control, {"kind": "final", "channels": [1]}, limit, 120)
    plans = planner.plan({"initial": initial[:48], "target": np.full((48, 2), limit + 0.3)})
    peaks = rolled(reactor, plans["initial"], plans["control"]).max((1, 2))
    # At 99% coverage, one of 48 plans often passes the limit, and three seldom do.
    assert plans["accepted"].all() and (peaks > limit).sum() <= 2
    assert (peaks - limit < plans["margin"] / 2).all()
    assert np.median(peaks) > limit - 0.2 * (limit - usual)
    assert "Few held-out runs peak near" in str(planner.account)


def igniting(state, setting):
    """Past about 0.9 it heats itself, and then runs away."""
    return 0.6 * state + 0.4 * (setting + 1 + np.tanh(5 * (state - 1)))


@pytest.mark.parametrize("steps", [1, 20, 150])
def test_a_brief_training_refuses_or_retreats_from_an_unstable_point(steps):
    random = np.random.default_rng(3)
    control = random.uniform(-0.3, 1.6, (600, 12, 1))
    state = rolled(igniting, random.uniform(0, 0.8, (600, 1)), control)
    cases = {"initial": random.uniform(0, 0.8, (64, 1)), "target": random.uniform(0.9, 1.4, (64, 1))}
    plans = train(state, control, {"kind": "track"}, 1.5, steps).plan(cases)
    peaks = rolled(igniting, cases["initial"], plans["best_effort"]).max((1, 2))
    assert (peaks > 1.5)[plans["accepted"]].sum() <= 3


@pytest.mark.parametrize("ripple", [0.0, 0.2])
def test_the_bias_is_what_a_model_misses_of_the_plant_and_not_its_noise(ripple):
    random = np.random.default_rng(0)

    def step(state, setting):  # no line or cubic can follow the ripple
        return 0.5 * state + setting + ripple * np.sin(12 * setting) + random.normal(0, 0.1, state.shape)

    control = random.uniform(-1, 1, (400, 10, 1))
    state = rolled(step, random.uniform(-1, 1, (400, 1)), control)
    model = train(state, control, {"kind": "final"}, 9.0, 1).model
    bias = float(model.plant.bias @ model.plant.coding.state.synthesis)
    assert abs(bias) == pytest.approx(ripple / 2**0.5, abs=0.03)
    if ripple:  # it adds up as a geometric series does
        lingering = abs(bias) * 2 * (1 - 0.5 ** np.arange(1, 11))
        assert (model.margin.scales[0].error[:, 0].numpy() > 0.9 * lingering).all()


def quadratic(state, setting):
    return 0.5 * state + 0.4 * state**2 + setting


@pytest.fixture(scope="module")
def model():
    random = np.random.default_rng(0)
    control = random.uniform(-0.4, 0.4, (200, 6, 1))
    state = rolled(quadratic, random.uniform(-0.5, 0.9, (200, 1)), control)
    return train(state, control, {"kind": "final"}, 0.8, 30).model


def test_a_plan_just_past_a_curved_limit_is_brought_back_inside(model):
    program = Program(model.problem(Settings()), model.plant.dynamics.box)
    estimate = model.plant.estimate(Cases.of({"initial": [[0.5]], "target": [[2.0]]}, model.criteria))
    (case,) = instances(program, estimate, np.full((1, 6, 1), 0.01))
    outside = solve(program, case, np.full((6, 1), 0.22), 0)
    plans = np.stack([outside.control, restored(program, case, outside, 10).control])
    before, after = rolled(quadratic, np.full((2, 1), 0.5), plans).max((1, 2))
    assert before > 0.85 and after == pytest.approx(0.79, abs=0.003)
    assert np.abs(plans[1] - plans[0]).max() < 0.05


def test_a_runs_amplification_is_the_product_of_the_plants_slopes(model):
    cases = Cases.of({"initial": [[0.5], [-0.5]], "target": [[0.0], [0.0]]}, model.criteria)
    held = np.array([0.15, -0.35])[:, None, None].repeat(6, 1)
    forecast = model.plant.predict(model.plant.estimate(cases), torch.from_numpy(held))
    slopes, gains = 0.5 + 0.8 * rolled(quadratic, np.array([[0.5], [-0.5]]), held), [np.ones((2, 1))]
    for k in range(1, 6):
        gains.append(1 + slopes[:, k] * gains[-1])
    np.testing.assert_allclose(forecast.amplified(), 1 + np.stack(gains, 1) ** 2, rtol=0.05)


def test_a_precise_model_may_go_far_past_its_logs():
    random = np.random.default_rng(0)

    def step(state, setting):
        return 0.9 * state + setting

    control = random.uniform(-1, 1, (400, 8, 1))
    state = rolled(step, random.uniform(-1, 1, (400, 1)), control)
    limit = state.max()
    plans = train(state, control, {"kind": "final"}, limit, 40).plan({"initial": [[0.0]], "target": [[9.0]]})
    assert rolled(step, plans["initial"], plans["control"]).max() == pytest.approx(limit - 0.01, abs=0.01)


def test_overlapping_windows_give_a_quantile_that_covers_and_is_not_their_worst():
    random, share, missed = np.random.default_rng(0), torch.full((600,), 1 / 30).double(), []
    for _ in range(200):  # a score that lasts for five windows, of the thirty that overlap
        scores = torch.from_numpy(random.random(120).repeat(5))
        missed.append(1 - _conformal(scores, share, share, 0.95))
    assert 0.025 < np.mean(missed) < 0.05
    ones = torch.ones(600).double()
    assert _conformal(scores, ones, ones, 0.95) == scores.sort().values[570]


def test_the_account_warns_of_a_margin_wider_than_the_values_spread():
    random = np.random.default_rng(0)
    control = random.uniform(-1, 1, (400, 8, 1))
    state = rolled(lambda _, setting: setting + random.normal(0, 0.3, (400, 1)), control[:, 0], control)
    assert "leaves little room" in str(train(state, control, {"kind": "final"}, 1.2, 10).account)


def walk(count, seed):
    """Errors that add up: after k steps their standard deviation is 0.1 √k."""
    random = np.random.default_rng(seed)
    control = random.uniform(-1, 1, (count, 9, 1))
    return rolled(
        lambda state, setting: state + setting + random.normal(0, 0.1, (count, 1)), control[:, 0], control
    ), control


@pytest.mark.parametrize("count", [40, 2000])
def test_the_band_grows_as_the_errors_do_and_holds_over_whole_runs(count):
    task = {"objective": {"kind": "final"}, "safety": {"max": 99}, "margin": {"coverage": 0.95}}
    planner = pg.train_planner(
        dict(zip(("state", "control"), walk(count, 0), strict=True)), task, steps=5, device="cpu"
    )
    state, control = walk(3000, 1)
    band = planner.predict({"initial": state[:, 0], "control": control})
    width = np.median(band["upper_state"] - band["predicted_state"], 0)[1:, 0] / (
        0.1 * np.sqrt(np.arange(1, 10))
    )
    # The largest of nine steps of a random walk passes 2.3 of their deviations one time in twenty.
    assert (
        (width > 2.0).all() and (width < 2.7).all()
        if count > 40
        else (width > 1.5).all() and (width < 4.5).all()
    )
    assert (state > band["upper_state"])[:, 1:].any((1, 2)).mean() < (0.08 if count > 40 else 0.15)


@given(st.floats(0, 3), st.floats(1, 20), st.floats(-1, 4), st.floats(0, 0.5))
def test_the_margin_at_a_limit_solves_its_equation(quantile, inflation, bound, growth):
    one = torch.ones(1, 1, dtype=torch.float64)
    scale = ErrorScale(error=0.1 * one, spread=one[0], frontier=one[0], growth=growth * one)
    margin = scale.at_limit(bound * one[None], inflation, quantile)
    assert float(quantile * scale.sigma(bound - margin, inflation)) == pytest.approx(float(margin), abs=1e-9)
