"""A process plant in closed loop. It has no oracle, since its upsets are random."""

import numpy as np

from pdeguard.bench.loops.environment import Environment, Scenario
from pdeguard.problems.process.operation import Operation
from pdeguard.problems.process.process import Process

NEAR = 0.1  # how far inside the limit the second target lies, as a share of the reading's span
UPSET = 0.05  # the unmeasured step on the first control, as a share of its range


class ProcessLoop(Environment):
    """From the middle of the range to a target near the limit. Logged disturbances stay at their means."""

    def __init__(self, process: Process) -> None:
        channel, side, bound = process.limit
        self.process, horizon = process, process.horizon
        self.scenario = Scenario(
            readings=len(process.noise),
            controls=process.controls,
            tracked=tuple(process.tracked),
            watched=(channel,),
            limits=(-np.inf, bound) if side == "max" else (bound, np.inf),
            horizon=horizon,
            history=process.history,
            steps=5 * horizon,
            change=horizon,
            disturbed=3 * horizon,
            hold=horizon / 3,
        )
        super().__init__()
        self.idle = self.scenario.ranges.mean(0)
        self.targets = np.array([np.mean(process.spans, 1), process.target])
        self.targets[1, channel] = bound - NEAR * np.ptp(process.spans[channel]) * (
            1 if side == "max" else -1
        )

    def start(self, logging: bool) -> None:
        random, (low, high) = self.np_random, self.scenario.ranges
        self.plant = Operation(self.process, 1, random)
        self.upset = UPSET * (high[0] - low[0]) * random.choice([-1, 1])
        lead_in = random.uniform(low, high, len(low)) if logging else self.idle
        for _ in range(self.process.horizon // 2):
            self.advance(lead_in, 0.0)

    def advance(self, control: np.ndarray, upset: float) -> None:
        means = [mean for mean, _, _ in self.process.disturbances]
        self.plant.advance(control + upset * np.eye(1, len(control)), np.array([means]))

    def truth(self) -> np.ndarray:
        return self.plant.truth()[0]

    def measure(self) -> np.ndarray:
        return self.plant.measure()[0]
