"""Models that were saved in released formats still open, and still work."""

from pathlib import Path

import numpy as np
from toy_plants import LIMIT, furnace_cases, replayed

import pdeguard as pg

STORED = Path(__file__).parent / "stored"


def test_a_planner_of_format_1():
    planner, cases = pg.load_planner(STORED / "control-1"), furnace_cases(6)
    replay = replayed(planner.plan(cases))
    assert replay["state"].max() <= LIMIT and np.abs(replay["state"][:, -1] - cases["target"]).mean() < 1
    assert [audit["certificate"]["runs"] for audit in planner.ledger.audits] == [4]
    assert planner.identity(0) == "6301f2fc3417"  # as under 0.1.0, so its certificates hold
    assert pg.calibrate(planner, coverage=0.8).account.relative_error < 0.02


def test_a_planner_of_format_1_keeps_its_fingerprint_and_its_margin_until_it_is_calibrated(tmp_path):
    pg.load_planner(STORED / "control-1").save(tmp_path / "again")
    planner, cases = pg.load_planner(tmp_path / "again"), furnace_cases(6)
    cases["target"] += 30
    assert planner.fingerprint.startswith("725c8ef4afaf473f")
    margins = planner.plan(cases)["margin"]  # as pdeguard 0.1.0 gave them:
    np.testing.assert_allclose(margins, [0.0368, 0.0387, 0.0332, 0.0383, 0.0397, 0.0349], rtol=0.1)
    calibrated = pg.calibrate(planner)
    assert (calibrated.plan(cases)["margin"] > 1.5 * margins).all()
    assert "0.1.0" in planner.assurance(seed=1) and "0.1.0" not in calibrated.assurance()


def test_a_planner_of_format_2():
    planner, cases = pg.load_planner(STORED / "control-2"), furnace_cases(6)
    replay = replayed(planner.plan(cases))
    assert replay["state"].max() <= LIMIT and np.abs(replay["state"][:, -1] - cases["target"]).mean() < 1
    assert planner.judge.reserves[0].shape == (3,)


def test_a_field_model_of_format_1():
    contexts = pg.simulate("stefan", 20)
    error = pg.predict_field(STORED / "field-1", contexts)["prior_mean"] - contexts["truth"]
    assert (error**2).mean() < 5e-3
