"""The compiled loops against formulas and finite differences, and a user's own module against its truth."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from torch import nn

import pdeguard as pg
from pdeguard.control.models.dynamics import Coded
from pdeguard.control.models.feedback import under_feedback
from pdeguard.control.models.folds import FOLDS, Folds
from pdeguard.control.models.parametric.candidates import Candidates
from pdeguard.control.models.parametric.for_a_loop import for_a_loop
from pdeguard.control.models.parametric.least_squares import Regression
from pdeguard.control.models.parametric.prediction_error import Descent, Windows, filter_start, with_units
from pdeguard.control.models.parametric.stack import Stack
from pdeguard.control.models.parametric.stacking import stacked
from pdeguard.control.models.parametric.state_space import StateSpace
from pdeguard.io.arrays import joined
from pdeguard.problems.catalogue import plant_named

DELAY = np.array([1, 0])


def folds_of(seed, rows=300):
    random = np.random.default_rng(seed)
    v = random.normal(size=(rows, 2))
    z = np.tanh(lfilter([0, 0.3, 0.2], [1, -0.7], v, axis=0)) + 0.02 * random.normal(size=v.shape)
    return Folds(z, v, np.arange(rows), np.arange(rows - 12), 4, 8, 2, 4)


@functools.cache
def stack_of(seed):
    folds = folds_of(seed)
    start = with_units(filter_start(folds, DELAY, 1), folds, 3, np.random.default_rng(seed))
    descent = Descent(start, Windows.of(folds, DELAY, False, None))
    descent.step()
    models = [
        descent.result().members(np.zeros(FOLDS, int)),
        Regression.of(folds, DELAY).polynomial(2, 2, DELAY, 3, 1),
    ]
    stack = Stack.of(models, np.array([0.4, 0.6]), folds)
    return (
        stack,
        stack.estimate(Coded(torch.tensor(folds.z[None, :5]), torch.tensor(folds.v[None, :4]))),
        folds.v[4:10] / 2,
    )


def test_each_arx_member_is_least_squares_on_the_rows_outside_its_fold():
    folds = folds_of(0)
    model, rows = Regression.of(folds, DELAY).arx(2, 1, DELAY), np.arange(1, 299)
    features = np.c_[
        folds.z[rows], folds.z[rows - 1], folds.v[rows - 1, 0], folds.v[rows, 1], np.ones(len(rows))
    ]
    for weights, excluded in zip(model.weights, folds.excluded[:, rows + 1], strict=True):
        np.testing.assert_allclose(
            weights.T, np.linalg.lstsq(features[~excluded], folds.z[rows + 1][~excluded])[0], atol=1e-3
        )
    assert all(
        folds.excluded[fold, rows[5:]].all()
        for fold, rows in zip(folds.fold, folds.rows(np.arange(288)), strict=True)
    )


@given(st.integers(0, 3), st.sampled_from([1, 2]))
def test_sensitivities_and_the_adjoint_are_the_derivatives(seed, hold):
    (stack, x, v), drift, directions = stack_of(seed), np.array([0.01, -0.02]), np.array([[1.0, 0.5]])
    z, slopes = stack.linearised(x, v, drift, directions, hold)
    moves = np.kron(np.eye(6 // hold).repeat(hold, 1), 1e-7 * directions).reshape(-1, 6, 2)
    np.testing.assert_allclose(z, stack.mean(x, v[None], drift)[0], atol=1e-12)
    np.testing.assert_allclose(
        slopes, np.moveaxis(stack.mean(x, v + moves, drift) - z, 0, -1) / 1e-7, atol=1e-5
    )
    assert torch.autograd.gradcheck(
        lambda v: stack.simulate(x, v).mean, torch.tensor(v[None], requires_grad=True)
    )


def test_multiple_shooting_is_right_to_first_order():
    (stack, x, v), inputs = stack_of(0), (np.zeros(2), np.eye(2), 1)
    single = Stack.of(stack.models[:1], np.ones(1), folds_of(0))
    x = x[:, : FOLDS * single.models[0].opening.shape[2]]
    z = single.linearised(x, v, *inputs)[0]
    misses = [np.abs(single.linearised(x, v, *inputs, z + offset)[0] - z).max() for offset in (0.1, 0.01)]
    assert 0 < misses[1] < misses[0] / 50


def test_the_fits_jacobian_is_the_derivative_also_over_missing_readings():
    folds = folds_of(1)
    folds.z[::7, 0] = np.nan
    start = with_units(filter_start(folds, DELAY, 1), folds, 2, np.random.default_rng(0))
    descent = Descent(start, Windows.of(folds, DELAY, False, 2))
    descent.step()
    theta, weight = descent.theta, descent.fitted.counted * 1.0
    e, jacobian = descent._errors(theta, weight, len(theta))
    for nudge in np.eye(len(theta)):
        np.testing.assert_allclose(
            (e - descent._errors(theta + 1e-7 * nudge, weight)[0]) / 1e-7, jacobian @ nudge, atol=1e-4
        )


def test_a_reading_that_settles_at_its_extreme_has_no_stop():
    v = np.tile([1.0, -1.0], 6).repeat(60)[:, None]
    settling = lfilter([0, 0.2], [1, -0.8], v, axis=0).round(2)
    z = np.c_[settling, settling.clip(max=0.7)]
    stops = Folds(z, v, np.arange(len(z)), np.arange(len(z) - 12), 4, 8, 1, 4).stops
    np.testing.assert_array_equal(stops, [[-np.inf, -np.inf], [np.inf, 0.7]])


def test_a_smooth_control_is_seldom_taken_for_feedback():
    def alarm(seed):
        random = np.random.default_rng(seed)
        v = np.fft.irfft(np.exp(2j * np.pi * random.random((16, 1))), 1000, axis=0)
        v /= v.std()
        z = np.tanh(lfilter([0, 0.05], [1, -0.95], v, axis=0)) + 0.005 * random.normal(size=v.shape)
        folds = Folds(z, v, np.arange(1000), np.arange(930), 20, 50, 1, 20)
        return under_feedback(Regression.of(folds, np.zeros(1, int)), 8)

    assert sum(map(alarm, range(40))) <= 4


def test_weight_decay_leaves_a_linear_model():
    folds = folds_of(2)
    start = with_units(filter_start(folds, DELAY, 1), folds, 3, np.random.default_rng(0))
    effects = []
    for decay in (0, 1e4):
        descent = Descent(start, Windows.of(folds, DELAY, False, None), decay)
        for _ in range(5):
            descent.step()
        effects.append(np.abs(descent.result().weights[..., -3:]).max())
    assert effects[1] < effects[0] / 100


def lagging(control, random, delay=0):
    """Two lags in series, read with noise."""
    response = lfilter([0] * (1 + delay) + [0.02], np.poly([0.9, 0.8]), control, axis=0)
    return response + 0.01 * random.normal(size=control.shape)


@given(st.integers(0, 2**16), st.integers(0, 6))
def test_dead_time_is_found_from_steps_and_not_invented_for_a_sine(seed, delay):
    random, rows = np.random.default_rng(seed), np.arange(1500)

    def found(v, delay):
        folds = Folds(lagging(v, random, delay), v, rows, rows[:-30], 15, 10, 1, 15)
        return Regression.of(folds, np.zeros(1, int)).dead_time(4, 16, np.zeros(1, int))[0]

    assert found(random.normal(size=(1500, 1)), delay) == delay
    assert found(np.sin(rows[:, None] / 6), 0) <= 1


@pytest.mark.parametrize("seed", range(2))
def test_a_model_of_a_sine_and_a_step_answers_other_controls_sensibly(seed):
    """The sine's rounding tells the two experiments apart, so many taps can learn their offsets from it."""
    random, time = np.random.default_rng(seed), np.arange(300)[:, None]
    controls = [np.sin(np.pi * time / 20).round(2), np.full((300, 1), 0.3)]
    states = [lagging(control, random) + offset for control, offset in zip(controls, (0, 0.2), strict=True)]
    task = {"objective": {"kind": "track"}, "safety": {"max": 2}, "plant": {"horizon": 30, "history": 20}}
    logs = {"state": states, "control": [control[:-1] for control in controls]}
    planner = pg.train_planner(logs, task, steps=40, device="cpu")

    control = random.uniform(-1, 1, (11, 1)).repeat(5, 0)
    state = lagging(control, random) + 0.1
    case = {"history_state": state[:20], "history_control": control[:20], "initial": state[20]}
    predicted = planner.predict(
        {name: part[None] for name, part in (case | {"control": control[20:50]}).items()}
    )
    assert np.abs(predicted["predicted_state"][0] - state[20:51]).max() < 0.5


