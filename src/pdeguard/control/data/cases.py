"""What is known when a plan is asked for."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pdeguard.control.data.runs import Batch, Runs, tensor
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

    @property
    def past(self) -> Runs:
        return Runs(self.state, self.control, self.output, self.disturbance)

    @classmethod
    def from_logs(cls, runs: Runs, criteria: Criteria) -> "Cases":
        """The case that each logged run answers."""
        history = criteria.task.plant.history
        past, future = runs.between(0, history), criteria.with_own_target(runs.between(history))
        return cls(**past.tensors(), forecast=future.disturbance, target=future.target)

    @classmethod
    def of(cls, arrays: Mapping[str, Any], criteria: Criteria) -> "Cases":
        """Cases from named arrays, checked against the plant's shapes and the task's needs."""
        layout, task = criteria.layout, criteria.task
        count = len(torch.atleast_1d(tensor(arrays, "initial", "CASES")))
        if not count:
            raise InputError("There are no cases: `initial` is empty.")

        def take(name: str, *shape: int, needed: bool = True) -> Tensor:
            if 0 in shape or not (needed or name in arrays):
                return torch.full((count, *shape), torch.nan, dtype=torch.float64)
            return shaped(arrays, name, (count, *shape))

        initial = take("initial", *layout.state)
        history = task.plant.history
        if "history_state" in arrays or history:
            brought = (*tensor(arrays, "history_state", "CASES").shape, 0, 0)[1]
            if brought < history:
                raise InputError(f"The task needs {history} steps of history, and the cases bring {brought}.")
            history = brought
        measured = bool(task.plant.history)
        outputs = (
            take("history_output", history, *layout.output, needed=measured),
            take("initial_output", *layout.output, needed=measured)[:, None],
        )
        control = take("history_control", history, *layout.control)
        in_force = None
        if task.control.rate is not None:
            if "current_control" not in arrays and not history:
                raise InputError(
                    "The task limits the controls' rates, so each case needs `current_control`: "
                    "the control now in force."
                )
            in_force = (
                take("current_control", *layout.control) if "current_control" in arrays else control[:, -1]
            )
        return cls(
            state=torch.cat([take("history_state", history, *layout.state), initial[:, None]], 1),
            control=control,
            output=torch.cat(outputs, 1),
            disturbance=take("history_disturbance", history, *layout.disturbance),
            forecast=take("disturbance", layout.steps, *layout.disturbance),
            in_force=in_force,
            target=_target(arrays, criteria, count),
        )

    def digests(self, criteria: Criteria) -> list[str]:
        """A hash of each case's content, whatever its precision, its batch and its unread values."""
        parts = self.tensors()
        if self.target is not None:
            parts["target"] = criteria.read(self.target)
        rows = torch.cat([part.reshape(len(self), -1).float() for part in parts.values()], 1)
        return [hashlib.sha256(row).hexdigest() for row in (rows.nan_to_num() + 0.0).numpy()]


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
