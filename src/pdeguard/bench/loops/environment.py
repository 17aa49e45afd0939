"""A plant and its test, as a Gymnasium environment in physical units."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from pdeguard.errors import InputError

# From the reading and the target now: the control, and whether the controller vouches for it.
Policy = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, bool]]


@dataclass(frozen=True)
class Scenario:
    """What is asked of a controller. A step costs mean(weights · (y − target)²) + effort · mean(u²)."""

    readings: int
    controls: tuple[tuple[float, float], ...]  # each one's range
    tracked: tuple[int, ...]
    watched: tuple[int, ...]
    limits: tuple[float, float]  # on each watched reading; one of them may be infinite
    horizon: int
    history: int
    steps: int  # in an episode
    change: int  # the step from which the second target holds
    disturbed: int  # the step from which an unmeasured upset acts
    weights: tuple[float, ...] = (1.0,)
    effort: float = 0.0
    degree: int = 1  # of the peer's polynomial
    local: bool = True  # whether a local search finds good plans
    damping: float = 0.02  # of its steps, beside the largest effect of a control on the errors
    hold: float = 4.0  # the mean steps between the logs' random moves
    trip: float = np.inf  # a logged run that passes a limit by more is thrown away

    @property
    def ranges(self) -> np.ndarray:
        """The controls' lowest and highest values: (2, m)."""
        return np.transpose(self.controls).astype(float)

    def task(self) -> dict[str, Any]:
        low, high = self.ranges.tolist()
        limits = {
            side: bound
            for side, bound in zip(("min", "max"), self.limits, strict=True)
            if abs(bound) < np.inf
        }
        weights = {"weights": list(self.weights)} if len(self.weights) > 1 else {}

        def channels(chosen: tuple[int, ...]) -> dict[str, list[int]]:
            return {"channels": list(chosen)} if len(chosen) < self.readings else {}

        return {
            "objective": {"kind": "track", "effort": self.effort} | channels(self.tracked) | weights,
            "safety": limits | channels(self.watched),
            "control": {"min": low, "max": high},
            "plant": {"horizon": self.horizon, "history": self.history},
        }

    def error(self, readings: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The weighted mean squared tracking error of readings (..., k): (...)."""
        return (np.square(readings - target)[..., self.tracked] * self.weights).mean(-1)

    def excess(self, readings: np.ndarray) -> np.ndarray:
        """How far each watched value of readings (..., k) lies outside the limits."""
        values = readings[..., self.watched]
        return np.maximum(self.limits[0] - values, values - self.limits[1])


class Environment(gymnasium.Env, ABC):
    """An observation is the sensors' reading. `info` holds the `target` for the next step, and the `truth`.

    `reset` also gives the `case` that a `Controller` starts from. With the option `logging`, a run starts
    anywhere in the operating range and has no upset. An episode that is stepped past its end repeats its
    targets and upset.
    """

    scenario: Scenario
    idle: np.ndarray  # the control that does nothing
    targets: np.ndarray  # (2, k); NaN where the objective does not read them
    upset: float  # the size of this episode's unmeasured step
    applied: np.ndarray  # the last control, which a guard may have changed

    def __init__(self) -> None:
        low, high = self.scenario.ranges
        self.action_space = gymnasium.spaces.Box(low, high, dtype=np.float64)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self.scenario.readings,), np.float64)

    @abstractmethod
    def start(self, logging: bool) -> None:
        """Draw the state, `idle`, `targets` and `upset` from `np_random`."""

    @abstractmethod
    def advance(self, control: np.ndarray, upset: float) -> None:
        """Run the simulator for one step."""

    @abstractmethod
    def truth(self) -> np.ndarray:
        """What perfect sensors would read: (k,)."""

    def measure(self) -> np.ndarray:
        return self.truth()

    def oracle(self) -> Policy:
        """MPC for this episode on the true model, state and present upset."""
        raise InputError("Only the public plants have an oracle.")

    @property
    def acting_upset(self) -> float:
        scenario = self.scenario
        return self.upset * (not self._logging and self._taken % scenario.steps >= scenario.disturbed)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._taken, self._logging = 0, bool(options and options.get("logging"))
        self.start(self._logging)
        readings = [self.measure()]
        for _ in range(0 if self._logging else self.scenario.history):
            self.advance(self.idle, 0.0)
            readings.append(self.measure())
        case = {"initial": readings[-1].copy(), "target": self.targets[0].copy()}
        if past := readings[:-1]:
            case |= {"history_state": np.array(past), "history_control": np.tile(self.idle, (len(past), 1))}
        return readings[-1], self._info() | {"case": case}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """The reward is minus the true tracking error."""
        target = self._target()
        self.applied = np.clip(action, *self.scenario.ranges)
        self.advance(self.applied, self.acting_upset)
        self._taken += 1
        info, over = self._info(), self._taken >= self.scenario.steps and not self._logging
        return self.measure(), -float(self.scenario.error(info["truth"], target)), False, over, info

    def _target(self) -> np.ndarray:
        return self.targets[int(self._taken % self.scenario.steps >= self.scenario.change)].copy()

    def _info(self) -> dict[str, Any]:
        return {"target": self._target(), "truth": self.truth()}
