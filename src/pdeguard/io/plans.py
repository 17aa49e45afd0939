"""Cases, plans and replays, as arrays or as tables."""

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io import run_layout as layout
from pdeguard.io.arrays import Arrays, numeric, require, without_infinities, write_arrays
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import ROLES, Columns
from pdeguard.io.runs import safediffcon_runs

TARGETS = ("target", "target_output")
KNOWN = (
    "initial",
    "initial_output",
    "current_control",
    "disturbance",
    *(f"history_{role}" for role in ROLES),
)
OUTCOMES = ("control", "best_effort", "predicted_state", "predicted_output", "state", "output")


def read_cases(path: PathLike, columns: Columns | None = None) -> Arrays:
    """`initial` (cases, ...), and whichever of `TARGETS`, `KNOWN` and the labels `case` the file has.

    Only a target may hold NaN. Any further array with a row for each case is kept as it is.
    """
    arrays = _read(path, columns)
    if logged := safediffcon_runs(arrays, path):
        arrays = {"initial": logged["state"][:, 0], "target": logged["state"]}
    require(arrays, ["initial"], path)
    cases = {n: numeric(arrays[n], n, allow_nan=n in TARGETS) for n in (*KNOWN, *TARGETS) if n in arrays}
    if "case" in arrays:
        cases["case"] = arrays["case"].astype(str)
    count = len(np.atleast_1d(cases["initial"]))
    layout.check_rows(cases, count, path)
    own = {n: array for n, array in arrays.items() if array.shape[:1] == (count,) and n not in OUTCOMES}
    return own | cases


def read_plans(path: PathLike, columns: Columns | None = None) -> Arrays:
    """Every array of plans or a replay: `initial` and `control` at least. Any may hold NaN."""
    plans = _read(path, columns)
    require(plans, ["initial", "control"], path)
    plans |= {name: without_infinities(plans[name]) for name in OUTCOMES if name in plans}
    checked = {n: numeric(plans[n], n, allow_nan=True) for n in (*KNOWN, *TARGETS, *OUTCOMES) if n in plans}
    checked |= {name: plans[name].astype(str) for name in ("case", "reason", "plan_id") if name in plans}
    if "accepted" in plans:
        if not np.isin(numeric(plans["accepted"], "accepted"), (0, 1)).all():
            raise InputError(
                f"`accepted` in {path} must be true or false. Use the plans as they were written."
            )
        checked["accepted"] = plans["accepted"].astype(bool)
    layout.check_rows(checked, len(np.atleast_1d(plans["initial"])), path)
    return plans | checked


def write_plans(path: PathLike, arrays: Arrays, columns: Columns | None = None) -> None:
    """Store plans, a replay, cases or runs, in the format that the suffix names."""
    if not layout.is_table(path):
        write_arrays(path, arrays)
        return

    from pdeguard.io.tables.cases import to_columns
    from pdeguard.io.tables.files import write_table

    write_table(path, to_columns(arrays, columns or Columns()))


def _read(path: PathLike, columns: Columns | None) -> Arrays:
    columns = columns or Columns()
    if not layout.is_table(path):
        return layout.read_ordered(path, columns)

    from pdeguard.io.tables.cases import from_table
    from pdeguard.io.tables.files import read_table

    return from_table(read_table(path, columns.decimal), columns)
