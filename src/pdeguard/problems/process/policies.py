"""What sets a plant's controls while it is logged."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from pdeguard.problems.process.process import SUBSTEPS, Process

DITHER, DITHER_HOLD = 0.15, 3  # a share of the control's range, and the mean steps between its changes
HYSTERESIS = 0.08  # of a reading's span, on each side of the set-point
LATENESS, ATTENTION, NOTCHES = 2, 0.3, 20  # an operator's delay in steps, chance to act, and dial


@dataclass(frozen=True)
class LoggingPolicy:
    """A way to run a plant. Those that are `excited` also move the control for reasons of their own."""

    law: str  # "random", "pi", "relay" or "operator"
    moves: bool = False  # whether the set-point does
    dither: bool = False
    substeps: int = 1  # decisions, and logged rows, in one planning step
    tuning: float = 1.0  # a factor on the plant's PI gains

    @property
    def excited(self) -> bool:
        return self.law == "random" or self.moves or self.dither


POLICIES = {
    "open": LoggingPolicy("random"),
    "dither": LoggingPolicy("pi", dither=True),
    "moves": LoggingPolicy("pi", moves=True),
    "steady": LoggingPolicy("pi"),
    "onoff": LoggingPolicy("relay"),
    "operator": LoggingPolicy("operator", moves=True, tuning=0.5),
    "fast": LoggingPolicy("pi", moves=True, substeps=SUBSTEPS, tuning=3.0),
}


class Regulator:
    """A policy at work on `count` copies of a plant."""

    def __init__(
        self, policy: LoggingPolicy, process: Process, count: int, random: np.random.Generator
    ) -> None:
        self.policy, self.process, self.random = policy, process, random
        self.low: np.ndarray = np.array([low for low, _ in process.controls], float)
        self.high: np.ndarray = np.array([high for _, high in process.controls], float)
        self.spans = np.transpose(process.spans[: len(self.low)])
        self.gains = policy.tuning * np.array(process.gains)
        self.control = self.integral = np.tile((self.low + self.high) / 2, (count, 1))
        self.setpoint = np.tile(self.spans.mean(0), (count, 1))
        self.dither = np.zeros_like(self.control)
        self.errors: deque[np.ndarray] = deque(maxlen=1 + LATENESS * (policy.law == "operator"))

    def __call__(self, readings: np.ndarray) -> np.ndarray:
        """The next control (count, m), from the present readings (count, k)."""
        policy, low, high, horizon = self.policy, self.low, self.high, self.process.horizon
        if policy.moves:
            self.setpoint = self._redrawn(self.setpoint, self.spans[0], self.spans[1], hold=1.5 * horizon)
        if policy.dither:
            self.dither = self._redrawn(self.dither, low - high, high - low, hold=DITHER_HOLD)
        self.errors.append(self.setpoint - readings[:, : len(low)])
        error = self.errors[0]
        if policy.law == "random":
            self.control = self._redrawn(self.control, low, high, hold=horizon / 2)
        elif policy.law == "relay":
            outside = abs(error) > HYSTERESIS * np.ptp(self.spans, axis=0)
            on = np.where(outside, self.gains * error > 0, self.control == high)
            self.control = np.where(on, high, low)
        elif policy.law == "operator":
            notch = (high - low) / NOTCHES
            dialled = low + notch * np.round((self._pi(error) - low) / notch)
            self.control = np.where(self.random.random(error.shape) < ATTENTION, dialled, self.control)
        else:
            self.control = self._pi(error)
        return self.control

    def _pi(self, error: np.ndarray) -> np.ndarray:
        gained = self.gains * error / (self.process.reset * self.policy.substeps)
        self.integral = (self.integral + gained).clip(self.low, self.high)
        return (self.integral + self.gains * error + DITHER * self.dither).clip(self.low, self.high)

    def _redrawn(self, values: np.ndarray, low: np.ndarray, high: np.ndarray, hold: float) -> np.ndarray:
        """Each value is drawn afresh once in `hold` planning steps, on average."""
        chance, share = self.random.random((2, *values.shape))
        return np.where(chance * hold * self.policy.substeps < 1, low + share * (high - low), values)
