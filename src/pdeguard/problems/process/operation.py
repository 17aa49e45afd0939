"""Many copies of a process plant, running side by side."""

import copy
from typing import Self

import numpy as np
from scipy.signal import lfilter

from pdeguard.problems.process.process import SUBSTEPS, Process


class Operation:
    """All that is hidden in `count` copies of a plant: states, upsets, and the controls still in transit."""

    def __init__(self, process: Process, count: int, random: np.random.Generator) -> None:
        self.process, self.random = process, random
        self.x = np.outer(process.rest, np.ones(count))
        self.w = random.normal(size=(len(process.upsets), count))
        middle = np.outer(np.mean(process.controls, 1), np.ones(count))
        self.in_transit = [middle] * round(process.delay * SUBSTEPS)
        self._kept = np.exp(-1 / (SUBSTEPS * np.array(process.upsets)))[:, None]
        self._fresh = np.sqrt(1 - self._kept**2)

    def truth(self) -> np.ndarray:
        """What perfect sensors would read now: (count, k)."""
        return np.array(self.process.read(self.x)).T

    def measure(self) -> np.ndarray:
        """What the sensors read now: (count, k)."""
        truth = self.truth()
        return truth + self.random.normal(size=truth.shape) * self.process.noise

    def advance(self, control: np.ndarray, disturbance: np.ndarray, substeps: int = SUBSTEPS) -> None:
        """Hold a control (count, m) and a disturbance (count, n) for so many substeps."""
        control, disturbance = control.T.copy(), disturbance.T
        for kick in self._fresh * self.random.normal(size=(substeps, *self.w.shape)):
            self.in_transit.append(control)
            rates = self.process.rates(self.x, self.in_transit.pop(0), disturbance, self.w)
            self.x = self.x + np.array(rates) / SUBSTEPS
            self.w = self._kept * self.w + kick

    def branch(self, copies: np.ndarray, random: np.random.Generator) -> Self:
        """The copies with these indices, which may repeat, going on with fresh noise."""
        other = copy.copy(self)
        other.random, other.x, other.w = random, self.x[:, copies], self.w[:, copies]
        other.in_transit = [control[:, copies] for control in self.in_transit]
        return other


def disturbances(process: Process, count: int, steps: int, random: np.random.Generator) -> np.ndarray:
    """Logged disturbances (count, steps, n): a cycle, and a wander that is half as large."""
    values = np.empty((count, steps, len(process.disturbances)))
    for i, (mean, swing, period) in enumerate(process.disturbances):
        cycle = np.sin(2 * np.pi * (np.arange(steps) / period + random.random((count, 1))))
        kept = np.exp(-2 / period)
        wander = lfilter([np.sqrt(1 - kept**2)], [1, -kept], random.normal(size=(count, steps)))
        values[..., i] = mean + swing * (cycle + wander / 2)
    return values
