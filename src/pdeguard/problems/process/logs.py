"""A process plant's logs, its test cases, and the true outcome of plans for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pdeguard.problems.process.operation import Operation, disturbances
from pdeguard.problems.process.policies import LoggingPolicy, Regulator
from pdeguard.problems.process.process import SUBSTEPS, Process

WARM_UP = 120  # steps of operation before anything is logged
ROOM, ROOM_STEPS = 0.2, 3  # a case's last readings lie inside the limit by this share of their span
CANDIDATES = 12  # operations that are run for each case wanted, since not all of them leave that room
OUTAGE = 15  # rows that are lost together, in half of all lost readings

Arrays = dict[str, np.ndarray]


def logged_runs(process: Process, policy: LoggingPolicy, seed: int = 0) -> dict[str, Any]:
    """RUNS with one entry for each experiment: lists of `state` (rows + 1, k), `control` (rows, m) and any
    `disturbance` (rows, n). Lost readings are NaN. A fast loop adds `substeps`, its rows in a planning step.
    """
    random = np.random.default_rng([seed, 0])
    rows, _, _ = _operate(process, policy, len(process.lengths), max(process.lengths), random)
    if process.missing:
        single, outage = random.random((2, *rows["state"].shape)) < process.missing / 2
        rows["state"][single | outage.repeat(OUTAGE, 1)[:, : single.shape[1]]] = np.nan
    runs: dict[str, Any] = {
        name: [
            run[: length * policy.substeps + (name == "state")]
            for run, length in zip(values, process.lengths, strict=True)
        ]
        for name, values in rows.items()
        if values.size
    }
    return runs | ({"substeps": policy.substeps} if policy.substeps > 1 else {})


@dataclass(frozen=True)
class CaseSet:
    """Test cases, with the hidden state from which each goes on."""

    process: Process
    past: Arrays  # `state`, `control` and `disturbance` up to now, at the logs' own rate
    forecast: np.ndarray  # the disturbances to come: (cases, horizon, n)
    hidden: Operation
    substeps: int

    @classmethod
    def draw(cls, process: Process, policy: LoggingPolicy, count: int, seed: int = 0) -> "CaseSet":
        """Up to `count` moments of fresh operation. They are picked by their readings alone."""
        random = np.random.default_rng([seed, 1])
        past, forecast, hidden = _operate(process, policy, CANDIDATES * count, process.history, random)
        room = ROOM * np.ptp(process.spans[process.limit[0]])
        recent = past["state"][:, -ROOM_STEPS * policy.substeps :]
        kept = np.flatnonzero(process.excess(recent).max(1) < -room)[:count]
        past = {name: values[kept] for name, values in past.items()}
        return cls(process, past, forecast[kept], hidden.branch(kept, random), policy.substeps)

    def cases(self) -> Arrays:
        """CASES, at the planning step. A faster loop's controls are averaged over each step."""
        count, history = len(self.forecast), self.process.history
        state = self.past["state"][:, :: self.substeps]
        cases = {
            "initial": state[:, -1],
            "target": np.tile(self.process.target, (count, 1)),
            "history_state": state[:, :-1],
            "history_control": self.past["control"].reshape(count, history, self.substeps, -1).mean(2),
            "history_disturbance": self.past["disturbance"][:, :: self.substeps],
            "disturbance": self.forecast,
        }
        return {name: values for name, values in cases.items() if values.size}

    def replay(self, control: np.ndarray, repeats: int = 1, seed: int = 0) -> np.ndarray:
        """The true readings (cases, repeats, steps, k) after each step of `control` (cases, steps, m).

        Each repeat has upsets of its own, which go on from the case's.
        """
        copies = np.arange(len(control)).repeat(repeats)
        plant, readings = self.hidden.branch(copies, np.random.default_rng([seed, 2])), []
        for step in range(control.shape[1]):
            plant.advance(control[copies, step], self.forecast[copies, step])
            readings.append(plant.truth())
        return np.stack(readings, 1).reshape(len(control), repeats, len(readings), -1)


def _operate(
    process: Process, policy: LoggingPolicy, count: int, steps: int, random: np.random.Generator
) -> tuple[Arrays, np.ndarray, Operation]:
    """The rows of `steps` steps after the warm-up, the disturbances to come, and the plant at the end."""
    plant, regulator = Operation(process, count, random), Regulator(policy, process, count, random)
    known = disturbances(process, count, WARM_UP + steps + process.horizon, random)
    held = known[:, : WARM_UP + steps].repeat(policy.substeps, 1)
    state, control = [plant.measure()], []
    for disturbance in held.swapaxes(0, 1):
        control.append(regulator(state[-1]))
        plant.advance(control[-1], disturbance, SUBSTEPS // policy.substeps)
        state.append(plant.measure())
    first = WARM_UP * policy.substeps
    rows = {
        "state": np.stack(state[first:], 1),
        "control": np.stack(control[first:], 1),
        "disturbance": held[:, first:],
    }
    return rows, known[:, WARM_UP + steps :], plant
