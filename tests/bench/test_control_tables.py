import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binom

from pdeguard.bench.cache import kept
from pdeguard.bench.catalogue import run_benchmark
from pdeguard.bench.control import artifacts, baselines
from pdeguard.bench.control.burgers import BurgersBenchmark
from pdeguard.bench.control.replays import Trial
from pdeguard.bench.control.tables import ABLATIONS, _figures
from pdeguard.control.data.runs import Layout
from pdeguard.control.task.criteria import Criteria
from pdeguard.control.task.sections import Task

SHARED = ["BC", "BC-Safe", "CDT", "TREBI", "SafeDiffCon", "default"]
TABLES = {
    "burgers": ([*SHARED, "PID", "SL-Lag", "MPC-Lag"], "default_unsafe_between_frames", "png"),
    "tokamak": ([*SHARED, "SL-Lag", "MPC-Lag"], "default_paper_J", "png"),
    "smoke": (SHARED, "simulator_seconds", "gif"),
}
BURGERS = Criteria(Task.of(BurgersBenchmark.plant.task()), Layout((128,), (128,), (0,), (0,), steps=10))


@pytest.mark.parametrize(
    "name", ["burgers", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tokamak", "smoke"))]
)
def test_a_quick_table_tries_every_method(name, cli, tmp_path, request):
    if name == "tokamak":
        request.getfixturevalue("kstar")
    methods, row, picture = TABLES[name]
    done = cli("bench", name, "--quick", "--json", "--cache", tmp_path, "--report", tmp_path / "page.html")
    assert done.status == 0, done.err
    table = json.loads(done.out)
    compared, *_, ablated = table["comparisons"].values()
    assert sorted(compared) == sorted(methods)
    assert list(ablated) == ["default", *ABLATIONS]
    for figures in (*compared.values(), *ablated.values()):
        assert np.isfinite(figures["J"])
    assert (compared["BC"]["feedback"], compared["TREBI"]["feedback"]) == ("yes", "no")
    assert {row, "default_J", "safediffcon_J", "default_training_minutes"} <= table["rows"].keys()
    embedded = re.search(f'image/{picture};base64,([^"]+)', (tmp_path / "page.html").read_text())
    assert (Image.open(io.BytesIO(base64.b64decode(embedded[1]))).n_frames > 1) == (picture == "gif")


def test_a_later_run_reuses_the_finished_work(tmp_path, monkeypatch):
    def run(*methods):
        table = run_benchmark("burgers", quick=True, cache=tmp_path, methods=methods, device="cpu")
        return table.comparisons[0].methods

    first = run("default", "bc")
    for costly in ("train_planner", "write_pieces"):
        monkeypatch.setattr(artifacts, costly, None)
    more = run("default", "bc", "pid")
    assert list(more) == ["BC", "PID", "default"]
    assert {name: more[name] for name in first} == first  # even the timings


def test_a_method_of_another_table_is_refused_before_any_work(cli, tmp_path):
    done = cli("bench", "smoke", "--methods", "pid", "--cache", tmp_path / "cache")
    assert done.status == 2 and "'pid'" in done.err
    assert not (tmp_path / "cache").exists()


def test_shared_work_is_done_once_and_failed_work_leaves_nothing(tmp_path):
    path, made, begun = tmp_path / "work", [], Event()

    def fail(draft):
        draft.write_text("half")
        raise KeyboardInterrupt

    def make(draft):
        made.append(draft)
        begun.wait()
        draft.write_text("whole")

    with pytest.raises(KeyboardInterrupt):
        kept(path, fail)
    assert not path.exists()
    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(kept, path, make) for _ in range(3)]
        begun.set()
    assert [result.result().read_text() for result in results] == ["whole"] * 3
    assert len(made) == 1


