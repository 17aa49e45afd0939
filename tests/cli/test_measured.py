"""Each public plant record goes through the command line as it is, with a short task file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pdeguard.control.task.sections import Task
from pdeguard.io.plans import read_plans
from pdeguard.io.runs import read_logs

MEASURED = Path(__file__).parents[3] / "shared" / "measured"
pytestmark = pytest.mark.skipif(
    not MEASURED.is_dir(), reason="the plant records are not beside this checkout"
)

HORIZON, PAST, CASES = 12, 10, 3
HOUSE = 'state = "yTi"\ncontrol = "Thm"\ndisturbance = ["Ta", "Ps"]\ntime = "t"'
BOARD = 'time = "Time (sec)"\ninterval = 3\n'
HEATER = 'state = "T1"\ncontrol = "Q1"\ninterval = 3'
TABLES = {
    "cascaded_tanks.csv": 'state = "yEst"\ncontrol = "uEst"\ninterval = 4',
    "dryer.dat": "state = 1\ncontrol = 0",
    "dutch_house_1.csv": HOUSE,
    "dutch_house_3.csv": HOUSE,
    "tclab_mimo_a.txt": BOARD
    + 'state = ["Temperature 1 (degC)", "Temperature 2 (degC)"]\ncontrol = ["Heater 1 (%)", "Heater 2 (%)"]',
    "tclab_mimo_b.txt": BOARD
    + 'state = ["Temperature 1", "Temperature 2"]\ncontrol = ["Heater 1", "Heater 2"]',
    "tclab_sine2.csv": HEATER,
    "tclab_sine5.csv": HEATER,
    "tclab_step.csv": HEATER,
}
# The record to train on, its limit, and the one to validate on.
RECORDS = [
    ("cascaded_tanks.csv", "max = 9.5", "cascaded_tanks.csv"),
    ("dryer.dat", "max = 6.5", "dryer.dat"),
    ("dutch_house_1.csv", "min = 12", "dutch_house_3.csv"),
    ("dutch_house_3.csv", "min = 14", "dutch_house_1.csv"),
    ("tclab_mimo_a.txt", "max = 60", "tclab_mimo_b.txt"),
    ("tclab_mimo_b.txt", "max = 60", "tclab_mimo_a.txt"),
    ("tclab_sine2.csv", "max = 60", "tclab_sine5.csv"),
    ("tclab_sine5.csv", "max = 70", "tclab_step.csv"),
]


def write_task(path, limit, table):
    path.write_text(
        f'[objective]\nkind = "final"\n[safety]\n{limit}\n[plant]\nhorizon = {HORIZON}\n[table]\n{table}\n'
    )
    return path


def write_cases(path, record, columns):
    """A table of cases cut from the record, each with its history, its logged control and where that led."""
    logs = read_logs(record, columns)
    series = {role: max(logs[role], key=len)[:: logs.get("substeps", 1)] for role in columns.signals()}
    steps, cases = np.arange(-PAST, HORIZON + 1), []
    for now in np.linspace(PAST, len(series["control"]) - HORIZON - 1, CASES).astype(int):
        case = {"case": now, "step": steps}
        for role, names in columns.signals().items():
            for name, values in zip(names, series[role][now + steps].T, strict=True):
                case[name] = np.where(steps <= (0 if role == "state" else HORIZON - 1), values, np.nan)
                case |= {f"target_{name}": values[-1]} if role == "state" else {}
        cases.append(pd.DataFrame(case))
    pd.concat(cases).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(("name", "limit", "later"), RECORDS, ids=[record[0] for record in RECORDS])
def test_train_validate_plan_and_predict(name, limit, later, cli, tmp_path):
    task, model = write_task(tmp_path / "task.toml", limit, TABLES[name]), tmp_path / "model"
    trained = cli("control", "train", MEASURED / name, "--task", task, "--steps", 5, "-o", model)
    assert trained.status == 0, trained.err

    other = write_task(tmp_path / "later.toml", limit, TABLES[later].replace("Est", "Val"))
    validated = cli("control", "validate", model, MEASURED / later, "--task", other, "--json")
    assert validated.status == 0, validated.err
    figures = json.loads(validated.out)
    assert 0 < figures["error"] < 2 * figures["hold_error"]
    assert figures["seen"] == (name == "dryer.dat")

    columns = Task.of(task).table
    cases = write_cases(tmp_path / "cases.csv", MEASURED / name, columns)
    planned = cli("control", "plan", model, cases, "-o", tmp_path / "plans.csv")
    plans = read_plans(tmp_path / "plans.csv", columns)
    assert planned.status == (0 if plans["accepted"].all() else 3), planned.err
    assert plans["accepted"].any(), planned.out
    assert np.isfinite(plans["control"][plans["accepted"]]).all()

    assert cli("control", "predict", model, cases, "-o", tmp_path / "prediction.csv").status == 0
    prediction = read_plans(tmp_path / "prediction.csv", columns)
    lower, predicted, upper = (prediction[f"{edge}_state"][:, 1:] for edge in ("lower", "predicted", "upper"))
    assert predicted.shape[:2] == (CASES, HORIZON) and ((lower < predicted) & (predicted < upper)).all()


def test_a_record_whose_control_never_moves_gives_no_planner(cli, tmp_path):
    task = write_task(tmp_path / "task.toml", "max = 60", HEATER)
    result = cli(
        "control",
        "train",
        MEASURED / "tclab_step.csv",
        "--task",
        task,
        "--steps",
        5,
        "-o",
        tmp_path / "model",
    )
    assert result.status == 2 and "control never changes" in result.err