class Tank(nn.Module):
    def __init__(self, outflow=0.1, inflow=0.1):
        super().__init__()
        self.outflow, self.inflow = nn.Parameter(torch.tensor(outflow)), nn.Parameter(torch.tensor(inflow))

    def forward(self, level, pump):
        return level + self.inflow * pump - self.outflow * level.clamp_min(1e-3).sqrt()


TASK = {"objective": {"kind": "track"}, "safety": {"max": 3.0}, "plant": {"horizon": 6}}


def tank(level, pump, leak=0.0):
    levels = [level]
    for flow in pump.swapaxes(0, 1):
        levels.append(levels[-1] + 0.3 * flow - 0.2 * np.sqrt(levels[-1]) - leak * levels[-1] * flow)
    return np.stack(levels, 1)


def tank_logs(leak=0.0):
    random = np.random.default_rng(0)
    pump = random.uniform(0.3, 2, (1, 60, 1)).repeat(8, 1)
    return {
        "state": tank(np.ones((1, 1)), pump, leak) + random.normal(0, 0.005, (1, 481, 1)),
        "control": pump,
    }


def test_a_modules_parameters_are_fitted_reported_and_stored(tmp_path):
    module = Tank()
    planner = pg.train_planner(tank_logs(), TASK, tmp_path / "model", dynamics=module, steps=20, device="cpu")
    assert planner.account.parameters == pytest.approx({"outflow": 0.2, "inflow": 0.3}, rel=0.02)
    assert "outflow = 0.2" in str(planner.account) or "outflow = 0.19" in str(planner.account)
    assert module.outflow.item() == pytest.approx(0.1)

    with pytest.raises(pg.InputError, match="'Tank', version 1"):
        pg.load_planner(tmp_path / "model")
    loaded = pg.load_planner(tmp_path / "model", dynamics=Tank(5.0, 5.0), device="cpu")
    plans = loaded.using(refinement=15).plan({"initial": [[2.7]], "target": [[3.5]]})
    assert loaded.fingerprint == planner.fingerprint
    assert 2.9 < tank(plans["initial"], plans["control"]).max() <= 3.0
    action = pg.Controller(loaded.using(refinement=2), {"initial": [2.7], "target": [3.5]}).step([2.7])
    assert action.accepted and 2.9 < tank(np.array([[2.7]]), action.plan[None]).max() <= 3.0