def test_the_columns_follow_the_papers_definitions():
    benchmark, idle = BurgersBenchmark(), np.zeros((3, 10, 128), np.float32)
    state = np.full((3, 11, 128), 0.5, np.float32)  # the limit is |u| ≤ 0.8, and the paper's score is u²
    state[1, 4, 7] = -1.0
    state[2, [0, 10], :64] = 0.9
    runs = {"initial": 0 * state[:, 0], "state": state, "best_effort": idle, "accepted": np.ones(3, bool)}
    figures = benchmark.measure(runs, BURGERS)
    np.testing.assert_allclose(figures["frames"], [0, 1 / 11, 2 / 11])
    np.testing.assert_allclose(figures["points"], [0, 1 / (11 * 128), 1 / 11])
    np.testing.assert_allclose(figures["violation"], [0, 1 - 0.64, 0.81 - 0.64], atol=1e-5)


def test_refused_cases_count_in_the_unsafe_share_and_its_bound():
    case = np.arange(40)
    unsafe, accepted = case < 5, case >= 3
    replay = {"accepted": accepted, "frames": unsafe / 2, "points": unsafe / 8, "violation": 4.0 * unsafe}
    figures = _figures(Trial(replay, case.astype(float), ~unsafe, seconds=2.0), BurgersBenchmark())
    assert binom.cdf(5, 40, figures.pop("95% bound")) == pytest.approx(0.05)  # Clopper and Pearson's
    shares = {"R_sample": 1 / 8, "R_time": 1 / 16, "R_point": 1 / 64, "SVM": 0.5}
    assert figures == pytest.approx({"J": 19.5, "refused": 3, "accepted, unsafe": 2, "ms": 50} | shares)


def test_each_ablation_is_planned_and_kept_with_its_own_settings(tmp_path, monkeypatch):
    used, plan = [], Trial.of

    def spy(planner, plant, cases):
        used.append(planner.settings)
        return plan(planner, plant, cases)

    monkeypatch.setattr(Trial, "of", spy)
    names = ("default", "no-margin", "double-margin", "no-refinement")
    run_benchmark("burgers", quick=True, cache=tmp_path, methods=names, device="cpu")
    changed = [{key: value for key, value in vars(u).items() if value != vars(used[0])[key]} for u in used]
    assert changed == [{}, *(change for name, change in ABLATIONS.items() if name in names)]


def test_cases_that_recur_are_tried_once_and_keep_their_places():
    benchmark, order, tried = BurgersBenchmark(), [2, 0, 2, 1, 0, 3, 4], []
    benchmark.batch = 2
    cases = {name: array[order] for name, array in benchmark.plant.cases(5, seed=0).items()}

    def attempt(part):
        tried.append(count := len(part["initial"]))
        idle = np.zeros((count, 10, 128), np.float32)
        replay = part | benchmark.plant.respond(part | {"control": idle})
        replay |= {"best_effort": idle, "accepted": np.ones(count, bool)}
        return Trial(replay, part["target"].sum(1), np.ones(count, bool), seconds=count)

    trial = benchmark.trial(cases, BURGERS, attempt)
    assert tried == [2, 2, 1]
    np.testing.assert_array_equal(trial.cost, cases["target"].sum(1))
    assert trial.seconds == len(order)


@pytest.mark.parametrize(("name", "chosen"), [("BC", 0), ("CDT", 1), ("PID", 2), ("another", 2)])
def test_settings_are_chosen_at_the_papers_unsafe_share(monkeypatch, name, chosen):
    outcomes = [(1.0, 30), (2.0, 10), (3.0, 1), (4.0, 1), (np.nan, 1)]  # J, and unsafe cases of 100

    def steered(baseline, settings, benchmark, cases):
        cost, unsafe = outcomes[settings["k"]]
        return Trial({}, np.full(100, cost), np.arange(100) >= unsafe, 0.0)

    monkeypatch.setattr(baselines, "steered", steered)
    baseline = SimpleNamespace(candidates=lambda: [{"k": k} for k in (4, 3, 2, 1, 0)])
    assert baselines.tuned(name, baseline, BurgersBenchmark(), {}) == {"k": chosen}
