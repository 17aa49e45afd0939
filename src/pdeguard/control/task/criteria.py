"""A task bound to a plant's shapes: the cost J of a batch of runs, and how far they pass each limit."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import Layout, Runs, Selection, flat
from pdeguard.control.models.forecast import Forecast
from pdeguard.control.task.sections import Function, Limit, Quantity, Task
from pdeguard.errors import InputError, unknown


@dataclass(frozen=True)
class Side:
    """One side of a limit. It holds where `sign · (value − bound) ≤ 0`."""

    name: str
    sign: int
    bound: float
    watched: Selection | Function
    final: bool

    @property
    def label(self) -> str:
        return f"{self.name} {'≤' if self.sign > 0 else '≥'} {self.bound:g}"

    @property
    def from_start(self) -> bool:
        """Whether the limit applies to a run's first frame too."""
        return isinstance(self.watched, Selection) and not self.final

    def excess(self, runs: Runs | Forecast, first: int = 1) -> Tensor:
        """How far each watched value lies past the bound, from frame `first` on: (runs, frames, values)."""
        if isinstance(self.watched, Function):
            values = _call(self.watched, runs.runs).reshape(len(runs.runs), 1, -1)
        else:
            values = runs.values(self.watched, -1 if self.final else first)
        return values - self.bound if self.sign > 0 else self.bound - values


class Criteria:
    """The objective and the limits. Scores cover the frames after the first, which no plan can change."""

    def __init__(self, task: Task, layout: Layout) -> None:
        self.task, self.layout, self.objective = task, layout, task.objective
        index, _ = self._locate(task.objective, "[objective]")
        self.wanted = _selection(task.objective, index)
        self.weights: Tensor | None = None
        if task.objective.weights is not None:
            weights = spread(task.objective.weights, index.shape, "[objective] weights")
            self.weights = weights.flatten()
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

    def cost(self, runs: Runs | Forecast) -> Tensor:
        """J of each run."""
        objective = self.objective
        if objective.function:
            cost = _call(objective.function, runs.runs)
            if cost.ndim != 1:
                raise InputError(f"The objective must give one number a run, not shape {tuple(cost.shape)}.")
        else:
            every = objective.kind == "track" or objective.at == "every"
            values = runs.values(self.wanted, 1 if every else -1)
            if objective.follows:
                assert runs.target is not None
                values = (values - self.read(runs.target)).square()
            if self.weights is not None:
                values = values * self.weights.to(values)
            cost = values.mean((1, 2)) * (-1 if objective.kind == "raise" else 1)
        return (
            cost + objective.effort * flat(runs.runs.control).square().mean((1, 2))
            if objective.effort
            else cost
        )

    def scores(self, runs: Runs | Forecast, first: int = 1) -> Tensor:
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
        if limit.reduce and not limit.name:
            name = f"{limit.reduce} of {name}"
        if limit.region and not limit.name:
            name += f"[{', '.join(f'{start}:{stop}' for start, stop in limit.region)}]"
        parts = [(name, index)]
        if limit.channels or isinstance(limit.min, list) or isinstance(limit.max, list):
            parts = [(f"{name} {channel}", index[..., i]) for i, channel in enumerate(channels)]
        lows, highs = (
            [None] * len(parts)
            if bound is None
            else spread(bound, (len(parts),), f"{section} {key}").tolist()
            for key, bound in (("min", limit.min), ("max", limit.max))
        )
        sides = []
        for (name, cells), low, high in zip(parts, lows, highs, strict=True):
            if low is not None and high is not None and low >= high:
                raise InputError(f"{section} min {low:g} is not below max {high:g} for {name}. Swap them.")
            watched = limit.score or _selection(limit, cells)
            bounds = ((sign, bound) for sign, bound in ((1, high), (-1, low)) if bound is not None)
            sides += [Side(name, sign, bound, watched, limit.at == "final") for sign, bound in bounds]
        return sides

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
