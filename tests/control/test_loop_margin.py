"""The parts of a loop's margin: noise told from the plant's error, and the filter of lasting upsets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pdeguard as pg
from pdeguard.control.models.disturbance import Disturbance, learned, noise_of
from pdeguard.control.safety.adaptive import Adaptation, LoopMargin
from pdeguard.control.safety.errors import Errors
from pdeguard.control.safety.replay import Replay

RUNS, FRAMES = 20_000, 6


def measured(own, noise, limit=np.inf, predicted=0.0, lasting=0.8, seed=0):
    """Of a first-order plant whose error gains `own` at each step, and keeps the share `lasting`."""
    random, error, frames = np.random.default_rng(seed), 0.0, []
    for _ in range(FRAMES):
        error = lasting * error + own * random.normal(size=RUNS)
        frames.append(error + noise * random.normal(size=RUNS))
    errors = np.stack(frames, 1)[..., None]
    predicted = np.zeros_like(errors) + np.reshape(predicted, (-1, 1, 1))
    replay = Replay(predicted, errors, RUNS, np.zeros(1), np.zeros((1, 1, FRAMES, 1)), np.zeros(RUNS))
    authority = 1 - lasting ** np.arange(1, FRAMES + 1)[:, None]
    found = Errors.of(replay, np.ones((1, 1)), np.nan_to_num([limit]), authority, 1)
    return np.sqrt(found.total[0, 0, 0] - found.noise[0]), np.sqrt(found.noise[0])


@given(st.floats(0.3, 3), st.floats(0.5, 0.95), st.integers(0, 99))
def test_the_sensors_noise_is_told_from_the_plants_own_error(own, lasting, seed):
    found, _ = measured(own, 1.0, lasting=lasting, seed=seed)
    assert 0.7 * own < found < 1.1 * own + 0.1


def test_an_error_that_is_gone_in_a_step_is_not_taken_for_noise():
    assert measured(1.0, 0.0, lasting=0.0)[0] == pytest.approx(1, rel=0.05)


def test_errors_count_where_the_limit_is():
    value = np.linspace(0, 2, RUNS)
    near, past = np.where((value > 0.9) & (value <= 1), 3.0, 1.0), np.where(value > 1, 10.0, 1.0)
    assert measured(near, 0.0, 1.0, value)[0] == pytest.approx(3, rel=0.15)
    assert measured(past, 0.0, 1.0, value)[0] == pytest.approx(1, rel=0.1)


def linear_loop(dynamics, gains, runs=60, steps=20):
    """Of x′ = dynamics · x + gains · u, whose first value is limited. `gains` may differ by run."""
    random = np.random.default_rng(0)
    control, state = random.uniform(-1, 1, (runs, steps, 1)), [random.normal(size=(runs, len(dynamics)))]
    control[:, 1::2] = control[:, ::2]
    for u in control.swapaxes(0, 1):
        state.append(state[-1] @ np.transpose(dynamics) + u * gains + random.normal(0, 0.01, state[0].shape))
    task = {
        "objective": {"kind": "track"},
        "safety": {"max": 100, "channels": [0]},
        "control": {"min": -1, "max": 1},
    }
    return pg.train_planner(
        {"state": np.stack(state, 1), "control": control}, task, steps=1, device="cpu"
    ).loop


def test_an_oscillation_is_not_taken_for_an_inverse_response():
    """The speed's step response is a growing sine, whose second swing is the larger."""
    cosine, sine = 1.01 * np.cos(0.3), 1.01 * np.sin(0.3)
    assert linear_loop([[cosine, -sine], [sine, cosine]], [0.5, 0]).margin.reaction == 0
    # This one's is −0.2, −0.1, 0.2 and so on.
    assert linear_loop([[0.5, 0.2], [0, 0.75]], [-0.2, 1]).margin.reaction == 2


@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_a_moves_price_is_the_variance_that_it_adds(spread):
    random = np.random.default_rng(0)
    moves = random.uniform(-2, 2, RUNS) * (random.random(RUNS) < 0.5)
    errors = (moves * random.normal(0, spread, RUNS))[:, None, None] + random.normal(0, 0.2, (RUNS, 8, 1))
    errors[::7, 1], moves[::5] = np.nan, np.nan
    replay = Replay(errors, errors, RUNS, np.zeros(1), np.zeros(1), moves**2)
    assert replay.move_error(1).item() == pytest.approx(2 * spread**2, abs=0.02)


def test_a_loop_pays_for_moves_only_where_the_gain_is_uncertain():
    gains = np.random.default_rng(1).uniform(0.3, 1.7, (200, 1))
    sure, unsure = (
        linear_loop([[0.0]], gain, 200, 4).solver.program.costs.move.item() for gain in (1.0, gains)
    )
    assert unsure > 0.02 > 10 * sure


def unit_margin():
    errors = Errors(np.ones((1, 3, 1)), np.zeros(1))
    return LoopMargin.of(errors, np.zeros(1), np.full((3, 1), 9), np.ones(1), 0.99, 1.0, 1)


