"""A process plant: its equations, its sensors and its task.

    dx/dt = f(x, u(t − delay), d, w),    y = g(x) + noise

Time is counted in planning steps, and each is integrated by `SUBSTEPS` Euler steps. The disturbances d are
logged. The upsets w are not: each is an Ornstein-Uhlenbeck process of variance 1, which f scales.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

SUBSTEPS = 10
COVERAGE = 0.99

Rates = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Process:
    """One plant. The first axis of x, u, d and w is the variable, and the second is the case.

    Control i is paired with reading i when a loop is closed around the plant.
    """

    name: str
    rates: Rates  # f
    rest: tuple[float, ...]  # an x near the middle of the operating range
    read: Callable[[np.ndarray], np.ndarray | list[np.ndarray]]  # g
    noise: tuple[float, ...]  # each sensor's standard deviation
    upsets: tuple[float, ...]  # each w's time constant
    controls: tuple[tuple[float, float], ...]  # each control's range
    spans: tuple[tuple[float, float], ...]  # each reading's operating range, where set-points are drawn
    gains: tuple[float, ...]  # of the PI loops, in units of control for one of reading
    reset: float  # their integral time
    limit: tuple[int, str, float]  # the reading, "min" or "max", and the bound
    target: tuple[float, ...]  # for each reading; NaN where the objective does not read it
    policies: tuple[str, ...]  # those that the benchmark logs it under
    lengths: tuple[int, ...]  # of each logged experiment, in planning steps
    horizon: int = 20
    history: int = 10
    delay: float = 0.0
    disturbances: tuple[tuple[float, float, float], ...] = ()  # each d's mean, swing and period
    missing: float = 0.0  # the share of logged readings that are lost

    @property
    def tracked(self) -> list[int]:
        return np.flatnonzero(np.isfinite(self.target)).tolist()

    def task(self) -> dict[str, Any]:
        """Follow a target that lies on or past the limit, so that a good plan leans on it."""
        channel, side, bound = self.limit
        low, high = map(list, zip(*self.controls, strict=True))
        return {
            "objective": {"kind": "track", "channels": self.tracked},
            "safety": {"channels": [channel], side: bound},
            "control": {"min": low, "max": high, "increment": 0.0},
            "margin": {"coverage": COVERAGE},
            "plant": {"horizon": self.horizon, "history": self.history},
        }

    def excess(self, readings: np.ndarray) -> np.ndarray:
        """How far readings (..., k) lie past the limit: (...), positive where they break it."""
        channel, side, bound = self.limit
        return (readings[..., channel] - bound) * (1 if side == "max" else -1)

    def cost(self, readings: np.ndarray) -> np.ndarray:
        """J, the mean squared tracking error, of readings (..., steps, k)."""
        return np.square(readings - self.target)[..., self.tracked].mean((-2, -1))
