"""What a running plant hands a controller. A loop must live on, so what is wrong is named and left out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pdeguard.control.data.runs import READINGS, Selection
from pdeguard.control.task.criteria import Criteria, Side
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, as_array, require
from pdeguard.io.sentinels import HUGE

Array = np.ndarray

PRESENT = {"initial": "state", "initial_output": "output", "current_control": "control"}  # a case's frames


@dataclass(frozen=True)
class Upcoming:
    """What is known of the steps to come, flat. The last row of each array holds from then on."""

    target: Array  # (steps, values) for the ends of those steps, with no values where the task has none
    forecast: Array  # (steps, values)
    in_force: Array  # with no values where it is unknown
    phase: int = 0

    @property
    def control(self) -> Array | None:
        return self.in_force if self.in_force.size else None

    def over(self, steps: int) -> tuple[Array | None, Array]:
        """The target and the disturbance for so many steps."""
        rows = np.arange(steps)
        target, forecast = self.target.take(rows, 0, mode="clip"), self.forecast.take(rows, 0, mode="clip")
        return target if target.size else None, forecast

    def next(self, applied: Array) -> "Upcoming":
        target, forecast = (part[1:] if len(part) > 1 else part for part in (self.target, self.forecast))
        return Upcoming(target, forecast, applied, self.phase + 1)


@dataclass(frozen=True)
class Signals:
    """Methods that take `faults` add to it, and raise nothing."""

    criteria: Criteria
    ranges: Arrays  # (2, values) for each role, as logged
    leeway: float  # of a range, past which a value is outside the logs
    counts: list[int]  # the limited values of each side

    def upcoming(self, case: Mapping[str, Any]) -> Upcoming:
        """From a case's arrays, which must be right."""
        objective, layout = self.criteria.objective, self.criteria.layout
        name = "target_output" if objective.of == "output" and "target_output" in case else "target"
        if objective.follows and name not in case:
            raise InputError(
                "The objective follows a target. Give the case a `target`; for an environment, `target=`."
            )
        require(case, ["disturbance"] * bool(layout.size("disturbance")), "the case")
        target = self._target(case[name]) if objective.follows else np.zeros((1, 0))
        return Upcoming(
            target,
            self._forecast(case["disturbance"]) if layout.size("disturbance") else np.zeros((1, 0)),
            np.zeros(0),
        )

    def batch(self, case: Mapping[str, Any], upcoming: Upcoming) -> Arrays:
        """CASES with this one case, and what is `upcoming` over a horizon."""
        layout, of = self.criteria.layout, self.criteria.objective.of
        target, forecast = upcoming.over(layout.steps)
        arrays = {name: as_array(value) for name, value in case.items()}
        for name, role in PRESENT.items():
            if name in case and self._sizes[role]:
                arrays[name] = self._frame(case[name], name, role).reshape(getattr(layout, role))
        if forecast.size:
            arrays["disturbance"] = forecast.reshape(layout.steps, *layout.disturbance)
        if target is not None:
            arrays["target_output" if of == "output" else "target"] = np.r_[target[:1], target].reshape(
                -1, *getattr(layout, of)
            )
        return {name: array[None] for name, array in arrays.items()}

    def updated(self, upcoming: Upcoming, target: Any, disturbance: Any, faults: list[str]) -> Upcoming:
        target = self._renewed(upcoming.target, target, self._target, faults)
        forecast = self._renewed(upcoming.forecast, disturbance, self._forecast, faults)
        return Upcoming(target, forecast, upcoming.in_force, upcoming.phase)

    def readings(self, state: Any, output: Any, first: bool, faults: list[str]) -> Array:
        """The state's values and then the output's, with NaN for any that cannot be used."""
        if output is None and self._sizes["output"] and not first:
            faults.append(
                "bad input: this plant has outputs, so each step after the first needs the measured `output`"
            )
        parts = self._one(state, "state", "state", faults), self._one(output, "output", "output", faults)
        readings, count = np.empty(len(self._logged[0])), self._sizes["state"]
        readings[:count], readings[count:] = (np.nan if part is None else part for part in parts)
        return readings

    def control(self, value: Any, name: str, faults: list[str]) -> Array | None:
        control = self._one(value, name, "control", faults)
        if control is not None and np.isnan(control).any():
            faults.append(f"bad input: `{name}` is not finite")
            return None
        return control

    def applied(self, value: Any, faults: list[str]) -> Array | None:
        """A control that the plant is said to have had, unless that cannot be."""
        control = self.control(value, "applied", faults)
        if control is not None and self._far(control, "control"):
            faults.append("bad input: `applied` is far outside the logs; check its units")
            return None
        return control

    def outside(self, readings: Array) -> Array:
        """Which of them lie outside the logs."""
        return (readings < self._reach[0]) | (readings > self._reach[1])

    def wild(self, readings: Array, expected: Array | None = None) -> Array:
        """Which lie outside the logs, and half their range from the `expected`, or else from their edge."""
        (low, high), expected = self._logged, readings.clip(*self._reach) if expected is None else expected
        return self.outside(readings) & (2 * np.abs(readings - expected) > high - low)

    def believed(self, readings: Array, expected: Array, faults: list[str]) -> Array:
        """Without any that is wild."""
        if (wild := self.wild(readings, expected)).any():
            faults.append(f"bad input: {self.described(readings, wild)}; check the sensor and its units")
        return np.where(wild, np.nan, readings)

    def described(self, readings: Array, which: Array) -> str:
        """The first of these readings, beside its range in the logs."""
        low, high = self._logged[:, value := int(which.argmax())]
        return f"{self.names[value]} is {readings[value]:.4g}, and the logs cover {low:.4g} to {high:.4g}"

    def passed(self, readings: Array, phase: int, noise: Array | None = None) -> list[tuple[Side, float]]:
        """The limits that these readings pass by more than any `noise` in each value, and by how much."""
        found, count = [], self._sizes["state"]
        parts = {"state": readings[:count], "output": readings[count:]}
        for side, watched, schedule, values in self._limits:
            picked, bound = _picked(watched, parts[watched.of]), schedule[max(phase - 1, 0) % len(schedule)]
            excess = picked - bound if side.sign > 0 else bound - picked
            if np.count_nonzero(excess > (0.0 if noise is None else noise[values])):
                found.append((side, float(np.nanmax(excess))))
        return found

    def wanted(self, target: Array | None) -> Array | None:
        """The values of a target that the objective reads."""
        if target is None:
            return None
        return _picked(
            self.criteria.wanted, target[-1:] if self.criteria.objective.follows == "final" else target
        )

    def _renewed(self, known: Array, value: Any, parse: Callable[[Any], Array], faults: list[str]) -> Array:
        try:
            return parse(value) if value is not None and known.size else known
        except InputError as error:
            faults.append(_fault(error))
            return known

    def _target(self, value: Any) -> Array:
        """From a state to hold, or a run whose first frame is now."""
        objective = self.criteria.objective
        frames = self._frames(value, "target", objective.of)
        frames = frames[-1:] if objective.follows == "final" or len(frames) == 1 else frames[1:]
        if not objective.function and np.count_nonzero(np.isnan(_picked(self.criteria.wanted, frames))):
            raise InputError("`target` is NaN in values that the objective reads.")
        return frames

    def _forecast(self, value: Any) -> Array:
        if self._far(frames := self._frames(value, "disturbance", "disturbance"), "disturbance"):
            raise InputError("`disturbance` is NaN or far outside the logs. Check its units.")
        return frames

    def _far(self, values: Array, role: str) -> bool:
        """Whether any input is NaN, or outside its logged range by more than that range's width."""
        low, high = self.ranges[role]
        return not (np.abs(2 * values - low - high) <= 3 * (high - low) + 1e-6 * np.abs(high)).all()

    def _frames(self, value: Any, name: str, role: str) -> Array:
        """(frames, values), from one frame or several."""
        shape = getattr(self.criteria.layout, role)
        try:
            values = np.array(as_array(value), np.float64)
        except (ValueError, TypeError, OverflowError):
            raise InputError(f"`{name}` is not an array of numbers.") from None
        size = self._sizes[role]
        if not values.size or not (
            shape in (values.shape, values.shape[1:]) or (size == 1 and values.ndim <= 1)
        ):
            hint = f" Give a whole {role}, with NaN where the objective does not read it." * (
                name == "target"
            )
            raise InputError(f"`{name}` has shape {values.shape}, and this plant's is {shape}.{hint}")
        values[np.isinf(values)] = np.nan
        return np.minimum(np.maximum(values, -HUGE), HUGE).reshape(-1, size)  # whose squares are finite

    def _frame(self, value: Any, name: str, role: str) -> Array:
        if len(frames := self._frames(value, name, role)) == 1:
            return frames[0]
        shape = getattr(self.criteria.layout, role)
        raise InputError(f"`{name}` has shape {as_array(value).shape}, and this plant's is {shape}.")

    def _one(self, value: Any, name: str, role: str, faults: list[str]) -> Array | None:
        if value is None or not self._sizes[role]:
            return None
        try:
            return self._frame(value, name, role)
        except InputError as error:
            faults.append(_fault(error))
            return None

    @cached_property
    def names(self) -> list[str]:
        """Of the readings."""
        return [label for name in READINGS for label in self.criteria.task.labels(name, self._sizes[name])]

    @cached_property
    def _logged(self) -> Array:
        return np.concatenate([self.ranges[name] for name in READINGS], 1)

    @cached_property
    def _reach(self) -> Array:
        low, high = self._logged
        room = self.leeway * (high - low) + 1e-6 * (np.abs(low) + np.abs(high))
        return np.stack([low - room, high + room])

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {role: self.criteria.layout.size(role) for role in self.ranges}

    @cached_property
    def _limits(self) -> list[tuple[Side, Selection, list[float], slice]]:
        """Each side that applies to the present readings, with its place among the limited values."""
        ends = np.cumsum(self.counts).tolist()
        return [
            (side, side.watched, side.schedule.tolist(), slice(end - count, end))
            for side, end, count in zip(self.criteria.sides, ends, self.counts, strict=True)
            if side.from_start and isinstance(side.watched, Selection)
        ]


def _fault(error: InputError) -> str:
    return f"bad input: {str(error).removesuffix('.')}"


def _picked(selection: Selection, values: Array) -> Array:
    picked = values[..., selection.index if isinstance(selection.index, slice) else selection.index.numpy()]
    return picked if selection.summing is None else picked @ selection.summing.numpy()
