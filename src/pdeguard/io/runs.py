"""Logged runs, from arrays, from a table with a row for each run and step, or from a historian's series."""

import re

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io import run_layout as layout
from pdeguard.io.arrays import Arrays, numeric, read_dimensions, require
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import ROLES, Columns


def read_runs(path: PathLike, columns: Columns | None = None, history: int = 0) -> Arrays:
    """Finite `state` (runs, steps + 1, ...) and `control` (runs, steps, ...), and `output` and `disturbance`.

    A historian's series is cut into runs of `history + columns.window` steps. These come with their `start`
    in seconds, since neighbours must not be split at random, and with `notes` on what was left out.
    """
    columns = columns or Columns()
    if not layout.is_table(path):
        return _checked(_from_arrays(path, columns), path)

    from pdeguard.io.tables.files import read_table
    from pdeguard.io.tables.historian import read_series
    from pdeguard.io.tables.runs import from_rows

    table = read_table(path, columns.decimal)
    if columns.interval and columns.window:
        return read_series(table, columns, columns.interval, history + columns.window)
    return _checked(from_rows(table, columns), path)


def safediffcon_runs(arrays: Arrays, source: PathLike) -> Arrays:
    """The runs in SafeDiffCon's Burgers layout, `SPLIT/pde_11-128` and `SPLIT/pde_11-128_f`, if any."""
    names = [name for name in arrays if re.fullmatch(r"(.*/)?pde_\d+-\d+", name)]
    if len(names) > 1:
        raise InputError(
            f"{source} holds several sets of runs: {names}. Save the one to use in its own file."
        )
    require(arrays, [f"{name}_f" for name in names], source)
    return {"state": arrays[names[0]], "control": arrays[f"{names[0]}_f"]} if names else {}


def _checked(runs: Arrays, source: PathLike) -> Arrays:
    state = runs["state"]
    if state.ndim < 2 or state.shape[1] < 2:
        raise InputError(f"`state` in {source} has shape {state.shape}, and needs (runs, steps + 1, ...).")
    count, frames = state.shape[:2]
    layout.check_rows(runs, count, source)
    lengths = {"output": frames, "control": frames - 1, "disturbance": frames - 1}
    for name, length in lengths.items():
        if name in runs and runs[name].shape[:2] != (count, length):
            raise InputError(
                f"`{name}` in {source} has shape {runs[name].shape}. Beside `state` {state.shape} it needs "
                f"({count}, {length}, ...): control k holds from state k to state k + 1."
            )
    return {name: numeric(array, name) for name, array in runs.items()}


def _from_arrays(path: PathLike, columns: Columns) -> Arrays:
    arrays = layout.read_ordered(path, columns)
    arrays = safediffcon_runs(arrays, path) | arrays
    require(arrays, ["state", "control"], path)
    runs = {name: arrays[name] for name in (*ROLES, "start") if name in arrays}
    dimensions = read_dimensions(path)
    for name in {"control", "disturbance"} & runs.keys():
        # On the state's own time axis there is one value too many: the last, which acts on no logged state.
        if runs[name].ndim > 1 and runs[name].size and runs[name].shape[:2] == runs["state"].shape[:2]:
            shared = set(dimensions.get(name, ())) & set(dimensions.get("state", ()))
            if len(shared) >= 2 or np.isnan(numeric(runs[name][:, -1], name, allow_nan=True)).all():
                runs[name] = runs[name][:, :-1]
    return runs
