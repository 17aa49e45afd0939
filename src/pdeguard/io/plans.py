"""Cases, plans, predictions and replays, as arrays or as tables."""

import math

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io import run_arrays
from pdeguard.io.arrays import Arrays, numeric, require, without_infinities, write_arrays
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import FLAGS, ROLES, Columns
from pdeguard.io.runs import safediffcon_runs
from pdeguard.io.sentinels import without_sentinels

__all__ = ["read_cases", "read_plans", "write_plans"]

# The arrays of a case, and the role of each.
HISTORY = {f"history_{role}": role for role in ROLES}
PRESENT = {"initial": "state", "initial_output": "output", "current_control": "control"}
FUTURE = {"control": "control", "disturbance": "disturbance"}
TARGETS = {"target": "state", "target_output": "output"}
GIVEN = HISTORY | PRESENT | FUTURE | TARGETS
BANDS = tuple(f"{kind}_{role}" for kind in ("predicted", "lower", "upper") for role in ("state", "output"))
OUTCOMES = ("control", "best_effort", *BANDS, "state", "output")


def read_cases(path: PathLike, columns: Columns | None = None) -> Arrays:
    """The cases to plan or to predict.

    Args:
        path: a file of arrays, or a table.
        columns: the task's `[table]`.

    Returns:
        `initial` (cases, ...), whichever other arrays of `GIVEN` the file has, and its labels `case`. Targets
        and history may hold NaN. So may `control` (cases, steps, ...), where one case's is shorter than
        another's, and `disturbance` on those steps. Any further array with a row for each case is kept.
    """
    columns = columns or Columns()
    arrays = _read(path, columns)
    if logged := safediffcon_runs(arrays, path):
        arrays = {"initial": logged["state"][:, 0], "target": logged["state"]}
    require(arrays, ["initial"], path)
    arrays |= {name: without_infinities(arrays[name]) for name in HISTORY if name in arrays}
    cases = {name: numeric(arrays[name], name, allow_nan=True) for name in GIVEN if name in arrays}
    count = len(np.atleast_1d(cases["initial"]))
    labels = {"case": arrays["case"].astype(str)} if "case" in arrays else {}
    run_arrays.check_rows(cases | labels, count, path)
    for name in cases.keys() & (HISTORY | FUTURE):
        if cases[name].ndim < 2:
            raise InputError(f"`{name}` in {path} has shape ({count},), and needs (cases, steps, ...).")
    cases |= _readings(cases, columns, path)
    for name in PRESENT.keys() & cases.keys():
        numeric(cases[name], name)

    control = cases.pop("control", np.full((count, 1), np.nan))
    applied = _given_steps(control)
    if length := np.flatnonzero(applied.any(0)).max(initial=-1) + 1:
        cases["control"] = control[:, :length]
    if "disturbance" in cases:
        forecast = _given_steps(cases["disturbance"])
        if forecast.shape != applied.shape or not length or (applied & ~forecast).any():
            numeric(cases["disturbance"], "disturbance")
    own = {n: array for n, array in arrays.items() if array.shape[:1] == (count,) and n not in OUTCOMES}
    return own | cases | labels


def read_plans(path: PathLike, columns: Columns | None = None) -> Arrays:
    """Plans, a replay or a prediction.

    Args:
        path: a file of arrays, or a table.
        columns: the task's `[table]`.

    Returns:
        Every array of the file: `initial` and `control` at least. Any may hold NaN.
    """
    plans = _read(path, columns or Columns())
    require(plans, ["initial", "control"], path)
    plans |= {name: without_infinities(plans[name]) for name in OUTCOMES if name in plans}
    checked = {n: numeric(plans[n], n, allow_nan=True) for n in (*GIVEN, *OUTCOMES) if n in plans}
    checked |= {name: plans[name].astype(str) for name in ("case", "reason", "plan_id") if name in plans}
    for name in plans.keys() & FLAGS:
        if not np.isin(numeric(plans[name], name), (0, 1)).all():
            raise InputError(f"`{name}` in {path} must be true or false. Use the file as it was written.")
        checked[name] = plans[name].astype(bool)
    run_arrays.check_rows(checked, len(np.atleast_1d(plans["initial"])), path)
    return plans | checked


def write_plans(path: PathLike, arrays: Arrays, columns: Columns | None = None) -> None:
    """Store plans, a prediction, a replay, cases or runs. The file is replaced whole or not at all.

    Args:
        path: its suffix chooses the format.
        arrays: each with a row for each case or run, in physical units.
        columns: the names of the columns, if the file is a table.
    """
    if not run_arrays.is_table(path):
        write_arrays(path, arrays)
        return

    from pdeguard.io.tables.cases import to_columns
    from pdeguard.io.tables.formats import write_table

    write_table(path, to_columns(arrays, columns or Columns()))


def _readings(cases: Arrays, columns: Columns, path: PathLike) -> Arrays:
    """The history with NaN for numbers that are no readings. Anywhere else such a number is an error."""
    checked = {}
    for role in ROLES:
        names = [name for name in cases if GIVEN[name] == role]
        if not names:
            continue
        # All arrays of one role are judged together: one case alone would not show what is usual.
        width = math.gcd(
            *(cases[n][0].size if n in PRESENT | TARGETS else _step_size(cases[n]) for n in names)
        )
        rows = [cases[name].reshape(-1, width) for name in names]
        values = without_sentinels(np.concatenate(rows), role, columns, axes=1)[0]
        for name, part in zip(names, np.split(values, np.cumsum([len(r) for r in rows])), strict=False):
            failed = np.isnan(part).reshape(cases[name].shape) & ~np.isnan(cases[name])
            if name in HISTORY:
                checked[name] = np.where(failed, np.nan, cases[name])
            elif failed.any():
                raise InputError(
                    f"`{name}` in {path} holds {cases[name][failed][0]:g} for case {failed.nonzero()[0][0]}, "
                    "which stands for a failed reading or is not `valid`. Correct it, or remove the case."
                )
    return checked


def _step_size(array: np.ndarray) -> int:
    return math.prod(array.shape[2:])


def _given_steps(array: np.ndarray) -> np.ndarray:
    """Which (cases, steps) have all their values."""
    return ~np.isnan(array).reshape(len(array), -1, _step_size(array)).any(-1)


def _read(path: PathLike, columns: Columns) -> Arrays:
    if not run_arrays.is_table(path):
        return run_arrays.read_ordered(path, columns)

    from pdeguard.io.tables.cases import from_table
    from pdeguard.io.tables.decimals import all_numbers
    from pdeguard.io.tables.formats import read_table

    table = read_table(path, columns.decimal, columns.sheet)
    if all_numbers(table.names) and not all(name in table for name in columns.state):
        table = table.named_for(columns.state)
    return from_table(table, columns)
