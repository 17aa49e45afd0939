"""Runs as tensors in physical units, checked once on the way in.

An absent output or disturbance is a tensor with no values, so that no later code has to ask.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError
from pdeguard.io.arrays import numeric, require

MAX_STEPS = 2000
CHUNK_VALUES = 2**22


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
        return len(next(iter(self.tensors().values())))

    def to(self, device: torch.device) -> Self:
        return self.map(lambda value: value.to(device))

    def chunks(self) -> Iterator[Self]:
        """Consecutive pieces of a few million values each."""
        size = max(1, CHUNK_VALUES // sum(value[0].numel() for value in self.tensors().values()))
        return (self[start : start + size] for start in range(0, len(self), size))

    @classmethod
    def join(cls, pieces: list[Self]) -> Self:
        return cls(**{name: torch.cat([getattr(p, name) for p in pieces]) for name in pieces[0].tensors()})


@dataclass(frozen=True)
class Runs(Batch):
    """What objectives and scores read. `state` and `output` have one more step than the others."""

    state: Tensor
    control: Tensor
    output: Tensor
    disturbance: Tensor
    target: Tensor | None = None

    def between(self, first: int, last: int | None = None) -> "Runs":
        """The part of each run from one state to another."""
        frames, steps = slice(first, None if last is None else last + 1), slice(first, last)
        return Runs(
            self.state[:, frames], self.control[:, steps], self.output[:, frames], self.disturbance[:, steps]
        )

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Runs":
        """Logged runs from named arrays."""
        state, control = (tensor(arrays, name, "RUNS") for name in ("state", "control"))
        if control.ndim < 2 or state.shape[:2] != (len(control), control.shape[1] + 1):
            raise InputError(
                f"state has shape {tuple(state.shape)} and control {tuple(control.shape)}. They must be "
                "(runs, steps + 1, ...) and (runs, steps, ...), with the control between two states."
            )
        count, steps = control.shape[:2]
        if not state.numel() or not control.numel():
            raise InputError(f"The runs are empty: control has shape {tuple(control.shape)}.")
        if steps > MAX_STEPS:
            raise InputError(f"The runs have {steps} steps, and the limit is {MAX_STEPS}. Cut them shorter.")
        found = {"state": state, "control": control}
        for name, length in (("output", steps + 1), ("disturbance", steps)):
            found[name] = tensor(arrays, name, "RUNS") if name in arrays else torch.empty(count, length, 0)
            if found[name].shape[:2] != (count, length):
                raise InputError(
                    f"{name} has shape {tuple(found[name].shape)}, not ({count}, {length}, ...)."
                )
        return cls(**found)


@dataclass(frozen=True)
class Layout:
    """The shapes of one step of a plant's logs, and the number of steps that a plan covers."""

    state: tuple[int, ...]
    control: tuple[int, ...]
    output: tuple[int, ...]
    disturbance: tuple[int, ...]
    steps: int

    @classmethod
    def of(cls, runs: Runs, history: int = 0) -> "Layout":
        logged = runs.control.shape[1]
        if history >= logged:
            raise InputError(
                f"A history of {history} steps leaves none of the runs' {logged} to plan. Lower it."
            )
        shapes = (
            tuple(value.shape[2:]) for value in (runs.state, runs.control, runs.output, runs.disturbance)
        )
        return cls(*shapes, steps=logged - history)  # type: ignore[misc, arg-type]

    def size(self, name: str) -> int:
        return math.prod(getattr(self, name))


def tensor(arrays: Mapping[str, Any], name: str, source: str, *, allow_nan: bool = False) -> Tensor:
    """The real array of that name as a CPU tensor: float32 stays so, and all else becomes float64."""
    require(arrays, [name], source)
    value = arrays[name]
    try:
        value = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
    except ValueError:
        raise InputError(f"`{name}` is ragged. Give all its rows the same shape.") from None
    return torch.from_numpy(np.require(numeric(value, name, allow_nan=allow_nan), requirements="CW"))


def flat(value: Tensor) -> Tensor:
    """(batch, steps, ...) as (batch, steps, values)."""
    return value.reshape(*value.shape[:2], math.prod(value.shape[2:]))
