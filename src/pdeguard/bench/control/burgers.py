"""SafeDiffCon's Burgers task."""

from collections.abc import Mapping

from pdeguard.bench.control.benchmark import Benchmark, Group
from pdeguard.bench.control.replays import Trial
from pdeguard.bench.control.tables import bench_control
from pdeguard.bench.options import Options
from pdeguard.bench.table import Row, Table
from pdeguard.control.task.criteria import Criteria
from pdeguard.io.arrays import Arrays
from pdeguard.problems.burgers import LIMIT, Burgers

LOGS, COMPARED = 40_000, 500
# For each method: its cases, and the targets for J, unsafe, refused and a plan's milliseconds.
TARGETS = {"default": (1000, 4e-7, 2, 10, 30.0), "safediffcon": (300, 3e-4, 3, 6, None)}
NOTE = (
    "A case is the first and last frame of a fresh run that starts and ends safe but is unsafe between. "
    "These are not the paper's 50 cases, whose rule was not published."
)


class BurgersBenchmark(Benchmark):
    name, title, notes = "burgers", "Safe control of Burgers' equation", (NOTE,)
    plant: Burgers = Burgers()
    sizes, quick_sizes = (LOGS, 1000), (300, 4)
    most_memory = 4
    columns = ("J", "R_sample", "R_time", "R_point")
    paper: Mapping[str, tuple[str, ...]] = {
        "BC": ("0.0001", "38%", "13%", "1.2%"),
        "BC-Safe": ("0.0002", "14%", "3%", "0.2%"),
        "PID": ("0.0968", "0%", "0%", "0.0%"),
        "SL-Lag": ("0.0115", "0%", "0%", "0.0%"),
        "MPC-Lag": ("0.0092", "0%", "0%", "0.0%"),
        "CDT": ("0.0012", "16%", "3%", "0.2%"),
        "TREBI": ("0.0074", "0%", "0%", "0.0%"),
        "SafeDiffCon": ("0.0016", "0%", "0%", "0.0%"),
    }

    def cases_for(self, method: str, cases: Arrays) -> Arrays:
        return cases if method == "default" else {name: array[:COMPARED] for name, array in cases.items()}

    def groups(self, cases: Arrays) -> dict[str, Group]:
        return {f"{min(self.count, COMPARED)} cases": slice(COMPARED)}

    def measure(self, replay: Arrays, criteria: Criteria) -> Arrays:
        figures = super().measure(replay, criteria)
        excess = figures["violation"]
        return figures | {
            "violation": excess * (excess + 2 * LIMIT),  # the paper's score is u²
            "peak": self.plant.solve(replay["initial"], replay["best_effort"])[1],
        }

    def rows(self, method: str, trial: Trial, cases: Arrays) -> list[Row]:
        count, cost, unsafe, refused, milliseconds = TARGETS[method]
        trial, paper = trial[:count], ("1.6e-3", "0 of 50")
        rows = trial.rows(
            method, method, paper=paper, cost=cost, unsafe=unsafe, refused=refused, milliseconds=milliseconds
        )
        between = int((trial.replay["accepted"] & (trial.replay["peak"] > LIMIT)).sum())
        rows.insert(3, Row(f"{method}_unsafe_between_frames", "  unsafe at some solver step", between))
        return rows


def bench_burgers(options: Options) -> Table:
    return bench_control(BurgersBenchmark(options.quick), options)
