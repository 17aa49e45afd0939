"""Runs from a table with a row for each run and step."""

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.arrays import Arrays
from pdeguard.io.columns import ROLES, Columns
from pdeguard.io.tables import signals
from pdeguard.io.tables.dates import read_seconds
from pdeguard.io.tables.table import Table

JITTER = 0.1  # of a step: how far a row's time may lie from its instant


def from_rows(table: Table, columns: Columns) -> Arrays:
    label = signals.first_present(table, [columns.run, "case"])
    if label is None:
        raise InputError(
            f"{table.path} has no column {columns.run!r}; it starts with {table.names[:10]}. Under [table], "
            "name the `run` column, or give `time`, `interval` and `window` for one long series."
        )
    rows = _arrange(table, columns, label)
    runs = {}
    for role in ROLES:
        values = signals.read_block(table, columns, role)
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
            columns.names(role) or signals.numbered(role, values.shape[1:]), wrong.T, strict=True
        ):
            table.refuse(cells, name, "is not a finite number", "Fill it in, or remove that run.")
        runs[role] = values[used]
    return runs


def _arrange(table: Table, columns: Columns, label: str) -> np.ndarray:
    """The row (runs, steps + 1) of each run and step. Runs are sorted by label: row order has no effect."""
    labels, index = signals.group(table, label)
    clock = signals.first_present(table, [columns.step, columns.time]) or columns.step
    time = table.numbers(clock) if clock == columns.step else read_seconds(table, columns)
    table.refuse(~np.isfinite(time), clock, "does not place the row in its run")
    signals.refuse_repeats(table, index, time, labels, "run")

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
