"""A task bound to a plant's shapes: the cost J of a batch of runs, and how far they pass each limit.

With u the values that the objective reads, w the control, and means over steps and values,

    J = mean(weights · relu(|u − target| − band)²) + mean(effort · w² + move · Δw² + price · w),

or ± mean(weights · u) in place of the first term. A run is safe where sign · (u − bound) ≤ 0 on every side.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import Layout, Runs, Selection, flat
from pdeguard.control.task.sections import Function, Limit, Quantity, Schedule, Task
from pdeguard.errors import InputError, unknown


class Readable(Protocol):
    """Runs, or a forecast of them that decodes only what is read."""

    @property
    def runs(self) -> Runs: ...
    @property
    def target(self) -> Tensor | None: ...
    @property
    def phase(self) -> Tensor | None: ...
    @property
    def steps(self) -> int: ...

    def values(self, selection: Selection, first: int, between: bool = False) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Side:
    """One side of a limit. It holds where `sign · (value − bound) ≤ 0`."""

    name: str
    sign: int
    schedule: Tensor  # (period,), the bound at the end of each step; one value where it is constant
    watched: Selection | Function
    final: bool

    @cached_property
    def bound(self) -> float:
        """The tightest on the schedule."""
        return self.sign * float((self.sign * self.schedule).min())

    @property
    def label(self) -> str:
        bound = f"{self.bound:g}" if len(self.schedule) == 1 else "its schedule"
        return f"{self.name} {'≤' if self.sign > 0 else '≥'} {bound}"

    @property
    def from_start(self) -> bool:
        """Whether the limit applies to a run's first frame too."""
        return isinstance(self.watched, Selection) and not self.final

    def values(self, runs: Readable, first: int = 1) -> Tensor:
        """The watched values from frame `first` on, with any between the instants: (runs, frames, values)."""
        if isinstance(self.watched, Function):
            return _call(self.watched, runs.runs).reshape(len(runs.runs), 1, -1)
        return runs.values(self.watched, -1 if self.final else first, between=True)

    def excess(self, runs: Readable, first: int = 1) -> Tensor:
        """How far each of those values lies past the bound."""
        values, bound = self.values(runs, first), self.bound
        if len(self.schedule) > 1:
            steps = torch.arange(first - 1, runs.steps)[-values.shape[1] :]
            bounds = scheduled(self.schedule, runs.phase, steps).to(values)
            bound = bounds.repeat_interleave(values.shape[1] // len(steps), 1)[..., None]  # type: ignore[assignment]
        return values - bound if self.sign > 0 else bound - values


class Criteria:
    """The objective and the limits. Scores cover the frames after the first, which no plan can change."""

    def __init__(self, task: Task, layout: Layout) -> None:
        self.task, self.layout, self.objective = task, layout, task.objective
        index, _ = self._locate(task.objective, "[objective]")
        self.wanted = _selection(task.objective, index)

        def stated(key: str, shape: tuple[int, ...]) -> Tensor | None:
            value = getattr(task.objective, key)
            return None if value is None else spread(value, shape, f"[objective] {key}").flatten()

        self.weights, self.move = stated("weights", index.shape), stated("move", layout.control)
        self.band = stated("band", (1,) if task.objective.reduce else index.shape)
        self.price: Tensor | None = None  # (period, controls)
        if task.objective.price is not None:
            self.price = self._schedule(task.objective.price, layout.size("control"), "[objective] price")
        self.sides = [side for limit in task.safety for side in self._sides(limit, "[safety]")]
        self.preferred = [side for band in task.prefer for side in self._sides(band, "[prefer]")]

    @property
    def limits_output(self) -> bool:
        """Whether judging a run's safety may need its outputs."""
        return bool(self.layout.size("output")) and any(
            limit.score or limit.of == "output" for limit in self.task.safety
        )

    @property
    def needs_output(self) -> bool:
        """Whether any part of the task may read the outputs."""
        read = any(part.of == "output" for part in (self.objective, *self.task.prefer))
        return self.limits_output or bool(self.layout.size("output") and (read or self.objective.function))

    @property
    def scheduled(self) -> bool:
        """Whether a limit or a price changes from step to step."""
        schedules = [self.price, *(side.schedule for side in self.sides + self.preferred)]
        return any(schedule is not None and len(schedule) > 1 for schedule in schedules)

    @property
    def quadratic(self) -> bool:
        """Whether J is quadratic and the limits linear in the run, as they are without Python functions."""
        return not self.objective.function and not any(limit.score for limit in self.task.safety)

    def cost(self, runs: Readable) -> Tensor:
        """J of each run."""
        objective = self.objective
        if objective.function:
            cost = _call(objective.function, runs.runs)
            if cost.ndim != 1:
                raise InputError(f"The objective must give one number a run, not shape {tuple(cost.shape)}.")
        else:
            values = runs.values(self.wanted, int(objective.of != "control") if objective.every_step else -1)
            if objective.follows:
                assert runs.target is not None
                values = values - self.read(runs.target)
                values = (
                    values if self.band is None else (values.abs() - self.band.to(values)).relu()
                ).square()
            if self.weights is not None:
                values = values * self.weights.to(values)
            cost = values.mean((1, 2)) * {"raise": -1, "price": 0}.get(objective.kind, 1)
        if objective.effort or self.move is not None or self.price is not None:
            cost = cost + self._control_cost(runs.runs)
        return cost

    def _control_cost(self, runs: Runs) -> Tensor:
        control = flat(runs.control)
        cost = self.objective.effort * control.square()
        if self.move is not None:
            before = control[:, :1] if runs.in_force is None else flat(runs.in_force[:, None]).to(control)
            cost = cost + self.move.to(control) * control.diff(dim=1, prepend=before).square()
        if self.price is not None:
            cost = cost + scheduled(self.price, runs.phase, torch.arange(runs.steps)).to(control) * control
        return cost.mean((1, 2))

    def scores(self, runs: Readable, first: int = 1) -> Tensor:
        """s − s₀ for each run and side: its worst excess, which is positive where the run is unsafe."""
        return torch.stack([side.excess(runs, first).amax((1, 2)) for side in self.sides], -1)

    def safe(self, runs: Runs) -> Tensor:
        """Whether each run keeps every limit in every frame. A NaN is never safe."""
        return (self.scores(runs.map(Tensor.double), first=0) <= 0).all(-1)

    def read(self, target: Tensor) -> Tensor:
        """The values of a target that the objective reads: (cases, frames, values)."""
        return self.wanted.pick(target[:, None] if self.objective.follows == "final" else target[:, 1:])

    def with_own_target(self, runs: Runs) -> Runs:
        """Logged runs, each with the target that it happened to reach."""
        if not self.objective.follows:
            return runs
        frames = getattr(runs, self.objective.of)
        return replace(runs, target=frames[:, -1] if self.objective.follows == "final" else frames)

    def _sides(self, limit: Limit, section: str) -> list[Side]:
        """One side for each bound, and for each named channel, since their units may differ."""
        index, channels = self._locate(limit, section)
        name = limit.name or (limit.score.name if limit.score else limit.of)
        if (
            not (limit.name or limit.score or limit.channels)
            and len(getattr(self.task.table, limit.of, ())) == 1
        ):
            name = channels[0]
        if limit.reduce and not limit.name:
            name = f"{limit.reduce} of {name}"
        if limit.region and not limit.name:
            name += f"[{', '.join(f'{start}:{stop}' for start, stop in limit.region)}]"
        parts = [(name, index)]
        if limit.channels or (list in (type(limit.min), type(limit.max)) and len(channels) > 1):
            parts = [(f"{name} {channel}", index[..., i]) for i, channel in enumerate(channels)]
        lows, highs = (
            [None] * len(parts) if bound is None else self._schedule(bound, len(parts), f"{section} {key}").T
            for key, bound in (("min", limit.min), ("max", limit.max))
        )
        sides = []
        for (name, cells), low, high in zip(parts, lows, highs, strict=True):
            if low is not None and high is not None:
                _check_order(low, high, f"{section} min", f"for {name}")
            watched = limit.score or _selection(limit, cells)
            bounds = ((sign, bound) for sign, bound in ((1, high), (-1, low)) if bound is not None)
            sides += [Side(name, sign, bound, watched, limit.at == "final") for sign, bound in bounds]
        return sides

    def _schedule(self, numbers: Schedule, channels: int, name: str) -> Tensor:
        """(period, channels).

        A plain list has a number for each channel, or for each step of a single one.
        """
        rows: list = [numbers]
        if (
            isinstance(numbers, list)
            and numbers
            and (isinstance(numbers[0], list) or 1 == channels < len(numbers))
        ):
            rows = numbers
            if len(rows) < self.layout.steps:
                raise InputError(
                    f"{name} is a schedule of {len(rows)} steps, and a plan has {self.layout.steps}. "
                    "Give a value for each step, or one for each channel."
                )
        return torch.stack([spread(row, (channels,), name) for row in rows])

    def _locate(self, quantity: Quantity, section: str) -> tuple[np.ndarray, list[str]]:
        """The flat positions of a quantity within a frame, and a name for each along their last axis."""
        shape = getattr(self.layout, quantity.of) or (1,)
        if not self.layout.size(quantity.of):
            raise InputError(f"{section} reads the output, and the runs have none. Add `output` to them.")
        index = np.arange(self.layout.size(quantity.of)).reshape(shape)
        names = list(getattr(self.task.table, quantity.of, None) or [])
        along = np.arange(shape[-1])
        if quantity.channels:
            along = np.array([_channel(channel, names, shape, section) for channel in quantity.channels])
            index = index[..., along]
        region = quantity.region or []
        if len(region) > len(shape) - bool(quantity.channels) or not all(
            0 <= start < stop <= length for (start, stop), length in zip(region, shape, strict=False)
        ):
            raise InputError(
                f"{section} region {[list(span) for span in region]} does not fit a {quantity.of} of shape "
                f"{shape}. Give [start, stop] for its first axes, from 0 and with the stop left out."
            )
        index = index[tuple(slice(*span) for span in region)]
        along = along[slice(*region[-1])] if len(region) == len(shape) else along
        return index, [names[i] if len(names) == shape[-1] else f"channel {i}" for i in along]


def scheduled(schedule: Tensor, phase: Tensor | None, steps: Tensor) -> Tensor:
    """A schedule's rows (cases, steps, ...) at these steps of plans that start `phase` steps into it."""
    start = steps.new_zeros(1, 1) if phase is None else phase.to(steps)[:, None]
    return schedule[(start + steps).clamp_min(0) % len(schedule)]


def _check_order(low: Tensor, high: Tensor, name: str, whose: str) -> None:
    period = math.lcm(len(low), len(high))
    low, high = low.tile(period // len(low)), high.tile(period // len(high))
    for step in (low >= high).nonzero().flatten().tolist():
        raise InputError(f"{name} {low[step]:g} is not below max {high[step]:g} {whose}. Swap them.")


def _selection(quantity: Quantity, index: np.ndarray) -> Selection:
    index = index.ravel()
    summing = None
    if quantity.reduce:
        summing = torch.full(
            (len(index), 1), 1 if quantity.reduce == "sum" else 1 / len(index), dtype=torch.float64
        )
    if (np.diff(index) == 1).all():
        return Selection(quantity.of, slice(int(index[0]), int(index[-1]) + 1), summing)
    return Selection(quantity.of, torch.from_numpy(index.copy()), summing)


def spread(numbers: object, shape: tuple[int, ...], name: str) -> Tensor:
    """A number, or a list along the last axes, as a float64 tensor of `shape`."""
    try:
        values = np.asarray(numbers, np.float64)
        if np.isfinite(values).all():
            return torch.tensor(np.broadcast_to(values, shape or (1,))).reshape(shape)
    except (ValueError, TypeError):
        pass
    raise InputError(
        f"{name} must be one number, or a list that fits the shape {shape}; got {numbers!r:.80}."
    )


def _channel(channel: int | str, names: list[str], shape: tuple[int, ...], section: str) -> int:
    if isinstance(channel, str):
        if channel.casefold() not in (folded := [name.casefold() for name in names]):
            raise unknown(f"channel in {section} (names come from [table]):", channel, names)
        return folded.index(channel.casefold())
    if not 0 <= channel < shape[-1]:
        raise InputError(f"{section} names channel {channel}, and shape {shape} has 0 to {shape[-1] - 1}.")
    return channel


def _call(function: Function, runs: Runs) -> Tensor:
    if function.call is None:
        raise InputError(f"{function.name!r} has no code. Make it in Python, with pdeguard.named.")
    values = function.call(runs)
    if not isinstance(values, Tensor) or values.shape[:1] != (len(runs),):
        raise InputError(f"{function.name!r} must return a tensor whose first axis is the {len(runs)} runs.")
    return values
