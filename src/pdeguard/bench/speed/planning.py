"""How long plans take: alone, in a batch, and through the command line."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pdeguard.bench.control.replays import Trial, cost_and_safety
from pdeguard.bench.options import Options
from pdeguard.bench.series.feedback import prepare
from pdeguard.bench.table import Row
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays, joined, read_arrays, write_arrays
from pdeguard.problems.burgers import Burgers
from pdeguard.problems.tanks import Tanks
from pdeguard.workflows.control import train_planner

ALONE = 15  # cases


def rows(options: Options) -> list[Row]:
    return [*_of_a_field(options), *_of_few_values(options)]


def _of_a_field(options: Options) -> list[Row]:
    """A minute of training gives networks of the usual size, and so the usual time for a plan."""
    plant, (logs, count) = Burgers(), (200, 2) if options.quick else (20_000, 1000)
    cases = plant.cases(count, options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        model, asked, planned = (Path(scratch, name) for name in ("model", "cases.npz", "plans.npz"))
        planner = train_planner(
            joined(plant.logs(logs, options.seed)), plant.task(), model, **options.training(1)
        )
        write_arrays(asked, cases)
        command = ["control", "plan", model, asked, "-o", planned, "--device", options.device or "auto"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "pdeguard", *map(str, command)], capture_output=True, check=False
        )
        seconds, plans = time.perf_counter() - start, read_arrays(planned)
    plans["control"] = plans["best_effort"]
    cost, _ = cost_and_safety(planner, plans | plant.respond(plans))
    return [
        Row(
            "plan_command_ms",
            f"{count:,} Burgers plans by command, start-up included: ms each",
            1e3 * seconds / count,
            "82,000",
            ("≤", 15),
        ),
        Row("plan_command_J", "  their J by replay", cost.mean(), "1.6e-3", ("≤", 1e-5)),
        Row(
            "plan_batch_ms",
            "  the same from Python, ms each",
            1e3 * Trial.of(planner, plant, cases).seconds / count,
        ),
        Row("plan_alone_ms", "  one plan alone, ms", _alone(planner, cases), target=("≤", 100)),
    ]


def _of_few_values(options: Options) -> list[Row]:
    """One noisy series gives state-space models, and thousands of clean runs give networks."""
    series, case_set = prepare("heater", "moves", options.seed, ALONE)
    tanks = Tanks()
    runs = joined(tanks.logs(200 if options.quick else 3000, options.seed))
    plants = {
        "heater": (series, case_set.process.task(), case_set.cases()),
        "tanks": (runs, tanks.task(), tanks.cases(ALONE, options.seed)),
    }
    return [
        Row(
            f"plan_alone_{name}_ms",
            f"one plan alone for the {name}, ms",
            _alone(train_planner(logs, task, **options.training(1)), cases),
            target=("≤", 20),
        )
        for name, (logs, task, cases) in plants.items()
    ]


def _alone(planner: Planner, cases: Arrays) -> float:
    """The median milliseconds of the first cases, each in a call of its own."""
    seconds = []
    for i in range(min(len(cases["initial"]), ALONE)):
        start = time.perf_counter()
        planner.plan({name: array[[i]] for name, array in cases.items()})
        seconds.append(time.perf_counter() - start)
    return 1e3 * float(np.median(seconds))
