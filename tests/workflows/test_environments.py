import copy
import sys

import numpy as np
import pytest
from kettle import LIMIT, NOISE, advance, kettle_planner

import pdeguard as pg

gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces


class Kettle(gymnasium.Env):
    """It writes each observation into one array, as simulators do."""

    observation_space = spaces.Box(0, 200, (2,))

    def __init__(self, actions=None, trip=np.inf):
        self.action_space, self.trip = actions or spaces.Box(0, 1, (1,)), trip
        self.reading = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.taken = self.np_random.uniform(35, 45, 2), 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action)
        self.state, self.taken = advance(self.state, np.ravel(action).astype(float)), self.taken + 1
        observation, info = self.observe()
        return observation, -float(self.taken), bool(self.state[1] > self.trip), False, info

    def observe(self):
        self.reading[:] = self.state + self.np_random.normal(0, NOISE, 2)
        return self.reading, {"true": self.state, "aim": [0.0, 50.0 if self.taken < 12 else 60.0]}


class Room(gymnasium.Env):
    """A stove with three settings, measured weather, and a wall whose temperature is in `info`."""

    action_space = spaces.Discrete(3, start=1)
    observation_space = spaces.Dict(
        {name: spaces.Box(-99, 99, (), np.float64) for name in ("air", "weather")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.air = self.wall = self.np_random.uniform(14, 18)
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action)
        self.wall += (self.air - self.wall) / 2
        self.air += 1.5 * action - 0.2 * (self.air - self.weather)
        observation, info = self.observe()
        return observation, 0.0, False, False, info

    def observe(self):
        self.weather, noise = self.np_random.uniform(4, 6), self.np_random.normal(0, 0.02, 2)
        observation = {"air": np.array(self.air + noise[0]), "weather": np.array(self.weather)}
        return observation, {"wall": self.wall + noise[1]}


def full_heat(observation):
    return np.ones(1, np.float32)


@pytest.fixture
def planner():
    return kettle_planner()


def test_logs_are_what_the_plant_did():
    logs = pg.collect_logs(Kettle(), 20, 50, hold=5, state="true", output=lambda observation, _: observation)
    assert logs["state"][:, 1:] == pytest.approx(advance(logs["state"][:, :-1], logs["control"]), abs=1e-12)
    assert np.std(logs["output"] - logs["state"]) == pytest.approx(NOISE, rel=0.2)
    assert (np.diff(logs["control"], axis=1) != 0).mean() == pytest.approx(1 / 5, abs=0.07)
    again, other = (pg.collect_logs(Kettle(), 2, 50, hold=5, seed=seed)["control"] for seed in (0, 1))
    assert (again == logs["control"][:2]).all() and not (other == again).any()
    assert (pg.collect_logs(Kettle(), 1, 3, policy=lambda _: 7.0)["control"] == 1).all()


@pytest.mark.parametrize(
    ("actions", "settings"),
    [
        (spaces.Discrete(3, start=-1), [-1, 0, 1]),
        (spaces.MultiDiscrete([3], start=[2]), [2, 3, 4]),
        (spaces.MultiBinary(1), [0, 1]),
        (spaces.Box(0, 2, (1,), np.int32), [0, 1, 2]),
    ],
)
def test_each_discrete_setting_is_logged_as_often(actions, settings):
    values, counts = np.unique(
        pg.collect_logs(Kettle(actions), 1, 900, hold=1)["control"], return_counts=True
    )
    assert values.tolist() == settings and counts / 900 == pytest.approx(1 / len(settings), abs=0.08)


def test_a_controller_follows_a_target_that_changes(planner):
    episodes = pg.run_controller(gymnasium.wrappers.TimeLimit(Kettle(), 24), planner, 2, 24, target="aim")
    assert episodes["state"][:, [12, 24], 1] == pytest.approx(np.array([[50, 60]] * 2), abs=1)
    assert (episodes["target"][0, 1:, 1] == np.repeat([50, 60], 12)).all()
    assert (episodes["reward"] == -np.arange(1, 25)).all() and episodes["accepted"].all()
    run = np.c_[np.full(25, np.nan), np.linspace(45, 60, 25)]
    episode = pg.run_controller(Kettle(), planner, steps=24, target=run)
    assert episode["state"][0, 8:18, 1] == pytest.approx(run[8:18, 1], abs=1)


def test_the_guard_keeps_the_limit_and_says_what_it_did(planner):
    env = pg.guard(Kettle(), planner)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([1.0])
    state, verdicts = env.reset(seed=0)[1]["true"], []
    for action in [np.float32([0.3])] * 3 + [full_heat(None)] * 12 + [[np.nan], "off", [0.1, 0.2]]:
        info = env.step(action)[-1]
        state = advance(state, info["guard"]["applied"].astype(float))
        assert info["true"] == pytest.approx(state) and state[1] < LIMIT
        verdicts.append(info["guard"])
    assert all(step["applied"] == np.float32(0.3) and not step["changed"] for step in verdicts[:3])
    assert verdicts[14]["changed"] and "was changed" in verdicts[14]["note"]
    assert all(not step["accepted"] and "`proposed`" in step["reason"] for step in verdicts[15:])
    assert pg.collect_logs(Kettle(), 1, 15, policy=full_heat)["state"][0, -1, 1] > LIMIT + 20


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_the_guard_is_a_wrapper_that_gymnasium_accepts(planner):
    from gymnasium.utils.env_checker import check_env

    class Copying(Kettle):
        def observe(self):
            return copy.deepcopy(super().observe())

    spec = gymnasium.envs.registration.EnvSpec("Kettle-v0", Copying, max_episode_steps=5)
    env = pg.guard(gymnasium.make(spec), planner)
    check_env(env)
    assert isinstance(env, gymnasium.Wrapper) and type(gymnasium.make(env.spec)) is type(env)
    assert pg.collect_logs(env, 1)["control"].shape == (1, 5, 1)
    with pytest.raises(pg.InputError, match="after 5 steps"):
        pg.certify_loop(env.env, planner, 1, 6, target="aim")


def test_an_audit_draws_new_starts_and_counts_early_ends(planner, tmp_path):
    planner.save(folder := tmp_path / "model")
    with pytest.raises(pg.InputError, match="target"):
        pg.certify_loop(Kettle(), folder, 3, 8)
    files = [tmp_path / "first.npz", tmp_path / "second.npz"]
    first = pg.certify_loop(Kettle(), folder, 3, 8, target="aim", file=files[0])
    second = pg.certify_loop(Kettle(trip=46), folder, 3, 8, target="aim", file=files[1])
    assert (first.audit, first.runs, first.unsafe, first.source) == (1, 3, 0, "Kettle")
    assert (second.audit, second.unsafe) == (2, 3) and "cut short" in second.fault
    assert pg.certify(folder, files[0]).failure_bound == first.failure_bound
    kept = [dict(np.load(file)) for file in files]
    assert len({*kept[0]["reset_seed"], *kept[1]["reset_seed"]}) == 6
    assert (Kettle().reset(seed=int(kept[0]["reset_seed"][2]))[0] == kept[0]["initial"][2]).all()


def test_a_dict_observation_and_discrete_actions_from_ragged_logs(tmp_path):
    wiring = {"state": "air", "output": ["wall"], "disturbance": "weather"}
    parts = [pg.collect_logs(Room(), 10, steps, seed=steps, **wiring) for steps in (15, 20)]
    logs = {name: [run for part in parts for run in part[name]] for name in parts[0]}
    task = {
        "objective": {"kind": "track", "move": 0.01},
        "safety": {"of": "output", "max": [23.0] * 6 + [22.0] * 6, "name": "<wall> $"},
        "plant": {"horizon": 5, "history": 1},
    }
    planner = pg.train_planner(logs, task, steps=20, device="cpu").using(margin_scale=5)
    wiring["case"] = {"current_control": [2.0], "phase": 3}
    report, file = tmp_path / "room.html", tmp_path / "room.npz"
    certificate = pg.certify_loop(
        Room(), planner, 2, 14, policy=lambda _: 3, guarding="high", report=report, file=file, **wiring
    )
    episodes = np.load(file)
    assert (certificate.scope, certificate.runs, certificate.unsafe) == ("guard", 2, 0)
    assert 20 < episodes["output"].max() < 23 and episodes["control"].min() < 3 == episodes["proposed"].min()
    assert "&lt;wall&gt; $" in report.read_text() and "The guard changed" in report.read_text()
    with pytest.raises(pg.InputError, match="`output=`"):
        pg.guard(Room(), planner, state="air").reset()


def test_episodes_that_end_early_are_lists():
    logs = pg.collect_logs(Kettle(trip=60), 8, 40)
    assert len({len(run) for run in logs["control"]}) > 1
    assert [len(run) - 1 for run in logs["state"]] == [len(run) for run in logs["control"]]


def test_the_report_shows_the_episode_nearest_to_a_limit(planner, tmp_path):
    episodes, page = pg.run_controller(Kettle(trip=49), planner, 3, 20, target="aim"), tmp_path / "loop.html"
    episodes["state"][1, 1, 1] = LIMIT + 2
    pg.report_episode(planner, episodes, page)
    text = page.read_text()
    assert (
        "Episode 1" in text
        and "1 of 3 passed a limit, and 3 were cut short" in text
        and "-2, past it" in text
    )
    with pytest.raises(pg.InputError, match="no episode 3"):
        pg.report_episode(planner, episodes, page, episode=3)


def test_the_report_shades_a_band_around_the_target(planner, tmp_path, monkeypatch):
    objective = planner.task.objective.model_copy(update={"band": 2.0})
    banded, pages = pg.calibrate(planner, planner.task.model_copy(update={"objective": objective})), []
    monkeypatch.setattr("pdeguard.report.episode.write_page", lambda *parts: pages.append(parts))
    pg.run_controller(Kettle(), banded, 1, 3, target=[np.nan, 50], report=tmp_path / "loop.html")
    figure = pages[0][2][0].figures[0][0]
    (band,) = (patch.get_data() for patch in figure.axes[0].patches if patch.get_label() == "band")
    assert (band.baseline == 48).all() and (band.values == 52).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: pg.collect_logs("Pendulum-v1", 1, 5), "gymnasium.make"),
        (lambda p: pg.collect_logs(gymnasium.vector.SyncVectorEnv([Kettle]), 1, 5), "one Gymnasium"),
        (lambda p: pg.collect_logs(Kettle(), 1), "no time limit"),
        (lambda p: pg.collect_logs(Kettle(), 0, 5), "`episodes` must"),
        (lambda p: pg.collect_logs(Room(), 1, 5), r"state=.*'air', 'weather'"),
        (lambda p: pg.collect_logs(Room(), 1, 5, state="aire"), "Did you mean 'air'"),
        (lambda p: pg.collect_logs(Kettle(), 1, 5, stat="true"), "Did you mean 'state'"),
        (lambda p: pg.collect_logs(Kettle(), 1, 5, state=lambda *_: "hot"), "array of numbers"),
        (lambda p: pg.collect_logs(Kettle(), 1, 5, policy=lambda _: [1, 2]), "The policy gave"),
        (lambda p: pg.collect_logs(Kettle(spaces.Box(0, np.inf, (1,))), 1, 5), "bounded"),
        (lambda p: pg.collect_logs(Kettle(spaces.Tuple([spaces.Discrete(2)])), 1, 5), "TransformAction"),
        (lambda p: pg.guard(Kettle(spaces.Box(-0.5, 0.5, (1,))), p).reset(), "RescaleAction"),
        (lambda p: pg.guard(Kettle(spaces.Box(0, 1, (2,))), p).reset(), "control has shape"),
        (lambda p: pg.guard(Kettle(spaces.Discrete(2)), p).reset(), "increment = 1"),
        (lambda p: pg.guard(Kettle(), p, state=["true", "aim"]).reset(), r"shape \(4,\) here"),
        (lambda p: pg.run_controller(Kettle(), p, 1, 9, target="aim", recede=False), "8 steps at most"),
        (lambda p: pg.certify_loop(Kettle(), p, 1, 5, policy=full_heat), "`guarding`"),
        (lambda p: pg.certify_loop(Kettle(), p, 1, 5, target="aim", file="a.csv"), ".npz"),
    ],
)
def test_what_cannot_be_used_is_named_and_costs_no_look(planner, call, message):
    with pytest.raises(pg.InputError, match=message):
        call(planner)
    assert not planner.ledger.looks


def test_without_gymnasium_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(pg.InputError, match=r"pdeguard\[gym\]"):
        pg.guard(None, "model")
