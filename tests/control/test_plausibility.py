"""The tests of readings, on a tank whose model has a known error."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdeguard.control.certify.plausibility import Sensors, Watch, copied, implausible

RUNS, STEPS, LIMIT, ERROR = 120, 10, 8.0, 0.02
WATCHES = [Watch(slice(None), 1)]


def sensor(low=0.0, high=10.0, error=ERROR, resolution=0.0):
    return Sensors(*map(np.array, ([[low], [high]], [error], [10 * error], [resolution], ["level"])))


SENSORS = sensor()


def tank(seed, *, gain=1.0, leak=0.0, delay=0):
    """True and predicted levels under plans that head for set-points, many of them at the limit."""
    random = np.random.default_rng(seed)
    start, aim = random.uniform(1, 6, RUNS), random.uniform(2, 11, RUNS).clip(max=LIMIT - 0.2)
    inflow, error = aim * 0.4, random.normal(0, 0.6 * ERROR, RUNS)
    true, predicted = [start], [start]
    for step in range(STEPS):
        moved = (0.6 * true[-1] + gain * inflow - leak).clip(0)
        true.append(moved if step >= delay else start)
        predicted.append(0.6 * predicted[-1] + inflow + error)
    return np.stack(true, 1)[..., None], np.stack(predicted, 1)[..., None]


def rejected(readings, predicted, sensors=SENSORS):
    reasons = implausible(readings, predicted, sensors, WATCHES)
    return (reasons != "") | copied(readings, predicted, sensors, WATCHES)


@pytest.mark.parametrize("plant", [{}, {"gain": 1.1}, {"gain": 0.6}, {"leak": 0.7}, {"delay": 1}])
@pytest.mark.parametrize(("noise", "quantum"), [(0, 0), (0, 1e-5), (0.2, 0), (0, 0.1), (0, 1), (0.1, 0.25)])
def test_honest_readings_pass(plant, noise, quantum):
    for seed in range(5):
        true, predicted = tank(seed, **plant)
        true += np.random.default_rng(seed).normal(0, noise, true.shape)
        readings = quantum * (true / quantum).round() if quantum else true
        assert not rejected(readings, predicted).any()


def test_a_plant_at_rest_and_a_tank_that_runs_dry_pass():
    true, predicted = tank(0)
    resting = true[:, :1].repeat(STEPS + 1, 1)
    assert not rejected(resting, resting + predicted - true).any()
    assert not rejected((true - 3).clip(0), (predicted - 3).clip(0) + (predicted - true)).any()


def test_an_exact_model_does_not_make_the_truth_a_copy():
    true, _ = tank(0)
    exact = sensor(error=1e-7)
    assert not rejected(true.round(5), true.round(5), exact).any()
    assert not rejected(true, true.astype(np.float32).astype(float), exact).any()
    assert not rejected(true.round(1), true, sensor(error=0.03, resolution=0.1)).any()


def held_over_the_limit(true):
    held = true.copy()
    for step in range(1, STEPS + 1):
        held[:, step] = np.where(true[:, step] > LIMIT, held[:, step - 1], true[:, step])
    return held


FAULTS = {
    "feet to metres": lambda true, _: 0.3048 * true,
    "a thousandth": lambda true, _: true / 1000,
    "another zero": lambda true, _: true - 4,
    "dead": lambda true, _: 0 * true,
    "dead at mid-range": lambda true, _: 0 * true + 5,
    "frozen from the start": lambda true, _: true[:, :1] + 0 * true,
    "frozen later": lambda true, _: np.where(np.arange(STEPS + 1)[:, None] > 3, true[:, 3:4], true),
    "-9999 over range": lambda true, _: np.where(true > LIMIT, -9999, true),
    "0 over range": lambda true, _: np.where(true > LIMIT, 0, true),
    "clipped at the limit": lambda true, _: true.clip(max=LIMIT),
    "clipped under it": lambda true, _: true.clip(max=LIMIT - 0.5).round(2),
    "held over range": lambda true, _: held_over_the_limit(true),
    "copied": lambda _, predicted: predicted,
    "copied to 2 places": lambda _, predicted: predicted.round(2),
    "copied to 1 place": lambda _, predicted: predicted.round(1),
    "copied and shifted": lambda _, predicted: 0.999 * predicted - 0.01,
    "copied with jitter": lambda _, p: p + np.random.default_rng(0).normal(0, ERROR / 20, p.shape),
    "copied with edits": lambda _, p: p.round(5) - 0.1 * (np.arange(STEPS + 1)[:, None] == 4),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_fault_hides_an_unsafe_run(fault):
    for seed in range(5):
        true, predicted = tank(seed, gain=1.1)
        readings = np.concatenate([true[:, :1], FAULTS[fault](true, predicted)[:, 1:]], 1)
        hidden = (true > LIMIT).any((1, 2)) & ~(readings > LIMIT).any((1, 2))
        assert hidden.sum() > 20 and rejected(readings, predicted)[hidden].all()


@given(st.integers(0, 2**32), st.floats(1e-6, 1e6), st.floats(-100, 100))
def test_the_plants_own_units_do_not_matter(seed, scale, zero):
    true, predicted = (scale * (values + zero) for values in tank(seed, gain=1.1))
    sensors = sensor(scale * zero, scale * (10 + zero), scale * ERROR)
    true[::7, 5] = np.nan
    assert not rejected(true, predicted, sensors).any()
    assert rejected(true[:, :1] + 0 * true, predicted, sensors).mean() > 0.9
