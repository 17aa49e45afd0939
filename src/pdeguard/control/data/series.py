"""Logs of any length as one sequence of rows: a series, unequal experiments, or windows of either."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from pdeguard.control.data.runs import INPUTS, Runs
from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays, require
from pdeguard.io.columns import ROLES

LONGEST_HOLD = 2  # missing values of an input in a row that the one before stands in for


@dataclass(frozen=True)
class Series:
    """Experiments end to end. A row holds an instant's readings, and the inputs of the step after it."""

    arrays: Arrays  # (rows, ...) for each role; the inputs of an experiment's last row are padding
    age: np.ndarray  # (rows,), the steps since the experiment began

    @classmethod
    def of(cls, experiments: list[Arrays]) -> "Series":
        """A missing input is held over a short gap. A longer one ends its experiment, and starts another."""
        arrays = {
            name: np.concatenate(
                [part for run in experiments for part in (run[name], run[name][-1:])[: 1 + (name in INPUTS)]]
            )
            for name in experiments[0]
        }
        age = np.concatenate([np.arange(len(run["state"])) for run in experiments])
        rows, unknown = np.arange(len(age)), np.zeros(len(age), bool)
        for name in arrays.keys() & set(INPUTS):
            values = arrays[name].reshape(len(age), -1)
            if (missing := np.isnan(values)).any():
                last = np.maximum.accumulate(np.where(missing, -1, rows[:, None]))
                unknown |= (rows[:, None] - last > np.minimum(age, LONGEST_HOLD)[:, None]).any(1)
                values[:] = np.take_along_axis(values, np.maximum(last, missing.argmin(0)), 0)
        begins = (age == 0) | np.r_[False, unknown[:-1]]
        return cls(arrays, rows - np.maximum.accumulate(rows * begins))

    @property
    def lengths(self) -> np.ndarray:
        """The steps in each experiment."""
        return self.age[np.r_[self.age[1:] == 0, True]]

    def as_run(self) -> Runs:
        """All rows as a single run, whose steps across the joins mean nothing."""
        arrays = {name: array[None, : len(array) - (name in INPUTS)] for name, array in self.arrays.items()}
        return Runs.of(arrays, missing=True)

    def windows(self, steps: int) -> tuple[Arrays, np.ndarray]:
        """Views (rows − steps, frames, ...) of every window, and the first row of each in one experiment."""
        views = {}
        for name, array in self.arrays.items():
            view = np.moveaxis(np.lib.stride_tricks.sliding_window_view(array, steps + 1, 0), -1, 1)
            views[name] = view[:, :-1] if name in INPUTS else view
        return views, np.flatnonzero(self.age >= steps) - steps


def experiments_of(arrays: Mapping[str, Any]) -> list[Arrays]:
    """Each run of RUNS on its own, in time order.

    An array may be a list, with a length for each experiment.
    """
    require(arrays, ["state", "control"], "RUNS")
    roles = [name for name in ROLES if name in arrays]
    if len(counts := {len(arrays[name]) for name in roles}) > 1 or not (count := counts.pop()):
        raise InputError(f"RUNS needs the same number of runs, at least one, in each of {', '.join(roles)}.")
    experiments: list[Arrays] = []
    for i in range(count):
        try:
            run = Runs.of({name: _with_run_axis(arrays[name][i]) for name in roles}, missing=True)
        except InputError as error:
            raise InputError(f"In run {i}, {error}") from None
        experiments.append({name: getattr(run, name)[0].numpy() for name in roles})
        if any(experiments[i][name].shape[1:] != experiments[0][name].shape[1:] for name in roles):
            raise InputError(
                f"Run {i} has values of another shape than run 0. Only their lengths may differ."
            )
    return [experiments[i] for i in time_order(arrays, count)]


def time_order(arrays: Mapping[str, Any], count: int) -> np.ndarray:
    if "start" not in arrays:
        return np.arange(count)
    if (start := np.ravel(arrays["start"])).size != count:
        raise InputError(f"`start` has {start.size} times for {count} runs. Give one each, or none.")
    return start.argsort(kind="stable")


