"""Logs as windows of a history and a horizon.

They are read a piece at a time, so they need not fit in memory.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdeguard.control.data.runs import CHUNK_VALUES, INPUTS, READINGS, Layout, Runs, check_runs, flat
from pdeguard.control.data.series import Series, experiments_of, overlaps, resampled, stitched, time_order
from pdeguard.errors import InputError
from pdeguard.io.arrays import as_array, numeric, require
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import ROLES, Columns
from pdeguard.io.large_runs import kept_on_disk
from pdeguard.io.runs import read_logs
from pdeguard.io.sentinels import without_sentinels
from pdeguard.training.loop import seeded

MAX_STEPS = 2000  # in a plan and its history
LONGEST_HISTORY = 64  # steps, unless the task asks for more
FEWEST_WINDOWS = 5  # one for each fold


@dataclass(frozen=True)
class Logs:
    """Some `rows` of arrays (windows, frames, ...), which may be HDF5 datasets or views of a `series`."""

    arrays: Mapping[str, Any]
    rows: np.ndarray
    history: int = 0  # in the steps of a plan
    substeps: int = 1  # frames in each of those
    series: Series | None = None  # None where each window is a whole run

    @classmethod
    def of(
        cls, arrays: Mapping[str, Any], history: int | None = 0, horizon: int | None = None, substeps: int = 1
    ) -> "Logs":
        """RUNS as windows, with `substeps` frames to a step.

        With no `horizon`, runs of one length are each a window. With no `history`, take what logs can spare.
        """
        require(arrays, ["state", "control"], "RUNS")
        logged = int(arrays.get("substeps", 1))
        present = {name: _stacked(arrays[name]) for name in (*ROLES, "start") if name in arrays}
        if any(isinstance(array, list) for array in present.values()):
            experiments = experiments_of(present)
        else:
            count, steps = check_runs(present)
            if horizon is None and count >= 2 * FEWEST_WINDOWS:
                horizon = steps // logged - (history or 0)
            if horizon is not None and horizon < 1:
                raise InputError(
                    f"A history of {history} steps leaves none of the runs' {steps} to plan. Lower it."
                )
            in_memory = isinstance(present["state"], np.ndarray)
            whole = logged == substeps == 1 and steps == (history or 0) + (horizon or 0)
            carried = overlaps(present, adjacent=not whole) if in_memory and logged == 1 else {}
            history = (history or 0) if whole else history
            if (
                whole
                and not carried
                and not (
                    in_memory and any(np.isnan(present[name]).any() for name in INPUTS if name in present)
                )
            ):
                _check_length(steps)
                order = time_order(present, count) if "start" in present else torch.randperm(count).numpy()
                return cls({name: present[name] for name in ROLES if name in present}, order, history or 0)
            experiments = stitched(present, carried) if carried else experiments_of(present)
        if horizon is None:
            raise InputError(
                "These logs are a series, or runs of unequal length, so they do not say how long a plan is. "
                "Give its steps in the task, as [plant] horizon."
            )
        if substeps != logged:
            experiments = [
                resampled(run, logged, substeps) for run in experiments if len(run["control"]) >= logged
            ]
        return cls._of_series(experiments, history, horizon, substeps)

    @classmethod
    def like(cls, arrays: Mapping[str, Any], layout: Layout, shorter: bool = False) -> "Logs":
        """More logs of a plant, cut as its first were, or with a `shorter` history if they lack that."""
        require(arrays, ["state", "control"], "RUNS")
        history = layout.history
        if shorter and len(arrays["control"]):
            longest = max(map(len, map(np.atleast_1d, arrays["control"][:1000]))) // int(
                arrays.get("substeps", 1)
            )
            history = history if longest >= history + layout.steps else max(0, (longest - layout.steps) // 2)
        with seeded(0):  # their order reaches a margin, and must not depend on the caller's random state
            logs = cls.of(arrays, history, layout.steps, layout.substeps)
        if logs.layout != replace(layout, history=history):
            shapes = (
                ", ".join(f"{name} {getattr(one, name)}" for name in ROLES if one.size(name))
                for one in (logs.layout, layout)
            )
            raise InputError(
                "These runs have {} at each step, and the model has {}. Use the same plant's.".format(*shapes)
            )
        return logs

    @classmethod
    def _of_series(cls, experiments: list, history: int | None, horizon: int, substeps: int) -> "Logs":
        if not experiments:
            raise InputError("No run is as long as one step. Check [table] interval.")
        series = Series.of(experiments)
        lengths = series.lengths // substeps
        if history is None:  # a share of the experiment that a typical row is in, and of all the rows
            typical = int(np.median(np.repeat(lengths, lengths))) if lengths.any() else 0
            history = max(0, min(LONGEST_HISTORY, (typical - horizon) // 2, int(lengths.sum()) // 20))
        _check_length(history + horizon)
        if (lengths - history - horizon + 1).clip(0).sum() < 1:
            raise InputError(
                f"The longest stretch of the logs has {lengths.max()} steps, and a plan with "
                "its history needs "
                f"{history + horizon}. Shorten the horizon or the history, or log for longer."
            )
        views, rows = series.windows((history + horizon) * substeps)
        first = series.arrays["state"][rows + history * substeps].reshape(len(rows), -1)
        rows = rows[(series.age[rows] % substeps == 0) & np.isfinite(first).any(1)]
        return cls(views, rows, history, substeps, series)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "Logs":
        return replace(self, rows=self.rows[index])

    @property
    def layout(self) -> Layout:
        return Layout.of(self[:1].read(), self.history, self.substeps)

    @property
    def shares(self) -> np.ndarray:
        """What each window counts for: the share of its predicted steps that the one before lacks."""
        if self.series is None:
            return np.ones(len(self))
        horizon = self.arrays["control"].shape[1] - self.history * self.substeps
        return np.minimum(np.abs(np.diff(self.rows, prepend=-horizon)) / horizon, 1)

    def check_size(self) -> None:
        """Refuse logs too short to cross-validate a model on."""
        independent, fewest = self.shares.sum(), 2 if self.series else 2 * FEWEST_WINDOWS
        if independent < fewest or len(self) < FEWEST_WINDOWS:
            raise InputError(
                f"The logs hold {math.floor(10 * independent) / 10:g} runs as long as a plan, and checking "
                f"a model needs {fewest}. Log more, or shorten [plant] horizon."
            )

    def spaced(self, most: int) -> np.ndarray:
        """The positions of at most so many windows, spread evenly."""
        return np.linspace(0, len(self) - 1, min(most, len(self))).round().astype(int)

    def holding(self, values: int) -> int:
        """How many windows hold about that many values."""
        return max(1, values // sum(math.prod(array.shape[1:]) for array in self.arrays.values()))

    def read(self) -> Runs:
        """These windows, in their order. A missing reading is NaN."""
        runs = Runs.of({name: _take(array, self.rows) for name, array in self.arrays.items()}, missing=True)
        for name in INPUTS:
            for row in flat(getattr(runs, name)).isnan().any(2).any(1).nonzero().flatten().tolist():
                raise InputError(
                    f"In run {self.rows[row]}, `{name}` is missing. Fill it, or leave the run out."
                )
        return runs

    def chunks(self) -> Iterator[Runs]:
        size = max(2, self.holding(CHUNK_VALUES))
        return (self[start : start + size].read() for start in range(0, len(self), size))

    def ranges(self) -> dict[str, Tensor]:
        """The lowest and highest of each value, over all the logs: (2, values) for each role."""
        found: dict[str, Tensor] = {}
        for chunk in [self.series.as_run()] if self.series else self.chunks():
            for name, frames in chunk.tensors().items():
                low = flat(frames).nan_to_num(torch.inf).amin((0, 1)).double()
                high = flat(frames).nan_to_num(-torch.inf).amax((0, 1)).double()
                before = found.get(name, (low, high))
                found[name] = torch.stack([low.minimum(before[0]), high.maximum(before[1])])
        for name in (*READINGS, *INPUTS):
            for value in (~found[name].isfinite().all(0)).nonzero().flatten().tolist():
                raise InputError(f"Value {value} of `{name}` has no reading in the logs. Leave it out.")
        return found


def logs_of(
    runs: PathLike | Sequence[PathLike] | Mapping[str, Any], table: Columns | None
) -> Mapping[str, Any]:
    """RUNS from a file, from several, or from arrays, with NaN for each number that is no reading."""
    if isinstance(runs, Sequence) and not isinstance(runs, str):
        return _joined(runs, table)
    if not isinstance(runs, Mapping):
        return _read(runs, table)
    logs, notes = dict(runs), list(runs.get("notes", []))
    for role in (role for role in ROLES if role in logs):
        logs[role] = kept_on_disk(role, logs[role], table)
        if isinstance(values := _stacked(logs[role]), list):
            parts = [as_array(part) for part in values]
            if len({part.shape[1:] for part in parts}) > 1 or not all(part.ndim for part in parts):
                continue
            whole, found = without_sentinels(
                numeric(np.concatenate(parts), role, allow_nan=True), role, table, axes=1
            )
            logs[role] = np.split(whole, np.cumsum([len(part) for part in parts[:-1]]))
        elif isinstance(values, np.ndarray):
            logs[role], found = without_sentinels(numeric(values, role, allow_nan=True), role, table, axes=2)
        else:
            continue
        notes += found
    return logs | {"notes": notes}


def _read(file: PathLike, table: Columns | None) -> dict[str, Any]:
    if not isinstance(file, str | os.PathLike):
        raise InputError(
            f"Logs are files, or one dictionary with `state` and `control`, not a {type(file).__name__}. "
            "Save a table first, as with `to_parquet`."
        )
    return read_logs(file, table)


def _joined(files: Sequence[PathLike], table: Columns | None) -> Mapping[str, Any]:
    """Several files' experiments, at the first one's interval, and at their own rate if they share it."""
    if not files:
        raise InputError("Give at least one file of logs.")
    parts = [_read(files[0], table)]
    if interval := parts[0].get("interval"):
        table = (table or Columns()).model_copy(update={"interval": interval})
    parts += [_read(file, table) for file in files[1:]]
    if len({frozenset(part.keys() & ROLES) for part in parts}) > 1:
        raise InputError(
            f"{', '.join(map(str, files))} do not all have the same signals. Give one plant's logs."
        )
    rates = {part["substeps"] for part in parts}
    substeps = rates.pop() if len(rates) == 1 else 1
    runs = [
        resampled(run, part["substeps"], 1) if part["substeps"] != substeps else run
        for part in parts
        for run in experiments_of(part)
    ]
    notes = [f"{file}: {note}" for file, part in zip(files, parts, strict=True) for note in part["notes"]]
    known = {"substeps": substeps, "notes": notes} | ({"interval": interval} if interval else {})
    return {role: [run[role] for run in runs] for role in runs[0]} | known


def _stacked(array: Any) -> Any:
    """An array, one that stays on disk, or a list of runs that differ in length."""
    if isinstance(array, list | tuple):
        if (
            len({np.shape(run)[:1] if hasattr(run, "shape") else len(np.atleast_1d(run)) for run in array})
            > 1
        ):
            return list(array)
    elif (
        hasattr(array, "shape") and not isinstance(array, np.ndarray | Tensor) and not hasattr(array, "dims")
    ):
        return array
    try:
        return as_array(array)
    except ValueError:
        raise InputError("The runs are ragged. Only their lengths may differ.") from None


def _check_length(steps: int) -> None:
    if steps > MAX_STEPS:
        raise InputError(
            f"A plan and its history would have {steps} steps, and the limit is {MAX_STEPS}. "
            "Give a shorter [plant] horizon."
        )


def _take(array: Any, rows: np.ndarray) -> Any:
    """HDF5 reads a list of rows slowly, and in rising order only."""
    return array[rows] if isinstance(array, np.ndarray) else np.stack([array[row] for row in rows])