@pytest.mark.parametrize("runs", [1, 60])
def test_a_module_is_given_each_control_after_the_stated_delay(runs, tmp_path):
    """One series, and runs with no history, before each of which the pump stood at 0.5."""

    def late(level, pump):
        return tank(level, np.concatenate([np.full((len(pump), 2, 1), 0.5), pump[:, :-2]], 1))

    random = np.random.default_rng(0)
    pump = random.uniform(0.3, 2, (runs, 360 // runs, 1))
    logs = {"state": late(random.uniform(1, 3, (runs, 1)), pump), "control": pump}
    task = TASK | {"plant": {"horizon": 6, "delay": 2}}
    pg.train_planner(logs, task, tmp_path / "model", dynamics=Tank(), steps=20, device="cpu")
    planner = pg.load_planner(tmp_path / "model", dynamics=Tank(), device="cpu")
    assert planner.account.parameters == pytest.approx({"outflow": 0.2, "inflow": 0.3}, rel=0.01)

    pump, now = random.uniform(0.3, 2, (4, 11, 1)), 5 * (runs == 1)
    level = late(np.full((4, 1), 2.0), pump)
    cases = {"initial": level[:, now], "control": pump[:, now:]}
    cases |= {"history_state": level[:, :now], "history_control": pump[:, :now]} if now else {}
    np.testing.assert_allclose(planner.predict(cases)["predicted_state"], level[:, now:], atol=0.01)


def test_a_frozen_module_is_kept_and_what_it_misses_is_learned():
    module = pg.named("tank", version=3)(Tank(0.2, 0.3).requires_grad_(False))
    account = pg.train_planner(tank_logs(leak=0.03), TASK, dynamics=module, steps=5, device="cpu").account
    assert "tank module with a learned correction" in account.model and not account.parameters
    level, pump = (tank_logs(leak=0.03)[name][0] for name in ("state", "control"))
    starts = np.arange(len(pump) - 6)[:, None]
    uncorrected = tank(level[starts[:, 0]], pump[starts + np.arange(6)]) - level[starts + np.arange(7)]
    assert account.error < 0.25 * np.sqrt(np.mean(uncorrected[:, 1:] ** 2))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(3, 1), "must return the next state"),
        (lambda level, pump: level[:, 0], r"returned shape"),
        (lambda level, pump: (level + pump).detach(), "no gradient"),
        (lambda level, pump: (-1 - level.square()).sqrt() + pump, "gives NaN"),
        ("tank", "torch module"),
    ],
)
def test_a_module_that_does_not_fit_the_plant_is_named(module, message):
    with pytest.raises(pg.InputError, match=message):
        pg.train_planner(tank_logs(), TASK, dynamics=module, steps=1, device="cpu")


