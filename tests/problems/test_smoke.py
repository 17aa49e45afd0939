import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pdeguard.control.task.sections import Task
from pdeguard.errors import InputError
from pdeguard.io.arrays import joined
from pdeguard.problems.smoke import room
from pdeguard.problems.smoke.plant import Smoke, frames
from pdeguard.problems.smoke.policy import Route, fly, normals
from pdeguard.problems.smoke.solver import HOLD, LANES, RHO, Flow


def close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def puff(x, y):
    density = np.zeros((1, 64, 64), np.float32)
    density[0, y // 2 : y // 2 + 5, x // 2 : x // 2 + 5] = 1
    return density


@pytest.fixture(scope="module")
def logs():
    return joined(Smoke().logs(8, seed=0))


def test_fields_and_tallies_match_the_reference(golden):
    reference = golden("smoke")
    stored = reference["frames"].tolist()
    for frame, flow in enumerate(frames(reference["density0"], reference["control"][:, :31])):
        a, b = flow.tallies()
        close(a, reference["tally_a"][:, frame], 2e-3)
        close(b, reference["tally_b"][:, frame], 2e-3)
        if frame in stored:
            velocity = np.moveaxis(flow.velocity[::2, ::2, :, :3], -1, 0)
            close(velocity, reference["velocity"][:, stored.index(frame)], 1e-4)
            close(flow.density[:, :128:2, ::2, RHO], reference["density"][:, stored.index(frame)], 1e-4)


def test_replay_matches_the_reference(golden):
    reference = golden("smoke")
    replay = Smoke().replay({"initial": reference["density0"], "control": reference["control"][:, :31]})
    close(replay["output"], np.stack([reference["g"], reference["h"]], -1), 1e-5)
    close(replay["state"][:, reference["frames"]], reference["density"], 1e-4)
    close(replay["mass"], reference["tally_a"][:, -1].sum(1), 2e-3)


def test_policy_matches_the_reference(golden):
    reference = golden("smoke")
    random = np.random.RandomState(int(reference["policy_seed"]))
    route = Route.draw(random)
    np.testing.assert_array_equal(route.waypoints, reference["policy_waypoints"])
    np.testing.assert_array_equal(route.starts, reference["policy_leg_start"])
    close(route.velocities, reference["policy_w"], 1e-12)

    def noise():
        for step in range(256):
            if step in route.starts:
                field = random.standard_normal((2, 128, 128)).transpose(1, 2, 0)
            else:
                field = random.standard_normal((128, 128, 2))
            yield np.repeat(field[room.IN_RING, None], LANES, axis=1).astype(np.float32)

    _, flow = fly([route], noise().__next__)
    close(flow.tallies()[0][0], reference["policy_tally_a"][-1], 2e-3)


def test_the_route_round_the_baffle_reaches_the_target():
    legs = np.repeat([(2.25, 2.25), (0.25, 2.25), (-0.5, 1.75), (-0.25, 2.25)], [4, 4, 5, 18], axis=0)
    control = np.broadcast_to(legs[None, :, None, None], (1, 31, 64, 64, 2))
    g, h = Smoke().replay({"initial": puff(40, 24), "control": control})["output"][0, -1]
    assert g == pytest.approx(0.99738, abs=2e-5)
    assert h < 0.023


@settings(max_examples=5)
@given(st.integers(0, 2**32 - 1))
def test_a_step_leaves_no_divergence_and_no_flow_through_walls(seed):
    flow = Flow(puff(40, 24), 0.8)
    flow.advance(np.random.default_rng(seed).normal(size=(len(room.RING), LANES)).astype(np.float32))
    u, v = flow.velocity[:, :, 0], flow.velocity[:, :, 1]
    close((np.diff(u, axis=1)[:-1] + np.diff(v, axis=0)[:, :-1])[1:-1, 1:-1], 0, 1e-4)
    assert room.SOLID.sum() == 383
    assert not flow.velocity[room.BLOCKED].any()


def test_noise_is_standard_normal():
    assert stats.kstest(normals(np.random.PCG64(0)).ravel(), "norm").pvalue > 1e-6


def test_logs_are_what_a_replay_gives_in_any_order(logs):
    assert {name: array.shape[1:] for name, array in logs.items()} == {
        "state": (32, 64, 64),
        "control": (31, 64, 64, 2),
        "output": (32, 2),
    }
    assert not logs["control"][:, :, 8:56, 8:56].any()
    replay = Smoke().replay({"initial": logs["state"][::-3, 0], "control": logs["control"][::-3]})
    np.testing.assert_array_equal(replay["state"], logs["state"][::-3])
    np.testing.assert_array_equal(replay["output"], logs["output"][::-3])


def test_logged_controls_follow_their_route():
    route = Route.draw(np.random.RandomState(1))
    bits = np.random.PCG64(1)
    logged, _ = fly([route], lambda: normals(bits))
    at_turns = logged[0, route.starts // HOLD].reshape(4, -1, 2)
    np.testing.assert_allclose(at_turns.mean(1), route.velocities, rtol=0.02)
    np.testing.assert_allclose(at_turns.std(1), abs(route.velocities) / 10, rtol=0.1)


def test_first_logs_depend_on_neither_count_nor_threads(logs, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for name, array in joined(Smoke().logs(6, seed=0)).items():
        np.testing.assert_array_equal(array, logs[name][:6])


def test_a_case_is_a_puff_alone():
    cases = Smoke().cases(2, seed=0)
    assert list(cases) == ["initial"]
    np.testing.assert_array_equal(cases["initial"].sum((1, 2)), [25, 25])
    assert Task.of(Smoke().task()).objective.follows is None


def test_refused_empty_and_violent_cases_leave_the_others_alone():
    initial = np.concatenate([puff(40, 24)] * 4) * np.array([1, 1, 0, 1])[:, None, None]
    control = np.zeros((4, 2, 64, 64, 2)) + np.array([0, np.nan, 1, 3e38])[:, None, None, None, None]
    plans = {"initial": initial, "control": control}
    replay, alone = Smoke().replay(plans), Smoke().replay({name: plans[name][:1] for name in plans})
    np.testing.assert_array_equal(replay["state"][:1], alone["state"])
    assert not replay["output"][2].any()
    np.testing.assert_allclose(Smoke().replay(plans)["mass"][:3], [100, np.nan, 0], rtol=0.05)


def test_a_control_of_the_wrong_shape_is_refused():
    with pytest.raises(InputError, match=r"needs \(1, 31, 64, 64, 2\)"):
        Smoke().replay({"initial": puff(40, 24), "control": np.zeros((1, 31, 2, 64, 64))})
