import numpy as np
from cluster import cluster  # noqa: F401

import pdeguard as pg
from pdeguard.problems.burgers import VISCOSITY, Burgers, X
from pdeguard.progress import listening


def test_the_simulator_matches_the_reference(golden):
    runs = golden("burgers")
    state = pg.replay("burgers", {"initial": runs["state"][:, 0], "control": runs["control"]})["state"]
    assert np.linalg.norm(state - runs["state"]) < 1e-3 * np.linalg.norm(runs["state"])


def test_it_matches_a_cole_hopf_solution():
    decay = np.exp(-VISCOSITY * np.pi**2 * np.linspace(0, 1, 11))[:, None]
    exact = 2 * VISCOSITY * np.pi * decay * np.sin(np.pi * X) / (1.2 + decay * np.cos(np.pi * X))
    state, peak = Burgers().solve(exact[:1], np.zeros((1, 10, 128)))
    np.testing.assert_allclose(state[0], exact, atol=5e-5)
    assert peak[0] >= np.abs(state).max()


def test_logs_are_mostly_unsafe_and_cases_start_and_end_safe():
    logs, cases = pg.simulate("burgers", 2000), pg.simulate("burgers", 20, cases=True)
    assert 0.87 < (np.abs(logs["state"]).max((1, 2)) > 0.8).mean() < 0.92
    assert np.array_equal(pg.simulate("burgers", 5)["state"], logs["state"][:5])
    assert max(np.abs(array).max() for array in cases.values()) <= 0.8
    assert not (logs["state"][:, None, 0] == cases["initial"]).all(-1).any()


def test_a_refused_case_replays_as_nan():
    control = np.zeros((2, 10, 128))
    control[0] = np.nan
    state = pg.replay("burgers", {"initial": np.zeros((2, 128)), "control": control})["state"]
    assert np.isnan(state[0]).all() and (state[1] == 0).all()


def test_a_cluster_that_loses_a_worker_gives_the_same_runs(cluster):  # noqa: F811
    killed = []
    with listening(lambda *_: killed.append(killed or cluster.kill_a_worker())):
        shared = pg.simulate("burgers", 8000, scheduler=cluster.address)
    assert killed and np.array_equal(shared["state"], pg.simulate("burgers", 8000)["state"])
    plans = {"initial": shared["state"][:, 0], "control": shared["control"]}
    assert np.array_equal(pg.replay("burgers", plans, scheduler=cluster.address)["state"], shared["state"])