def test_a_loop_from_clean_logs_does_not_amplify_an_upset():
    plant = plant_named("tanks")
    planner = pg.train_planner(joined(plant.logs(200, 0)), plant.task(), steps=12, device="cpu")
    dynamics = planner.model.for_a_loop.plant.dynamics
    z, v = torch.zeros(2, 7, 4), torch.zeros(2, 12, 2)
    z[1, -1, 0] = 0.2  # the levels jump, and draining tanks then let that fade
    steady, upset = dynamics.simulate(dynamics.estimate(Coded(z, v[:, :6])), v[:, 6:]).mean
    assert (upset - steady).norm(dim=1).max() < 0.25


def test_errors_that_last_count_as_few_and_ask_more_of_a_nonlinear_model():
    def candidates(pole):
        random = np.random.default_rng(0)
        v, noise = random.normal(size=(2, 400, 1))
        z = 0.5 * np.roll(v, 1) + lfilter([0.1], [1, -pole], noise, axis=0)
        folds = Folds(z, v, np.arange(400), np.arange(356), 4, 40, 1, 4)
        return Candidates.start(folds, np.zeros(1, int), lambda _: True)

    white, wandering = candidates(0), candidates(0.99)
    assert 300 < white.independent <= 400 and wandering.independent < 50
    curved = white.regression.polynomial(1, 1, np.zeros(1, int), 2, 1)
    assert 1 == white.handicap(white.whitest) < white.handicap(curved) < 1.2 < wandering.handicap(curved)


def field_of(step, sizes, rows):
    """Pairs of readings: random ones of these sizes, and their `step` under one input."""
    random = np.random.default_rng(0)
    z, v = sizes * random.normal(size=(rows, len(sizes))), random.normal(size=(rows, 1))
    pairs = np.stack([z, step(z, v)], 1).reshape(2 * rows, -1)
    return Folds(pairs, v.repeat(2, 0), np.tile([0, 1], rows), 2 * np.arange(rows), 0, 1, 1, 0)


def test_a_field_with_too_many_products_gets_the_largest_of_them_all():
    def step(z, v):
        return 0.5 * z + np.eye(1, 14) * (0.1 * v + z[:, :1] ** 3 + 20 * z[:, :1] * z[:, -1:])

    folds = field_of(step, np.geomspace(0.5, 0.05, 14), 600)
    leading, graded = (
        Regression(folds, folds.z).polynomial(1, 1, np.zeros(1, int), 3, 1, graded=graded).errors(folds, True)
        for graded in (False, True)
    )
    assert np.median(np.abs(graded[..., 0])) < 0.3 * np.median(np.abs(leading[..., 0]))


def test_a_detail_too_fine_to_fit_is_taken_to_fade():
    folds = field_of(lambda z, v: [0.9, 0.1] * z + [0.1, 0] * v, np.array([1, 1e-3]), 300)
    model = Regression(folds, folds.z).polynomial(1, 1, np.zeros(1, int), 2, 1, least=1e-3)
    np.testing.assert_allclose(model.weights.mean(0).diagonal(), [0.9, 0.05], atol=0.06)


def test_choosing_a_loops_model_does_no_more_work_on_longer_windows(monkeypatch):
    v = np.random.default_rng(0).normal(size=(4000, 1))
    z, observe, work = lfilter([0, 0.1], [1, -0.9], v, axis=0) + 0.01 * v[::-1], StateSpace.observe, []

    def counted(model, z, v, member, case):
        work[-1] += len(case) * v.shape[1]
        return observe(model, z, v, member, case)

    for horizon in (300, 1200):
        folds = Folds(z, v, np.arange(4000), np.arange(2700), 2, horizon, 1, 2)
        candidates = Candidates.start(folds, np.zeros(1, int), lambda _: True)
        work.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(StateSpace, "observe", counted)
            patch.setattr(Stack, "of", lambda *_: None)
            for_a_loop(candidates)
    assert 0 < work[1] < 1.2 * work[0]


def test_the_luckiest_of_many_equal_candidates_is_known_to_be_flattered():
    """Each errs by a level of its own in each fold, which says nothing of the other folds."""
    folds, random = folds_of(0), np.random.default_rng(0)
    model, fold = Regression.of(folds, DELAY).arx(1, 1, DELAY), folds.fold[folds.scored]
    found = []
    for count in (1, 40):
        errors = list(random.normal(size=(count, FOLDS, 1, 1))[:, fold] + np.ones((1, 8, 2)))
        scores = [float(np.square(error).mean()) for error in errors]
        candidates = Candidates(
            Regression.of(folds, DELAY),
            model,
            False,
            bool,
            np.ones(2),
            (1, 1),
            [model] * count,
            errors,
            scores,
        )
        found.append(stacked(candidates).optimism)
    assert found[0] == pytest.approx(1) and found[1] > 1.2
