"""Logs of a plant, from a file of arrays or from a table."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io import run_arrays
from pdeguard.io.arrays import Arrays, numeric, read_dimensions, require, without_infinities
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import HELD, ROLES, Columns
from pdeguard.io.sentinels import without_sentinels

if TYPE_CHECKING:
    from pdeguard.io.tables.logs.readings import Log

__all__ = ["read_logs", "read_runs"]


def read_logs(path: PathLike, columns: Columns | None = None) -> dict[str, Any]:
    """Logs as they are: whole experiments, with NaN for each reading that is missing or bad.

    Args:
        path: a file of arrays, or a table.
        columns: the task's `[table]`.

    Returns:
        `state`, `control` and, if logged, `output` and `disturbance`: each one array (runs, steps + 1, ...)
        or (runs, steps, ...), or a list with an array for each experiment where their lengths differ.
        `substeps`: how many of those steps make one `interval`. Each experiment has whole intervals.
        `interval`, where it is known: the seconds in one step of a plan.
        `start` (runs,), where it is known: each experiment's first instant, in seconds.
        `dated`: whether `start` counts from 1970.
        `notes`: a list of sentences on what was left out.
    """
    columns = columns or Columns()
    log = _open(path, columns)
    if not isinstance(log, dict):
        from pdeguard.io.tables.logs.resampling import experiments

        return experiments(log)
    notes: list[str] = []
    for role in (role for role in ROLES if role in log):
        values = numeric(without_infinities(log[role]), role, allow_nan=True)
        log[role], found = without_sentinels(values, role, columns, axes=2)
        notes += found
    interval = {"interval": columns.interval} if columns.interval else {}
    return log | interval | {"substeps": 1, "dated": False, "notes": notes}


def read_runs(path: PathLike, columns: Columns | None = None, history: int = 0) -> Arrays:
    """Finite runs of one length, at the instants of a plan.

    Args:
        path: a file of arrays, or a table.
        columns: the task's `[table]`. With `window`, a table is cut into runs that avoid its gaps.
        history: how many steps those runs have before their `window`.

    Returns:
        `state` (runs, steps + 1, ...), `control` (runs, steps, ...) and, if logged, `output` and
        `disturbance`. Runs that were cut come with their `start` in seconds, since neighbours must not be
        split at random, and with `notes` on what was left out.
    """
    columns = columns or Columns()
    log = _open(path, columns)
    if isinstance(log, dict):
        return log | {role: _complete(log[role], role, columns) for role in ROLES if role in log}

    from pdeguard.io.tables.logs.finite_runs import whole_runs, windows

    return windows(log, history + columns.window) if columns.window else whole_runs(log)


def safediffcon_runs(arrays: Arrays, source: PathLike) -> Arrays:
    """The runs in SafeDiffCon's Burgers layout, `SPLIT/pde_11-128` and `SPLIT/pde_11-128_f`, if any."""
    names = [name for name in arrays if re.fullmatch(r"(.*/)?pde_\d+-\d+", name)]
    if len(names) > 1:
        raise InputError(
            f"{source} holds several sets of runs: {names}. Save the one to use in its own file."
        )
    require(arrays, [f"{name}_f" for name in names], source)
    return {"state": arrays[names[0]], "control": arrays[f"{names[0]}_f"]} if names else {}


def _open(path: PathLike, columns: Columns) -> "Log | Arrays":
    """The arrays of runs, or the log in a table. Vectors in a file of arrays are a table's columns."""
    arrays = None
    if not run_arrays.is_table(path):
        arrays = run_arrays.read_ordered(path, columns)
        arrays = safediffcon_runs(arrays, path) | arrays
        if not _holds_vectors(arrays, columns):
            return _checked(_from_arrays(arrays, path), path)

    from pdeguard.io.tables.formats import read_table, table_of_vectors
    from pdeguard.io.tables.logs.readings import Log

    table = (
        read_table(path, columns.decimal, columns.sheet) if arrays is None else table_of_vectors(path, arrays)
    )
    names = [name for names in columns.signals().values() for name in names]
    return Log(table.named_for([columns.value] if columns.tag else names), columns)


def _complete(array: np.ndarray, role: str, columns: Columns) -> np.ndarray:
    values = numeric(array, role)
    if (failed := np.isnan(without_sentinels(values, role, columns, axes=2)[0])).any():
        raise InputError(
            f"`{role}` holds a failed reading in {failed.sum():,} places, first {values[failed][0]:g} in run "
            f"{failed.nonzero()[0][0]}. Repair or remove them."
        )
    return values


def _holds_vectors(arrays: Arrays, columns: Columns) -> bool:
    if "state" not in arrays:
        return bool(columns.state)
    return all(name in arrays and arrays[name].shape[1:] in ((), (1,)) for name in ("state", "control"))


def _checked(runs: Arrays, source: PathLike) -> Arrays:
    state = runs["state"]
    if state.ndim < 2 or state.shape[1] < 2:
        raise InputError(f"`state` in {source} has shape {state.shape}, and needs (runs, steps + 1, ...).")
    count, frames = state.shape[:2]
    run_arrays.check_rows(runs, count, source)
    for name in runs.keys() & ROLES:
        if runs[name].shape[:2] != (count, length := frames - (name in HELD)):
            raise InputError(
                f"`{name}` in {source} has shape {runs[name].shape}. Beside `state` {state.shape} it needs "
                f"({count}, {length}, ...): control k holds from state k to state k + 1."
            )
    if "start" not in runs:
        return runs
    if runs["start"].size != count:
        raise InputError(f"`start` in {source} has shape {runs['start'].shape}. Give one time for each run.")
    return runs | {"start": numeric(runs["start"], "start").ravel()}


def _from_arrays(arrays: Arrays, path: PathLike) -> Arrays:
    require(arrays, ["state", "control"], path)
    runs = {name: arrays[name] for name in (*ROLES, "start") if name in arrays}
    dimensions = read_dimensions(path)
    for name in runs.keys() & HELD:
        # On the state's own time axis there is one value too many: the last, which acts on no logged state.
        if runs[name].ndim > 1 and runs[name].size and runs[name].shape[:2] == runs["state"].shape[:2]:
            shared = set(dimensions.get(name, ())) & set(dimensions.get("state", ()))
            if len(shared) >= 2 or np.isnan(numeric(runs[name][:, -1], name, allow_nan=True)).all():
                runs[name] = runs[name][:, :-1]
    return runs
