"""Models that were saved in released formats still open, and still work."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from toy_plants import LIMIT, furnace_cases, furnace_logs, replayed

import pdeguard as pg

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["control-1", "control-2", "control-3"])
def test_a_planner_plans_safely(name):
    planner, cases = pg.load_planner(STORED / name), furnace_cases(6)
    replay = replayed(planner.plan(cases))
    assert replay["state"].max() <= LIMIT and np.abs(replay["state"][:, -1] - cases["target"]).mean() < 1
    assert pg.calibrate(planner, coverage=0.8).account.relative_error < 0.02
    assert planner.validate(furnace_logs(50, seed=7)).error < 0.5


def test_a_planner_of_format_1_gets_the_new_margin_and_keeps_its_audits(tmp_path):
    planner, cases = pg.load_planner(STORED / "control-1"), furnace_cases(6)
    cases["target"] += 30
    plans = planner.plan(cases)
    assert (plans["margin"] > 0.05).all()  # pdeguard 0.1.0 gave at most 0.04
    assert [audit["certificate"]["runs"] for audit in planner.ledger.audits] == [4]
    assert planner.certificate() is None and "estimate" in planner.assurance()

    shutil.copytree(STORED / "control-1", tmp_path / "model")
    assert pg.certify(tmp_path / "model", replayed(plans)).audit == 2
    again = pg.load_planner(tmp_path / "model")
    assert again.certificate().unsafe == 0 and again.fingerprint == planner.fingerprint


def test_a_field_model_of_format_1():
    contexts = pg.simulate("stefan", 20)
    error = pg.predict_field(STORED / "field-1", contexts)["prior_mean"] - contexts["truth"]
    assert (error**2).mean() < 5e-3