def resampled(run: Arrays, logged: int, substeps: int) -> Arrays:
    """An experiment with `logged` rows to a step, given `substeps` instead.

    Only a step's ends keep their readings.
    """
    whole = Runs.of({name: array[None] for name, array in run.items()}, missing=True)
    coarse, fine = whole.between(0, whole.steps - whole.steps % logged).coarsened(logged), {}
    for name in run:
        fine[name] = values = getattr(coarse, name)[0].numpy().repeat(substeps, 0)
        if name not in INPUTS:
            values[np.arange(len(values)) % substeps > 0] = np.nan
            fine[name] = values[: len(values) - substeps + 1]
    return fine


def overlaps(arrays: Mapping[str, Any], adjacent: bool) -> dict[int, tuple[int, int]]:
    """For each of these equal runs that carries on from within another: that run, and the step in it.

    Such runs are windows of one series, and no more independent than its steps are. With `adjacent`,
    a run that begins where the one before it in time ended counts too.
    """
    state, control = (_signature(arrays[name]) for name in ("state", "control"))
    steps = state[:, :-1] + np.pi * state[:, 1:] + np.sqrt(2) * control
    heads: dict[float, list[int]] = {}
    for i, head in enumerate(steps[:, 0].tolist()):
        heads.setdefault(head, []).append(i)
    found: dict[int, tuple[int, int]] = {}
    shifts, runs = np.isin(steps, steps[:, 0]).T[1:].nonzero()
    for shift, i in zip((shifts + 1).tolist(), runs.tolist(), strict=True):
        # Runs that merely start alike, as at rest, are too many to have carried on from this one.
        j, *others = heads[steps[i, shift]]
        if not others and j != i and j not in found and np.array_equal(steps[i, shift:], steps[j, :-shift]):
            found[j] = i, shift
    if adjacent and "start" in arrays:
        for i, j in pairwise(time_order(arrays, len(steps)).tolist()):
            if state[i, -1] == state[j, 0]:
                found.setdefault(j, (i, steps.shape[1]))
    return found


def stitched(arrays: Mapping[str, Any], carried: dict[int, tuple[int, int]]) -> list[Arrays]:
    """The series from which overlapping windows were cut."""
    runs = experiments_of({name: arrays[name] for name in ROLES if name in arrays})
    following: dict[int, tuple[int, int]] = {}
    for j, (i, shift) in carried.items():
        following.setdefault(i, (j, shift))
    continued, series = {j for j, _ in following.values()}, []
    for i in sorted(time_order(arrays, len(runs)).tolist(), key=continued.__contains__):
        pieces = []
        while runs[i]:  # a run is emptied once it is used, which also ends a cycle
            pieces.append((runs[i], following.get(i, (i, None))[1]))
            runs[i], i = {}, following.get(i, (i, 0))[0]
        if pieces:
            pieces[-1] = pieces[-1][0], None
            series.append(
                {name: np.concatenate([run[name][:end] for run, end in pieces]) for name in pieces[0][0]}
            )
    return series


def interpolated(values: torch.Tensor) -> torch.Tensor:
    """(runs, frames, ...) with each NaN on the line between its neighbours in time, or 0 if it has none."""
    if not (missing := values.isnan()).any():
        return values
    count = values.shape[1]
    at = torch.arange(count, device=values.device).view(-1, *[1] * (values.ndim - 2)).expand_as(values)
    before = at.masked_fill(missing, -1).cummax(1).values
    after = at.masked_fill(missing, count).flip(1).cummin(1).values.flip(1)
    before, after = before.where(before >= 0, after), after.where(after < count, before)
    first, last = (values.gather(1, index.clamp(0, count - 1)) for index in (before, after))
    return first.lerp(last, ((at - before) / (after - before).clamp_min(1)).to(values)).nan_to_num()


def _signature(frames: Any) -> np.ndarray:
    """One number (runs, frames) that tells a frame's values from any others."""
    values = np.asarray(frames)
    values = values.reshape(*values.shape[:2], -1)
    picked = np.nan_to_num(values[..., :: -(-values.shape[2] // 64)].astype(np.float64))
    return (picked * np.sqrt(np.arange(2, 2 + picked.shape[2]))).sum(-1)


def _with_run_axis(run: Any) -> Any:
    return run[None] if hasattr(run, "shape") else [run]
