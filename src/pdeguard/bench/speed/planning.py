"""How long plans take: alone, in a batch, and through the command line."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pdeguard.bench.control.replays import Trial, cost_and_safety
from pdeguard.bench.options import Options
from pdeguard.bench.table import Row
from pdeguard.io.arrays import joined, read_arrays, write_arrays
from pdeguard.problems.burgers import Burgers
from pdeguard.workflows.control import train_planner


def rows(options: Options) -> list[Row]:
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
    alone = [
        Trial.of(planner, plant, {name: array[[i]] for name, array in cases.items()})
        for i in range(min(count, 9))
    ]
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
        Row(
            "plan_alone_ms",
            "  one plan alone, ms",
            1e3 * np.median([trial.seconds for trial in alone]),
            target=("≤", 100),
        ),
    ]
