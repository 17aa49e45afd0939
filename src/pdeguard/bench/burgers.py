"""SafeDiffCon's Burgers task, with our default planner and with the paper's method alone."""

import time
from typing import Any

import numpy as np

from pdeguard.bench.replays import Trial
from pdeguard.bench.table import Row, Table, peak_memory
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays
from pdeguard.problems.burgers import LIMIT, Burgers
from pdeguard.problems.plant import joined
from pdeguard.workflows.control import train_planner

LOGS = 40_000
PAPER = ("1.6e-3", "0 of 50")
# For each method: its cases, and the targets for J, unsafe, refused, a plan's milliseconds and training minutes.
TARGETS = {"default": (1000, 1e-5, 2, 10, 30.0, 10), "safediffcon": (300, 3e-4, 3, 6, None, 15)}
NOTES = [
    "Every figure comes from the simulator's response. J counts a refused case by its best effort.",
    "A case is the first and last frame of a fresh run that starts and ends safe but is unsafe between. "
    "These are not the paper's 50 cases, whose rule was not published.",
]


def bench_burgers(*, seed: int = 0, **training: Any) -> Table:
    """Train each method on its default budget, and replay its plans."""
    plant, rows = Burgers(), []
    logs, cases = joined(plant.logs(LOGS, seed)), plant.cases(1000, seed)
    for method, (count, *_, minutes) in TARGETS.items():
        start = time.monotonic()
        planner = train_planner(logs, plant.task(), method=method, seed=seed, **training)
        taken = (time.monotonic() - start) / 60
        rows += score_burgers(planner, {name: array[:count] for name, array in cases.items()}, method)[0]
        rows.append(Row(f"{method}_training_minutes", "  training, minutes", taken, "87,000", ("≤", minutes)))
    return Table("Safe control of Burgers' equation", rows + peak_memory(4), NOTES)


def score_burgers(planner: Planner, cases: Arrays, method: str = "default") -> tuple[list[Row], Trial]:
    plant = Burgers()
    trial = Trial.of(planner, plant, cases)
    _, cost, unsafe, refused, milliseconds, _ = TARGETS[method]
    rows = trial.rows(
        method, method, paper=PAPER, cost=cost, unsafe=unsafe, refused=refused, milliseconds=milliseconds
    )
    accepted = trial[trial.replay["accepted"]].replay
    _, peak = plant.solve(accepted["initial"], accepted["control"])
    between = Row(
        f"{method}_unsafe_between_frames", "  unsafe at some solver step", int(np.sum(peak > LIMIT))
    )
    return [*rows[:3], between, *rows[3:]], trial
