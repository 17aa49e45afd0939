"""Runs as tensors in physical units, checked once on the way in.

An absent output or disturbance is a tensor with no values, so that no later code has to ask.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pdeguard.errors import InputError
from pdeguard.io.arrays import as_array, numeric, require
from pdeguard.io.columns import ROLES

CHUNK_VALUES = 2**22  # read at once, which bounds the memory
READINGS, INPUTS = ("state", "output"), ("control", "disturbance")


class Fitted(nn.Module):
    """A module that is nothing but its named tensors, so that `type(module)(**tensors)` restores it."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, value in tensors.items():
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, value)


class Batch:
    """Tensors whose first axis runs over the same runs or cases. Indexing picks from them all."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(value) for name, value in self.tensors().items()})  # type: ignore[type-var]

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return {name: value for name, value in values.items() if value is not None}

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda value: value[index])

    def __len__(self) -> int:
        return next(iter(vars(self).values())).shape[0]

    def to(self, device: torch.device) -> Self:
        return self.map(lambda value: value.to(device))

    def chunks(self) -> Iterator[Self]:
        """Consecutive pieces of a few million values each."""
        size = max(1, CHUNK_VALUES // sum(value[0].numel() for value in self.tensors().values()))
        return (self[start : start + size] for start in range(0, len(self), size))

    @classmethod
    def join(cls, pieces: list[Self]) -> Self:
        return cls(**{name: torch.cat([getattr(p, name) for p in pieces]) for name in pieces[0].tensors()})


@dataclass(frozen=True, eq=False)
class Selection:
    """Some values of each frame of the state, the output or the control; or those values times `summing`."""

    of: str
    index: Tensor | slice
    summing: Tensor | None = None

    def pick(self, frames: Tensor) -> Tensor:
        values = flat(frames)[..., self.index]
        return values if self.summing is None else values @ self.summing.to(values)


@dataclass(frozen=True)
class Runs(Batch):
    """What objectives and scores read. `state` and `output` have one more step than the others."""

    state: Tensor
    control: Tensor
    output: Tensor
    disturbance: Tensor
    target: Tensor | None = None
    in_force: Tensor | None = None  # the control before the first
    phase: Tensor | None = None  # (runs,), the step of the task's schedules at which each starts

    @property
    def steps(self) -> int:
        return self.control.shape[1]

    @property
    def runs(self) -> "Runs":
        """Itself. A `Forecast` has this and `values` too, so that criteria can read either."""
        return self

    def values(self, selection: Selection, first: int, between: bool = False) -> Tensor:
        """The selected values from frame `first` on: (runs, frames, values)."""
        return selection.pick(getattr(self, selection.of)[:, first:])

    def between(self, first: int, last: int | None = None) -> "Runs":
        """The part of each run from one state to another."""
        frames, steps = slice(first, None if last is None else last + 1), slice(first, last)
        return Runs(
            self.state[:, frames], self.control[:, steps], self.output[:, frames], self.disturbance[:, steps]
        )

    def coarsened(self, substeps: int) -> "Runs":
        """Every `substeps`-th reading, with the inputs averaged in between."""
        if substeps == 1:
            return self
        inputs = {
            name: getattr(self, name).unflatten(1, (self.steps // substeps, substeps)).mean(2)
            for name in INPUTS
        }
        return replace(self, state=self.state[:, ::substeps], output=self.output[:, ::substeps], **inputs)

    @classmethod
    def of(cls, arrays: Mapping[str, Any], *, missing: bool = False) -> "Runs":
        """Runs from named arrays. With `missing`, a reading may be NaN."""
        count, steps = check_runs(arrays)
        found = {name: tensor(arrays, name, "RUNS", allow_nan=missing) for name in ROLES if name in arrays}
        absent = {"output": torch.empty(count, steps + 1, 0), "disturbance": torch.empty(count, steps, 0)}
        return cls(**(absent | found))


def check_runs(arrays: Mapping[str, Any]) -> tuple[int, int]:
    """The numbers of runs and steps, from shapes alone."""
    require(arrays, ["state", "control"], "RUNS")
    try:
        shapes = {name: tuple(np.shape(arrays[name])) for name in ROLES if name in arrays}
    except ValueError:
        raise InputError("The runs are ragged. Give them all the same shape.") from None
    count, steps = (*shapes["control"], 0, 0)[:2]
    for name, shape in shapes.items():
        length = steps + (name in READINGS)
        if shape[:2] != (count, length) or (name in ("state", "control") and 0 in shape):
            raise InputError(
                f"`{name}` has shape {shape} and `control` {shapes['control']}. States and outputs must be "
                "(runs, steps + 1, ...), and controls and disturbances (runs, steps, ...)."
            )
    return count, steps


@dataclass(frozen=True)
class Layout:
    """The shapes of one step of a plant's logs, and the steps that a plan covers and follows."""

    state: tuple[int, ...]
    control: tuple[int, ...]
    output: tuple[int, ...]
    disturbance: tuple[int, ...]
    steps: int
    history: int = 0  # the past steps with which the margin is calibrated
    substeps: int = 1  # of the model, in each step of a plan

    @classmethod
    def of(cls, runs: Runs, history: int = 0, substeps: int = 1) -> "Layout":
        shapes = {name: tuple(getattr(runs, name).shape[2:]) for name in ROLES}
        return cls(**shapes, steps=runs.steps // substeps - history, history=history, substeps=substeps)

    @property
    def values(self) -> int:
        """About how many a planned run holds."""
        return (self.steps + 1) * (self.size("state") + self.size("control"))

    def size(self, name: str) -> int:
        return math.prod(getattr(self, name))


def tensor(arrays: Mapping[str, Any], name: str, source: str, *, allow_nan: bool = False) -> Tensor:
    """The real array of that name as a CPU tensor: float32 stays so, and all else becomes float64."""
    require(arrays, [name], source)
    value = arrays[name]
    try:
        value = as_array(value)
    except ValueError:
        raise InputError(f"`{name}` is ragged. Give all its rows the same shape.") from None
    return torch.from_numpy(np.require(numeric(value, name, allow_nan=allow_nan), requirements=["C", "W"]))


def padded(rows: Tensor) -> Tensor:
    """Row numbers, with the last repeated up to a multiple of eight.

    Descent magnifies rounding. Matrix libraries round such blocks of rows alike whatever the batch, so a
    padded case gets the same plan alone as among others.
    """
    return torch.cat([rows, rows[-1:].expand(-len(rows) % 8)])


def flat(value: Tensor) -> Tensor:
    """(batch, steps, ...) as (batch, steps, values)."""
    return value.reshape(*value.shape[:2], math.prod(value.shape[2:]))