def test_errors_that_have_grown_widen_the_margin_by_as_much_and_no_more():
    margin, adapted, widths = unit_margin(), Adaptation(), []
    for error in 20 * np.random.default_rng(0).normal(size=(200, 1)):
        adapted = margin.after(error, adapted)
        widths.append(margin.widths(1, 0, 0, adapted)[0].item() / 2.878)
    assert np.median(widths[10:]) == pytest.approx(20, rel=0.2)


def test_a_guard_has_made_all_its_room_after_fourteen_steps_at_a_limit():
    margin, adapted, factors = unit_margin(), Adaptation(), []
    for _ in range(30):
        factors.append(margin.standoff(adapted := adapted.staying(True)))
    assert factors[:4] == [1] * 4 and factors[13:] == pytest.approx([1 + 2 / 2.878] * 17, rel=1e-3)


def test_one_miss_is_put_down_to_chance_and_the_next_widens_the_margin():
    margin, adapted, widths = unit_margin(), Adaptation(), []
    for _ in range(3):
        widths.append(margin.widths(1, 0, 0, adapted)[0].item())
        for error in [4.0] + [1.0, -1.0] * 5:
            adapted = margin.after(np.array([error]), adapted)
    assert widths == pytest.approx([2.878, 2.878, 1.1 * 2.878], rel=0.005)


def followed(errors, persistence=0.0):
    disturbance, means = Disturbance.none(np.array([persistence])), []
    for error in errors:
        disturbance = disturbance.after(np.array([error]), np.array([persistence]))
        means.append(disturbance.mean[0])
    return np.array(means)


def test_noise_is_averaged_and_a_jump_is_followed_even_over_lost_readings():
    errors = np.random.default_rng(0).normal(size=600) + 8 * (np.arange(600) >= 500)
    errors[505:510] = np.nan
    means = followed(errors)
    assert means[:500].std() < 0.3 and np.abs(means[502:] - 8).max() < 2.5
    assert (means[505:510] == pytest.approx(means[504], abs=0.1)) and abs(means[550:].mean() - 8) < 0.4


def test_an_upset_that_shows_by_degrees_is_followed_closely():
    """A filter that takes each jump for complete trails this one by more than the noise."""
    upset = np.r_[np.zeros(50), 10 * (1 - 0.7 ** np.arange(1, 9))]
    noise = np.random.default_rng(0).normal(size=(30, len(upset)))
    assert 0 < np.mean([(upset - followed(upset + each))[52:] for each in noise]) < 0.8


def test_errors_that_persist_in_the_logs_are_followed_faster():
    errors = np.sin(np.arange(200) / 20)
    slow, fast = (np.abs(followed(errors, persistence) - errors).mean() for persistence in (0.0, 0.9))
    assert fast < slow / 2


def test_many_runs_at_once_are_followed_as_each_is_alone():
    errors = np.random.default_rng(0).normal(size=(3, 30)) + 5 * (np.arange(30) > 12)
    errors[1, 15] = np.nan
    together = learned(2 * errors[..., None], np.array([2.0]), np.array([0.3]))[:, 1:, 0]
    np.testing.assert_allclose(together, [2 * followed(run, 0.3) for run in errors], atol=1e-9)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_an_offset_is_looked_for_as_far_as_the_logs_runs_had_them(offset):
    """The best estimate from n errors is their sum · offset² / (1 + n offset²)."""
    random = np.random.default_rng(0)
    truth = offset * random.normal(size=(2000, 1, 1))
    errors = truth + random.normal(size=(2000, 8, 1))
    missed = learned(errors, *noise_of(errors))[:, -1:] - truth
    assert np.square(missed).mean() < 1.3 * offset**2 / (1 + 8 * offset**2) + 0.01


class Level:
    """An integrator behind two steps of dead time, whose sensor is far noisier than the plant."""

    def __init__(self, seed):
        self.random, self.level, self.queue = np.random.default_rng(seed), 0.0, [0.0, 0.0]

    def read(self):
        return np.array([self.level + 2 * self.random.normal()])

    def apply(self, control):
        self.queue.append(control[0])
        self.level += 40 * self.queue.pop(0) + 0.5 * self.random.normal()


def test_noise_within_the_dead_time_is_no_refusal_but_a_move_that_will_pass_the_limit_is():
    tank, state, control = Level(0), [], []
    wanted, dither = tank.random.uniform(-500, 500, 30), tank.random.uniform(-0.7, 0.7, 300)
    for step in range(1200):
        state.append(tank.read())
        control.append((2e-3 * (wanted[step // 40] - state[-1]) + dither[step // 4]).clip(-1, 1))
        tank.apply(control[-1])
    task = {"objective": {"kind": "track"}, "safety": {"max": 200}, "plant": {"horizon": 12}}
    logs = {"state": np.array([[*state, tank.read()]]), "control": np.array([control])}
    planner, tank = pg.train_planner(logs, task, steps=1, device="cpu"), Level(1)

    controller = pg.Controller(planner, {"initial": tank.read(), "target": [250.0]}, recede=True)
    levels, accepted = [], []
    for _ in range(600):
        action = controller.step(tank.read())
        tank.apply(action.best_effort)
        levels.append(tank.level)
        accepted.append(action.accepted)
    assert np.mean(accepted) > 0.96 and np.mean(np.greater(levels, 200)) < 0.02 and np.median(levels) > 180
    assert "no plan inside the margin" in controller.step(tank.read(), applied=[0.6]).reason
