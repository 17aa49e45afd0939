import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from cluster import cluster  # noqa: F401
from toy_plants import LIMIT, TASK, furnace, furnace_cases, furnace_logs, furnace_planner

import pdeguard as pg
from pdeguard.progress import listening

TABLE_TASK = """
[objective]
kind = "final"
[safety]
max = 640
channels = ["hot <b>$zone", "middle", "cold"]
[table]
state = ["hot <b>$zone", "middle", "cold"]
control = ["burner", "coil"]
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_burgers_from_logs_to_a_certificate(cli):
    assert cli("simulate", "burgers", "-n", 400, "-o", "runs.h5").status == 0
    assert cli("simulate", "burgers", "-n", 4, "--cases", "-o", "cases.npz").status == 0
    trained = cli("control", "train", "runs.h5", "--task", "burgers", "--steps", 60, "-o", "model")
    assert trained.status == 0 and "held-out" in trained.out and "estimate" in trained.out
    cases = dict(np.load("cases.npz"))
    cases["initial"][0] *= 0.9 / np.abs(cases["initial"][0]).max()
    np.savez("cases.npz", **cases, shift=[1, 1, 2, 2])
    planned = cli("control", "plan", "model", "cases.npz", "-o", "plans.npz")
    assert planned.status == 3 and "starts unsafe" in planned.out and "estimate" in planned.out
    assert cli("simulate", "burgers", "--controls", "plans.npz", "-o", "replay.npz").status == 0
    replay = np.load("replay.npz")
    accepted = replay["accepted"]
    assert np.isnan(replay["state"][0]).all() and replay["margin"].shape == replay["shift"].shape == (4,)
    certificate = json.loads(cli("control", "certify", "model", "replay.npz", "--json").out)
    assert certificate["runs"] == accepted.sum()
    assert certificate["unsafe"] == (np.abs(replay["state"][accepted]).max((1, 2)) > 0.8).sum()
    assert "Certified" in cli("control", "plan", "model", "cases.npz", "-o", "plans.npz").out
    assert "estimate" in cli("control", "calibrate", "model", "--coverage", 0.9).out.splitlines()[-2]


def test_tables_from_logs_to_a_certificate(cli, tmp_path):
    names, logs, cases = ["hot <b>$zone", "middle", "cold"], furnace_logs(300), furnace_cases(3)
    (tmp_path / "task.toml").write_text(TABLE_TASK)

    def write(name, lines):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows(lines)

    steps = ((run, step) for run in range(300) for step in range(7))
    lines = [
        [run, step, *logs["state"][run, step], *logs["control"][run, min(step, 5)]] for run, step in steps
    ]
    write("runs.csv", [["Run", "Step", *names, "Burner", "Coil"], *lines])
    header = ["case", *names, *(f"target_{name}" for name in names)]
    write("cases.csv", [header, *([f"<i>{i}", *cases["initial"][i], *cases["target"][i]] for i in range(3))])
    assert (
        cli("control", "train", "runs.csv", "--task", "task.toml", "--steps", 150, "-o", "model").status == 0
    )
    assert (
        cli("control", "plan", "model", "cases.csv", "-o", "plans.csv", "--report", "plans.html").status == 0
    )
    page = (tmp_path / "plans.html").read_text()
    assert "&lt;i&gt;0" in page and "<i>" not in page and page.count("<img") == 4

    with (tmp_path / "plans.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    for case in range(3):
        own = table[7 * case :][:7]
        control = np.array([[float(row["burner"]), float(row["coil"])] for row in own[:6]])
        for row, state in zip(own, furnace(cases["initial"][case][None], control[None])[0], strict=True):
            row.update(zip(names, state, strict=True))
    table[3]["middle"] = LIMIT + 1
    write("replay.csv", [list(table[0]), *(row.values() for row in table[:14])])
    certificate = json.loads(cli("control", "certify", "model", "replay.csv", "--json").out)
    assert (certificate["runs"], certificate["unsafe"], certificate["missing"]) == (3, 2, 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("control train absent.npz --task burgers -o out", "no file"),
        ("control train cases.npz --task burgers -o out", "no array 'state'"),
        ("control train runs.npz --task burger -o out", "Did you mean 'burgers'"),
        ("control train runs.npz --task absent.toml -o out", "absent.toml"),
        ("control train runs.npz --task burgers --method magic -o out", "safediffcon"),
        ("control train runs.npz --task burgers --minutes 1 --steps 5 -o out", "not both"),
        ("control train runs.npz --task burgers --device tpu -o out", "not available"),
        ("control plan absent cases.npz -o out.npz", "not a model"),
        ("control plan model runs.npz -o out.npz", "no array 'initial'"),
        ("control plan model cases.npz -o cases.npz", "also an input"),
        ("control plan model cases.npz -o out.xyz", "suffix"),
        ("control certify model cases.npz", "no array 'control'"),
        ("simulate burgers -n 0 -o out.npz", "from 1"),
        ("simulate burgers -n 9000000 -o out.npz", "limit"),
        ("simulate burgers -o out.npz", "either -n"),
        ("bench stephan", "Did you mean 'stefan'"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(cli, tmp_path, command, message):
    furnace_planner().save("model")
    np.savez("runs.npz", **furnace_logs(200))
    np.savez("cases.npz", **furnace_cases(2))
    result = cli(*command.split())
    assert result.status == 2 and message in result.err and not result.out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cases.npz", "model", "runs.npz"]


def test_plans_from_a_cluster_that_loses_a_worker_equal_one_process(cluster, monkeypatch):  # noqa: F811
    monkeypatch.setattr("pdeguard.control.planner.BATCH", 2)
    planner, cases, killed = furnace_planner().using(refinement=10), furnace_cases(16), []

    def kill_once(*_):
        killed.append(killed or cluster.kill_a_worker())

    with listening(kill_once):
        shared = pg.plan(planner, cases, scheduler=cluster.address)
    alone = pg.plan(planner, cases)
    assert killed and np.array_equal(shared["accepted"], alone["accepted"])
    assert np.abs((shared["best_effort"] - alone["best_effort"]) / TASK["control"]["max"]).max() < 1e-3


def test_help_loads_nothing_heavy():
    code = "import sys, pdeguard.cli; assert not {'torch', 'numpy', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
