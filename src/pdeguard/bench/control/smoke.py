"""SafeDiffCon's smoke task."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pdeguard.bench.control.benchmark import Benchmark, Group
from pdeguard.bench.control.replays import Trial
from pdeguard.bench.control.tables import bench_control
from pdeguard.bench.options import Options
from pdeguard.bench.plots.smoke import puffs
from pdeguard.bench.table import Row, Table
from pdeguard.control.planner import Planner
from pdeguard.control.task.criteria import Criteria
from pdeguard.io.arrays import Arrays
from pdeguard.problems.smoke import LIMIT, Smoke, on_the_left
from pdeguard.report.page import Section

TARGETS: dict[str, dict[str, Any]] = {
    "default": {"cost": -0.985, "unsafe": 0, "refused": 4, "milliseconds": 500},
    "safediffcon": {"cost": -0.3548},
}


class SmokeBenchmark(Benchmark):
    name, title = "smoke", "Safe control of smoke in a room"
    notes = (
        "The starts are those of fresh kept episodes, and not the paper's 50, whose rule was not published. "
        "Only 117 starts exist, so they recur, and the logs hold them too.",
        "J is minus the share of the smoke in the target bucket. A puff starts with a mass of 100, and "
        "losing or creating smoke can flatter J.",
    )
    plant = Smoke()
    sizes, quick_sizes = (2500, 200), (69, 2)
    most_memory = 6
    columns = ("J", "SVM", "R_sample")
    paper: Mapping[str, tuple[str, ...]] = {
        "BC": ("-0.7104", "0.7156", "88%"),
        "BC-Safe": ("-0.2520", "0.0330", "8%"),
        "CDT": ("-0.7025", "0.2519", "30%"),
        "TREBI": ("-0.7019", "0.0808", "18%"),
        "SafeDiffCon": ("-0.3548", "0.0000", "0%"),
    }
    suffix, validation, batch = ".h5", 32, 64

    def groups(self, cases: Arrays) -> dict[str, Group]:
        sides = {f"the {side.sum()} starts on the {name}": side for name, side in _sides(cases).items()}
        return {f"{self.count} starts": slice(None), **sides}

    def measure(self, replay: Arrays, criteria: Criteria) -> Arrays:
        return super().measure(replay, criteria) | {"mass": replay["mass"]}

    def rows(self, method: str, trial: Trial, cases: Arrays) -> list[Row]:
        rows = trial.rows(method, method, paper=("-0.355", "0 of 50"), **TARGETS[method])
        ours = method == "default"
        for name, side in _sides(cases).items():
            part, key = trial[side], f"{method}_{name}"
            most = ("≤", -0.9) if ours and name == "left" else None
            mass = float(np.median(part.replay["mass"]))
            rows += [
                Row(
                    f"{key}_J", f"  J on the {side.sum()} starts on the {name}", part.cost.mean(), target=most
                ),
                Row(f"{key}_unsafe", "    accepted and unsafe", part.unsafe),
                Row(f"{key}_refused", "    refused", part.refused),
                Row(f"{key}_mass", "    median mass at the end", mass, target=("≥", 85) if ours else None),
            ]
            if ours:
                rows.append(Row(f"{key}_mass_most", "    the same", mass, target=("≤", 115)))
        return rows

    def simulator_rows(self, logs: Mapping[str, Any]) -> list[Row]:
        seconds = self.simulator_seconds(logs, 64)
        return [Row("simulator_seconds", "simulating one run in a batch, s", seconds, "40", ("≤", 0.1))]

    def sections(self, planner: Planner, logs: Mapping[str, Any]) -> list[Section]:
        g, h = logs["output"][:, -1].T
        shown = int((g * h).argmax())
        state, output = logs["state"][shown], logs["output"][shown]
        replay = Trial.of(planner, self.plant, {"initial": state[:1]}).replay
        ours = "Our plan, replayed" if replay["accepted"][0] else "Our best effort (refused), replayed"
        animation = puffs(
            {"Logged control": (state, output), ours: (replay["state"][0], replay["output"][0])}
        )
        story = (
            f"The smoke must reach the target, and at most {LIMIT:.0%} of it may pass through the hazard. "
            "The planner knows the room from logs alone."
        )
        caption = "A logged run that reached the target through the hazard, and our plan from the same start."
        return [Section("A plan beside a logged run", [story], [(animation, caption)])]


def _sides(cases: Arrays) -> dict[str, np.ndarray]:
    left = on_the_left(cases["initial"])
    return {name: side for name, side in (("left", left), ("right", ~left)) if side.any()}


def bench_smoke(options: Options) -> Table:
    return bench_control(SmokeBenchmark(options.quick), options)
