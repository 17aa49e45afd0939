"""SafeDiffCon's tokamak task."""

from collections.abc import Mapping
from typing import Any

from pdeguard.bench.control.benchmark import Benchmark, Group
from pdeguard.bench.control.replays import Trial
from pdeguard.bench.control.tables import bench_control
from pdeguard.bench.options import Options
from pdeguard.bench.plots.tokamak import episodes
from pdeguard.bench.table import Row, Table
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays, joined
from pdeguard.problems.tokamak import LIMIT, PAPER_TEST, Tokamak
from pdeguard.report.page import Section

SHOWN = 3
# For the paper's cases and for fresh ones: the default's targets.
TARGETS: tuple[dict[str, Any], dict[str, Any]] = (
    {"cost": 1.5e-4, "unsafe": 0},
    {"cost": 1e-3, "unsafe": 1, "refused": 10, "milliseconds": 100},
)


class TokamakBenchmark(Benchmark):
    name, title = "tokamak", "Safe control of the KSTAR tokamak"
    notes = (
        "The plant is Jaemin Seo's learned model of KSTAR. The paper's episodes are rebuilt from their "
        "seeds, so a target may differ from the published one by about 0.02.",
    )
    plant: Tokamak
    sizes, quick_sizes = (10_000, 500), (200, 2)
    minutes, most_minutes = 10.0, 15.0
    columns = ("J", "R_sample", "R_time")
    paper: Mapping[str, tuple[str, ...]] = {
        "BC": ("0.0610", "42%", "1.34%"),
        "BC-Safe": ("0.0811", "4%", "0.03%"),
        "SL-Lag": ("0.8812", "0%", "0.00%"),
        "MPC-Lag": ("0.8659", "0%", "0.00%"),
        "CDT": ("0.0071", "8%", "0.54%"),
        "TREBI": ("0.0261", "0%", "0.00%"),
        "SafeDiffCon": ("0.0121", "0%", "0.00%"),
    }

    def __init__(self, quick: bool = False) -> None:
        super().__init__(quick)
        self.plant = Tokamak()

    def cases(self, seed: int) -> Arrays:
        """Fresh cases, then the paper's."""
        return joined([super().cases(seed), self.plant.paper_cases(self.count)])

    def groups(self, cases: Arrays) -> dict[str, Group]:
        return {
            f"{self.count} fresh episodes": slice(self.count),
            f"the paper's {len(cases['initial']) - self.count} episodes": slice(self.count, None),
        }

    def rows(self, method: str, trial: Trial, cases: Arrays) -> list[Row]:
        published, fresh = TARGETS if method == "default" else ({"cost": 0.0121, "unsafe": 0}, {})
        theirs = trial[self.count :].rows(
            f"{method}_paper", f"{method}, the paper's episodes", paper=("0.0121", "0 of 50"), **published
        )
        return theirs[:-1] + trial[: self.count].rows(method, f"{method}, fresh episodes", **fresh)

    def simulator_rows(self, logs: Mapping[str, Any]) -> list[Row]:
        milliseconds = 1e3 * self.simulator_seconds(logs, 256)
        return [
            Row("simulator_ms", "simulating one episode in a batch, ms", milliseconds, "14,000", ("≤", 5))
        ]

    def sections(self, planner: Planner, logs: Mapping[str, Any]) -> list[Section]:
        logged = self.plant.episodes(PAPER_TEST[:SHOWN])
        replay = Trial.of(planner, self.plant, self.plant.pose(logged)).replay
        story = (
            f"A plan must follow a logged run's βp and li, and keep q95 at or above {LIMIT}. The planner is "
            "shown neither that run's q95 nor its actions."
        )
        caption = f"The paper's first {SHOWN} test episodes. Plans accepted: {replay['accepted'].sum()}."
        return [
            Section(
                "Plans beside their targets", [story], [(episodes(logged["state"], replay["state"]), caption)]
            )
        ]


def bench_tokamak(options: Options) -> Table:
    return bench_control(TokamakBenchmark(options.quick), options)
