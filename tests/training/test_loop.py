import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toy_plants import TASK, furnace_logs, networks_only

import pdeguard as pg
from pdeguard.progress import listening
from pdeguard.training import budget, checkpoint
from pdeguard.training.budget import Budget
from pdeguard.training.loop import fit, seeded


def regression():
    x = torch.randn(200, 6) * torch.logspace(-2, 0, 6)
    return torch.nn.Linear(6, 4, bias=False), x, x @ torch.randn(6, 4)


def test_a_training_run_keeps_the_callers_clock():
    token = budget.clock.set(lambda: 7.0)
    with checkpoint.training_run(None, []):
        told = budget.now()
    budget.clock.reset(token)
    assert told == 7


def test_an_ill_conditioned_regression_reaches_least_squares():
    with seeded(0):
        model, x, y = regression()
        assert (
            fit(model, lambda _: (model(x) - y).square().mean(), Budget(steps=400), job="", rate=0.1) == 400
        )
    torch.testing.assert_close(model.weight.T, torch.linalg.lstsq(x, y).solution, atol=1e-2, rtol=0)


def test_a_deadline_ends_training():
    model, x, y = regression()
    token = budget.clock.set(itertools.count().__next__)  # a second passes at each look
    steps = fit(
        model, lambda _: (model(x) - y).square().mean(), Budget.of(1, None, default_minutes=9), job=""
    )
    budget.clock.reset(token)
    assert 55 <= steps <= 60


def test_divergence_fails_loudly():
    model, x, _ = regression()
    with pytest.raises(pg.TrainingError, match="The fit diverged at step"):
        fit(
            model,
            lambda done: model(x).sum() * (torch.nan if done > 0.2 else 1),
            Budget(steps=50),
            job="The fit",
        )


@pytest.mark.parametrize("killed_at", [3, 25, 58])
def test_interrupted_training_resumes_to_the_very_same_model(tmp_path, monkeypatch, killed_at):
    monkeypatch.setattr(checkpoint, "EVERY", 0.0)
    networks_only(monkeypatch)
    logs, steps = furnace_logs(200), []

    def train(folder, limit=None):
        def count(job, _):
            steps.extend([job] * job.startswith("Learning"))
            if len(steps) == limit:
                raise KeyboardInterrupt

        steps.clear()
        with listening(count):
            return pg.train_planner(logs, TASK, folder, steps=60, device="cpu").fingerprint, len(steps)

    whole, total = train(None)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "model", killed_at)
    assert train(tmp_path / "model") == (whole, total - killed_at)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_checkpoint_of_other_logs_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "EVERY", 0.0)
    networks_only(monkeypatch)

    def stop(job, _):
        if job == "Learning how runs look":
            raise KeyboardInterrupt

    with listening(stop), pytest.raises(KeyboardInterrupt):
        pg.train_planner(furnace_logs(200, seed=1), TASK, tmp_path / "model", steps=20, device="cpu")
    again, fresh = (
        pg.train_planner(furnace_logs(200), TASK, folder, steps=20, device="cpu")
        for folder in (tmp_path / "model", None)
    )
    assert again.fingerprint == fresh.fingerprint


def test_two_processes_under_torchrun_train_one_model(tmp_path, monkeypatch):
    networks_only(monkeypatch)
    (tmp_path / "job.py").write_text(
        f"import os, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
        "import pdeguard as pg, pytest, toy_plants as toy\n"
        "toy.networks_only(pytest.MonkeyPatch())\n"
        "planner = pg.train_planner(toy.furnace_logs(300), toy.TASK, 'model', steps=60, device='cpu')\n"
        "open('rank' + os.environ['RANK'], 'w').write(planner.fingerprint)\n"
    )
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    subprocess.run(
        [sys.executable, *launch, "--local-addr=127.0.0.1", "job.py"], cwd=tmp_path, check=True, timeout=300
    )
    saved, alone = (
        pg.load_planner(tmp_path / "model"),
        pg.train_planner(furnace_logs(300), TASK, steps=60, device="cpu"),
    )
    assert (tmp_path / "rank0").read_text() == (tmp_path / "rank1").read_text() == saved.fingerprint
    assert saved.fingerprint != alone.fingerprint and saved.account.error < 5 * alone.account.error
