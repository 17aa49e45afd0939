import warnings
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("gymnasium", reason="the closed-loop benchmark needs the extra `loops`")

from pdeguard.bench.catalogue import run_benchmark
from pdeguard.bench.loops import episodes, plants
from pdeguard.bench.loops.environment import Scenario
from pdeguard.bench.loops.episodes import Score
from pdeguard.bench.loops.mpc import MPC, Stepwise
from pdeguard.bench.loops.packages import load
from pdeguard.bench.loops.peer import Peer
from pdeguard.bench.loops.tables import _rows
from pdeguard.errors import InputError


def environment(name):
    try:
        return plants.environment_named(name)
    except InputError as absent:
        pytest.skip(str(absent))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "control"), [("cstr", [303.0]), ("four_tank", [9.0, 2.0])])
def test_a_step_is_pc_gyms_own(name, control):
    ours = environment(name)
    ours.reset(seed=0)
    ours.build(name)  # with the nominal outlets
    size, ranges = len(ours.x) + 1, ours.scenario.ranges
    theirs = load("pcgym").make_env(
        {
            "model": name,
            "N": 10,
            "tsim": 10 * ours.interval,
            "x0": np.r_[ours.x, 0],
            "SP": {"Ca" if name == "cstr" else "h1": [0] * 10},
            "a_space": {"low": ranges[0], "high": ranges[1]},
            "o_space": {"low": np.zeros(size), "high": np.full(size, 500.0)},
            "normalise_a": False,
            "normalise_o": False,
        }
    )
    theirs.reset()
    for _ in range(3):
        np.testing.assert_allclose(
            ours.step(control)[-1]["truth"], theirs.step(np.array(control))[0][:2], 1e-6
        )


def test_the_oracle_of_the_tanks_holds_a_steady_state_with_its_own_voltages():
    tanks = environment("four_tank")
    reading, info = tanks.reset(seed=0)
    np.testing.assert_allclose(tanks.oracle()(reading, info["truth"])[0], tanks.idle, atol=0.1)
    assert tanks.targets[1].max() == pytest.approx(0.235)


def test_the_oracles_models_are_the_packages():
    pendulum = environment("pendulum")
    reading, _ = pendulum.reset(seed=0)
    expected = pendulum.true_step(reading[None], np.array([[1.5]]))[0]
    np.testing.assert_allclose(pendulum.step([1.5])[0], expected, atol=1e-5)
    field, control = environment("kuramoto"), np.linspace(-1, 1, 5)
    reading, _ = field.reset(seed=0)
    np.testing.assert_allclose(
        field.step(control)[0], field.model.step(reading[None], control[None])[0], atol=0.01
    )


def test_loading_a_package_leaves_the_warning_filters_alone(tmp_path, monkeypatch):
    (tmp_path / "strict_package.py").write_text("import warnings\nwarnings.filterwarnings('error')")
    monkeypatch.syspath_prepend(tmp_path)
    before = list(warnings.filters)
    load("strict_package")
    assert warnings.filters == before


@pytest.mark.parametrize("local", [True, False])
def test_mpc_stops_short_of_a_limit_by_its_back_off(local):
    scenario = Scenario(1, ((-5, 5),), (0,), (0,), (-np.inf, 1), 8, 0, 0, 0, 0, local=local)
    model, z = Stepwise(lambda z, u: 0.8 * z + 0.2 * u, lambda z: z), np.zeros(1)
    search = MPC(scenario, np.zeros(1), back_off=0.25)
    for _ in range(30):
        z = model.step(z, search(model, z, np.array([2.0])))
    assert z[0] == pytest.approx(0.75, abs=0.01 if local else 0.2)


def test_the_peer_beats_doing_nothing_and_reckless_moves_pass_the_limit():
    heater = environment("heater")
    peer = Peer(heater.scenario, episodes.record(heater, 20))
    score, idle = episodes.play(heater, peer.policy, 1), episodes.play(heater, episodes.nothing, 1)
    assert score.cost < idle.cost / 5
    assert episodes.play(heater, episodes.reckless, 1).past_limit > 0.4


def test_targets_and_upsets_come_on_time_and_never_in_logs():
    heater = environment("heater")
    for logging in (False, True):
        heater.reset(seed=1, options={"logging": logging})
        upsets, infos = zip(*((heater.acting_upset, heater.step([50.0])) for _ in range(100)), strict=True)
        assert np.abs(upsets).tolist() == [0] * 60 + [0 if logging else 5] * 40
        assert [info[-1]["target"][0] for info in infos[18:20]] == [50, 56]
        assert [info[3] for info in infos] == [False] * 99 + [not logging]


def test_the_target_for_the_cost_lies_halfway_to_the_oracle():
    def most(peer, oracle):
        scores = {n: Score(j, 0, 0, 1) for n, j in (("pdeguard", 1), ("peer", peer), ("oracle", oracle))}
        return _rows("plant", scores)[0].target[1]

    assert (most(3, 1), most(1.02, 1)) == (2, 1.05)


def test_the_table_scores_refusals_and_changed_moves_and_keeps_the_peers_work(tmp_path, monkeypatch):
    class Stubborn:
        """Refuses every step, and applies full torque whatever is proposed."""

        def __init__(self, planner, case, recede):
            assert recede and case.keys() == {"initial", "target"}

        def step(self, state, target, proposed=None):
            return SimpleNamespace(best_effort=np.array([2.0]), accepted=False)

    pytest.importorskip("psutil")
    monkeypatch.setattr(episodes, "Controller", Stubborn)
    monkeypatch.setattr(plants, "train_planner", lambda runs, task, **budget: object())
    table = run_benchmark("loops", plants=("pendulum",), quick=True, cache=tmp_path)
    figures, rows = table.comparisons[0].methods, {row.key: row for row in table.rows}
    assert [figures[name]["refused"] for name in ("pdeguard", "random, guarded", "reckless, guarded")] == [
        1,
        1,
        0,
    ]
    assert figures["pdeguard"]["J"] == figures["reckless"]["J"] != figures["nothing"]["J"]
    assert rows["pendulum_few_refused"].met is False and "long_memory_mb" in rows
    monkeypatch.setattr(episodes, "play", None)
    again = run_benchmark(
        "loops", plants=("pendulum",), quick=True, cache=tmp_path, methods=("peer", "oracle")
    )
    assert again.comparisons[0].methods == {
        name: figures[name] for name in ("oracle", "peer", "peer, few runs")
    }
