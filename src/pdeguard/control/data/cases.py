"""What is known when a plan is asked for."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pdeguard.control.data.runs import INPUTS, Batch, Layout, Runs, flat, tensor
from pdeguard.control.task.criteria import Criteria
from pdeguard.errors import InputError


@dataclass(frozen=True)
class Cases(Batch):
    """The run up to now, whose last state is the `initial` one, and what is known of the steps to come."""

    state: Tensor
    control: Tensor
    output: Tensor  # NaN where it was not measured
    disturbance: Tensor
    forecast: Tensor  # the disturbances to come
    in_force: Tensor | None = None  # the control now in force
    target: Tensor | None = None
    phase: Tensor | None = None  # the step of the task's schedules at which the plan starts

    @property
    def past(self) -> Runs:
        return Runs(self.state, self.control, self.output, self.disturbance)

    @property
    def history(self) -> Tensor:
        """The earlier steps that each case brings, since the last input that is unknown."""
        known = torch.cat([flat(self.control), flat(self.disturbance)], 2).isfinite().all(2)
        return known.flip(1).long().cumprod(1).sum(1)

    def latest(self, steps: int) -> "Cases":
        """The same, with no more history than that."""
        return replace(self, **self.past.between(max(self.control.shape[1] - steps, 0)).tensors())

    @classmethod
    def from_logs(cls, runs: Runs, criteria: Criteria) -> "Cases":
        """The case that each logged window answers."""
        runs, history = runs.coarsened(criteria.layout.substeps), criteria.layout.history
        past, future = runs.between(0, history), criteria.with_own_target(runs.between(history))
        return cls(**past.tensors(), forecast=future.disturbance, target=future.target)

    @classmethod
    def of(cls, arrays: Mapping[str, Any], criteria: Criteria, steps: int | None = None) -> "Cases":
        """Cases from named arrays, checked against the plant's shapes and the task's needs.

        Given a number of `steps`, they are for a prediction of that length, and need nothing for the task.
        """
        layout, task = criteria.layout, criteria.task
        count = len(torch.atleast_1d(tensor(arrays, "initial", "CASES")))
        if not count:
            raise InputError("There are no cases: `initial` is empty.")

        def take(name: str, *shape: int, needed: bool = True, missing: bool = False) -> Tensor:
            if 0 in shape or not (needed or name in arrays):
                return torch.full((count, *shape), torch.nan, dtype=torch.float64)
            return shaped(arrays, name, (count, *shape), allow_nan=missing)

        def length(name: str) -> int:
            return (*tensor(arrays, name, "CASES", allow_nan=True).shape, 0, 0)[1] if name in arrays else 0

        initial, history = (
            take("initial", *layout.state),
            length("history_state") or length("history_control"),
        )
        outputs = (
            take("history_output", history, *layout.output, needed=bool(layout.history), missing=True),
            take("initial_output", *layout.output, needed=bool(layout.history))[:, None],
        )
        state = torch.cat([take("history_state", history, *layout.state, missing=True), initial[:, None]], 1)
        output = torch.cat(outputs, 1)
        control, disturbance = (
            take(f"history_{name}", history, *getattr(layout, name), missing=True) for name in INPUTS
        )
        given: dict[str, Tensor | None] = {}
        if steps is None:
            given["target"] = _target(arrays, criteria, count)
            if task.control.rate is not None or task.objective.move is not None:
                given["in_force"] = (
                    control[:, -1]
                    if history and "current_control" not in arrays
                    else _in_force(arrays, count, layout)
                )
                if given["in_force"] is None or given["in_force"].isnan().any():
                    raise InputError(
                        "The task limits or prices the controls' moves, so each case needs "
                        "`current_control`: "
                        "the control now in force."
                    )
            if criteria.scheduled and "phase" in arrays:
                given["phase"] = phase = take("phase")
                if ((phase < 0) | (phase != phase.round())).any():
                    raise InputError(
                        "`phase` counts steps into the task's schedules. Give whole numbers from 0."
                    )
        forecast = take("disturbance", steps or layout.steps, *layout.disturbance, missing=steps is not None)
        # An input counts from the first reading on.
        unread = flat(state).isnan().all(2).long().cumprod(1)[:, :-1].bool()
        control[unread] = torch.nan
        return cls(state, control, output, disturbance, forecast, **given)

    def digests(self, criteria: Criteria) -> list[str]:
        """A hash of each case's content, whatever its precision, its batch and its unread values."""
        parts = self.tensors()
        if self.target is not None:
            parts["target"] = criteria.read(self.target)
        rows = torch.cat([part.reshape(len(self), -1).float() for part in parts.values()], 1)
        return [hashlib.sha256(row).hexdigest() for row in (rows.nan_to_num() + 0.0).numpy()]


def _in_force(arrays: Mapping[str, Any], count: int, layout: Layout) -> Tensor | None:
    return (
        shaped(arrays, "current_control", (count, *layout.control)) if "current_control" in arrays else None
    )


def _target(arrays: Mapping[str, Any], criteria: Criteria, count: int) -> Tensor | None:
    objective = criteria.objective
    if not objective.follows:
        return None
    name = "target_output" if objective.of == "output" and "target_output" in arrays else "target"
    frame = (count, *getattr(criteria.layout, objective.of))
    run = (count, criteria.layout.steps + 1, *frame[1:])
    given = tuple(tensor(arrays, name, "CASES", allow_nan=True).shape)
    wanted = run if objective.follows == "track" else frame
    target = shaped(arrays, name, given if given in (frame, run) else wanted, allow_nan=True)
    if given != wanted:  # a state to track is a set-point to hold, and a run to reach is its last state
        target = target[:, None].expand(run) if given == frame else target[:, -1]
    missing = criteria.read(target).isnan().flatten(1)
    if missing.any() and not objective.function:
        raise InputError(
            f"`{name}` is NaN in {int(missing.sum())} values that the objective reads, first in case "
            f"{int(missing.any(1).nonzero()[0])}. Fill them, or name the objective's channels or region."
        )
    return target


def shaped(
    arrays: Mapping[str, Any], name: str, shape: tuple[int, ...], *, allow_nan: bool = False
) -> Tensor:
    """A float64 copy of an array of the cases, which must have this shape."""
    value = tensor(arrays, name, "CASES", allow_nan=allow_nan)
    if value.shape != shape:
        expected = ", ".join(["cases", *map(str, shape[1:])])
        hint = " A single case needs a first axis of length 1." if value.shape == shape[1:] else ""
        raise InputError(
            f"`{name}` has shape {tuple(value.shape)}, and this model needs ({expected}), "
            f"with the same number of cases throughout.{hint}"
        )
    return value.to(torch.float64, copy=True)
