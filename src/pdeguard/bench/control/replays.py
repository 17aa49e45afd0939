"""Judge a planner by replaying its plans in the true simulator."""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from pdeguard.baselines.baseline import Baseline
from pdeguard.bench.table import Row, Target
from pdeguard.conformal.failure import failure_bound
from pdeguard.control.data.cases import Cases
from pdeguard.control.data.runs import Runs
from pdeguard.control.planner import Planner
from pdeguard.io.arrays import Arrays, joined
from pdeguard.problems.plant import Plant


@dataclass(frozen=True)
class Trial:
    """Plans and what the plant made of them. A refused case is replayed, and costed, by its best effort."""

    replay: Arrays
    cost: np.ndarray
    safe: np.ndarray
    seconds: float  # of planning

    @classmethod
    def of(cls, planner: Planner, plant: Plant, cases: Arrays) -> "Trial":
        start = time.perf_counter()
        plans = planner.plan(cases)
        seconds = time.perf_counter() - start
        replay = plans | plant.respond(plans | {"control": plans["best_effort"]})
        return cls(replay, *cost_and_safety(planner, replay | {"control": plans["best_effort"]}), seconds)

    @classmethod
    def join(cls, parts: list["Trial"]) -> "Trial":
        return cls.restore(joined(part.parts() for part in parts))

    def parts(self) -> Arrays:
        """The arrays that `restore` takes, each with a value for every case."""
        seconds = np.full(len(self.cost), self.seconds / len(self.cost))
        return self.replay | {"cost": self.cost, "safe": self.safe, "seconds": seconds}

    @classmethod
    def restore(cls, arrays: Arrays) -> "Trial":
        replay = dict(arrays)
        cost, safe, seconds = (replay.pop(name) for name in ("cost", "safe", "seconds"))
        return cls(replay, cost, safe, float(seconds.sum()))

    def __getitem__(self, rows: np.ndarray | slice) -> "Trial":
        replay = {name: array[rows] for name, array in self.replay.items()}
        return Trial(
            replay, self.cost[rows], self.safe[rows], self.seconds * len(self.cost[rows]) / len(self.cost)
        )

    @property
    def accepted(self) -> int:
        return int(self.replay["accepted"].sum())

    @property
    def unsafe(self) -> int:
        return int((self.replay["accepted"] & ~self.safe).sum())

    @property
    def refused(self) -> int:
        return len(self.cost) - self.accepted

    def rows(
        self,
        key: str,
        title: str,
        *,
        paper: tuple[str, str] = ("", ""),
        cost: float | None = None,
        unsafe: float | None = None,
        refused: float | None = None,
        milliseconds: float | None = None,
    ) -> list[Row]:
        """The usual figures, with an upper target for each that is given."""

        def most(value: float | None) -> Target | None:
            return None if value is None else ("≤", value)

        return [
            Row(
                f"{key}_J", f"{title}: J on {len(self.cost):,} cases", self.cost.mean(), paper[0], most(cost)
            ),
            Row(f"{key}_unsafe", "  accepted and unsafe", self.unsafe, paper[1], most(unsafe)),
            Row(
                f"{key}_unsafe_bound",
                "  95% upper bound on their share",
                failure_bound(self.unsafe, self.accepted),
            ),
            Row(f"{key}_refused", "  refused", self.refused, target=most(refused)),
            Row(
                f"{key}_plan_ms",
                "  one plan in a batch, ms",
                1e3 * self.seconds / len(self.cost),
                target=most(milliseconds),
            ),
        ]


def cost_and_safety(method: Planner | Baseline, replay: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """J of each true run, and whether it kept every limit."""
    criteria = method.model.criteria
    runs = replace(Runs.of(replay).map(torch.Tensor.double), target=Cases.of(replay, criteria).target)
    return criteria.cost(runs).numpy(), criteria.safe(runs).numpy()
