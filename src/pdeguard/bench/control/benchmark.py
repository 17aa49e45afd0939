"""One of SafeDiffCon's three tasks: its data, its published table, and what is measured of each case."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pdeguard.bench.control.replays import Trial
from pdeguard.bench.table import Row
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs
from pdeguard.control.planner import Planner
from pdeguard.control.task.criteria import Criteria
from pdeguard.io.arrays import Arrays
from pdeguard.problems.plant import Plant
from pdeguard.report.page import Section

Group = np.ndarray | slice


class Benchmark(ABC):
    name: str
    title: str
    notes: tuple[str, ...]
    plant: Plant
    sizes: tuple[int, int]  # the numbers of logs and of fresh cases
    quick_sizes: tuple[int, int]
    minutes = 4.0  # of training, for each planner
    most_minutes = 10.0  # the target for that
    most_memory: float | None = None
    columns: tuple[str, ...]  # of the paper's table
    paper: Mapping[str, tuple[str, ...]]  # its figures by method
    suffix = ".npz"  # of the file of logs
    validation = 64  # cases on which a baseline's settings are chosen
    batch = 1000  # cases that are planned and replayed together

    def __init__(self, quick: bool = False) -> None:
        self.quick = quick
        self.logs, self.count = self.quick_sizes if quick else self.sizes

    def published(self, method: str) -> dict[str, str]:
        """The paper's figures for a method by column, or none."""
        return dict(zip(self.columns, self.paper.get(method, ()), strict=False))

    def cases(self, seed: int) -> Arrays:
        return self.plant.cases(self.count, seed)

    def cases_for(self, method: str, cases: Arrays) -> Arrays:
        """The first cases, or all, on which this method is tried."""
        return cases

    @abstractmethod
    def groups(self, cases: Arrays) -> dict[str, Group]:
        """The cases on which methods are compared, by description. The first group is the main one."""

    @abstractmethod
    def rows(self, method: str, trial: Trial, cases: Arrays) -> list[Row]:
        """A planner's figures beside their targets."""

    def simulator_rows(self, logs: Mapping[str, Any]) -> list[Row]:
        return []

    def sections(self, planner: Planner, logs: Mapping[str, Any]) -> list[Section]:
        """Pictures of the planner at work."""
        return []

    def measure(self, replay: Arrays, criteria: Criteria) -> Arrays:
        """For each case: the shares of its frames and of its values that are unsafe, and max(s − s₀, 0)."""
        runs = Runs.of(replay | {"control": replay["best_effort"]})
        excess = torch.stack([side.excess(runs, first=0) for side in criteria.sides]).amax(0)
        broken = ~(excess <= 0)
        return {
            "accepted": replay["accepted"],
            "frames": broken.any(2).double().mean(1).numpy(),
            "points": broken.double().mean((1, 2)).numpy(),
            "violation": excess.amax((1, 2)).relu().numpy(),
        }

    def trial(self, cases: Arrays, criteria: Criteria, attempt: Callable[[Arrays], Trial]) -> Trial:
        """What `measure` keeps of the attempts at all cases. One that recurs is attempted once."""
        _, first, copies = np.unique(
            Cases.of(cases, criteria).digests(criteria), return_index=True, return_inverse=True
        )
        parts = []
        for start in range(0, len(first), self.batch):
            whole = attempt({name: array[first[start : start + self.batch]] for name, array in cases.items()})
            parts.append(Trial(self.measure(whole.replay, criteria), whole.cost, whole.safe, whole.seconds))
        return Trial.join(parts)[copies]

    def simulator_seconds(self, logs: Mapping[str, Any], count: int) -> float:
        """For one run in a batch, once the simulator is loaded and compiled."""
        count = 1 if self.quick else count
        initial, control = logs["state"][:count, 0], logs["control"][:count]
        self.plant.respond({"initial": initial[:1], "control": control[:1, :1]})
        start = time.perf_counter()
        self.plant.respond({"initial": initial, "control": control})
        return (time.perf_counter() - start) / count
