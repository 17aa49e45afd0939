"""Logged runs, from arrays, from a table with a row for each run and step, or from a historian's series."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io import run_layout as layout
from pdeguard.io.arrays import Arrays, numeric, read_dimensions, require
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import ROLES, Columns

if TYPE_CHECKING:
    from pdeguard.io.delimited import Table

JITTER = 0.1  # of a step: how far a row's time may lie from its instant


def read_runs(path: PathLike, columns: Columns | None = None, history: int = 0) -> Arrays:
    """Finite `state` (runs, steps + 1, ...) and `control` (runs, steps, ...), and `output` and `disturbance`.

    A historian's series is cut into runs of `history + columns.window` steps. These come with their `start`
    in seconds, since neighbours must not be split at random, and with `notes` on what was left out.
    """
    columns = columns or Columns()
    if not layout.is_table(path):
        return _checked(_from_arrays(path, columns), path)

    from pdeguard.io.delimited import read_table
    from pdeguard.io.historian import read_series

    table = read_table(path, columns.decimal)
    if columns.interval and columns.window:
        return read_series(table, columns, columns.interval, history + columns.window)
    return _checked(_from_rows(table, columns), path)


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


def _from_rows(table: Table, columns: Columns) -> Arrays:
    label = layout.first_present(table, [columns.run, "case"])
    if label is None:
        raise InputError(
            f"{table.path} has no column {columns.run!r}; it starts with {table.names[:10]}. Under [table], "
            "name the `run` column, or give `time`, `interval` and `window` for one long series."
        )
    rows = _arrange(table, columns, label)
    runs = {}
    for role in ROLES:
        values = layout.read_block(table, columns, role)
        if values is None:
            if columns.names(role):
                table.column(columns.names(role)[0])  # raises, with the nearest name
            if role in ("state", "control"):
                raise InputError(
                    f"Name the {role} columns of {table.path} in the task file, as `{role} = [...]` under "
                    f"[table]. The table starts with {table.names[:10]}."
                )
            continue
        used = rows if role in ("state", "output") else rows[:, :-1]
        wrong = ~np.isfinite(values.reshape(len(table), -1)) & np.isin(np.arange(len(table)), used)[:, None]
        for name, cells in zip(
            columns.names(role) or layout.numbered(role, values.shape[1:]), wrong.T, strict=True
        ):
            table.refuse(cells, name, "is not a finite number", "Fill it in, or remove that run.")
        runs[role] = values[used]
    return runs


def _arrange(table: Table, columns: Columns, label: str) -> np.ndarray:
    """The row (runs, steps + 1) of each run and step. Runs are sorted by label: row order has no effect."""
    from pdeguard.io.stamps import read_seconds

    labels, index = layout.group(table, label)
    clock = layout.first_present(table, [columns.step, columns.time]) or columns.step
    time = table.numbers(clock) if clock == columns.step else read_seconds(table, columns)
    table.refuse(~np.isfinite(time), clock, "does not place the row in its run")
    layout.refuse_repeats(table, index, time, labels, "run")

    rank = np.lexsort((labels, np.char.str_len(labels))).argsort()  # "9" comes before "10"
    order = np.lexsort((time, rank[index]))
    later = order[1:][np.diff(index[order]) == 0]
    advance = np.diff(time[order])[np.diff(index[order]) == 0]
    if not len(advance):
        raise InputError(f"Every run of {table.path} has one row. Check that {label!r} names the run.")
    usual = np.quantile(advance, 0.5, method="lower")
    if (uneven := np.abs(advance / usual - 1) > JITTER).any():
        row = later[uneven.argmax()]
        raise InputError(
            f"{table.place(row)}: {clock!r} advances by {advance[uneven.argmax()]:g} in run "
            f"{str(labels[index[row]])!r}, where it usually advances by {usual:g} ({uneven.sum():,} such "
            "rows). Add the missing steps, or remove those runs."
        )
    lengths = np.bincount(index)
    common = np.bincount(lengths).argmax()
    if (odd := lengths != common).any():
        raise InputError(
            f"Run {str(labels[odd.argmax()])!r} of {table.path} has {lengths[odd.argmax()]} rows, and most "
            f"have {common} ({odd.sum():,} of {len(labels):,} runs differ). Cut them to one length, or "
            "remove those."
        )
    return order.reshape(len(labels), common)
