"""When each row of a log was read, and in which experiment."""

import re
from typing import NamedTuple

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.columns import Columns, key
from pdeguard.io.tables import signals
from pdeguard.io.tables.dates import holds_dates, read_seconds
from pdeguard.io.tables.table import DataTable

from .timeline import DRIFT, JITTER

TIME_NAME = re.compile(
    r"(t|(.*_)?(time|zeit|date|datum|datetime|time_?stamp|elapsed)|sec(ond)?s?|min(ute)?s|hours|days)"
    r"(_?[(\[/].*|_(m?s|sec|seconds|min|h|utc))?"
)


class Clock(NamedTuple):
    """The `time` of each row, which is NaN where it is unknown, and the column that it comes from."""

    time: np.ndarray
    column: str | None = None  # None where rows are counted
    in_seconds: bool = False  # or else in steps
    dated: bool = False


def read_labels(table: DataTable, columns: Columns) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """The labels of the runs in sorted order, and the number of each row's run; None for one series."""
    name = columns.run if columns.is_named("run") else signals.first_present(table, ["run", "case"])
    if not name:
        return None, None
    labels, index = signals.group(table, name)
    order = np.lexsort((labels, np.char.str_len(labels)))  # "9" comes before "10"
    return labels[order], order.argsort()[index]


def read_clock(table: DataTable, columns: Columns, run: np.ndarray | None) -> Clock:
    """The time column or the step column. Without either, the rows of each `run` are evenly spaced."""
    settings = ["step", "time"] if run is not None and not columns.interval else ["time", "step"]
    named = [setting for setting in settings if columns.is_named(setting) and getattr(columns, setting)]
    present = [setting for setting in settings if (name := getattr(columns, setting)) and name in table]
    if found := named or present:
        name = getattr(columns, found[0])
        return _timed(table, name, columns) if found[0] == "time" else Clock(table.numbers(name), name)
    if columns.tag:
        table.column(columns.time)  # raises: readings of several tags cannot be matched without it
    run = np.zeros(len(table), int) if run is None else run
    order = run.argsort(kind="stable")
    count = np.empty(len(table))
    count[order] = np.arange(len(table)) - np.searchsorted(run[order], run[order])
    if np.all(np.diff(run) >= 0):
        count += table.empty_above
    return (columns.time and _unnamed_clock(table, columns, order, run)) or Clock(count)


def split_at_restarts(time: np.ndarray, run: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The experiment of each row: its run, which is split wherever the clock starts again.

    The rows stand in the file's order within each run, and `values` are those of one signal. A clock that
    goes back has started again if the stretches between such falls interleave in time. Rows that are merely
    shuffled, late or exported twice change stretch only about as often as they fall.
    """
    rows = np.flatnonzero(~np.isnan(values))
    advance = np.where(np.diff(run[rows]) == 0, np.diff(time[rows]), 0)
    direction = -1 if (advance < 0).sum() > (advance > 0).sum() else 1  # the newest may come first
    if not (direction * advance < 0).any():
        return run
    rows = rows[np.sort(np.unique(np.c_[run[rows], time[rows], values[rows]], axis=0, return_index=True)[1])]
    within = np.diff(run[rows]) == 0
    falls = within & (direction * np.diff(time[rows]) < 0)
    stretch = np.r_[0, np.cumsum(falls)][np.lexsort((time[rows], run[rows]))]
    if np.count_nonzero(np.diff(stretch)[within]) <= 4 * falls.sum():
        return run
    starts = np.diff(run, prepend=run[0]) != 0
    for before, after in zip(rows[:-1][falls], rows[1:][falls], strict=True):
        starts[before + 1 + (direction * np.diff(time[before : after + 1])).argmin()] = True
    return np.cumsum(starts)


def _timed(table: DataTable, name: str, columns: Columns) -> Clock:
    seconds, dated = read_seconds(table, name, columns)
    return Clock(seconds, name, in_seconds=True, dated=dated)


def _unnamed_clock(table: DataTable, columns: Columns, order: np.ndarray, run: np.ndarray) -> Clock | None:
    """Refuse to count rows where a column that the task does not name says that they are not one step apart.

    Dates that agree with the count are returned, for their calendar.
    """
    used = {key(name) for names in columns.signals().values() for name in (*names, columns.run)}
    within = np.diff(run[order]) == 0
    for position, name in enumerate(table.names):
        dated = key(name) not in used and holds_dates(table, name)
        timed = dated or bool(TIME_NAME.fullmatch(key(name)))
        if key(name) in used or not (timed or (position == 0 and name == "0")):
            continue
        clock = _timed(table, name, columns) if dated else Clock(table.numbers(name, strict=False))
        spacing = np.diff(clock.time[order])[within]
        if not dated and not max((spacing > 0).sum(), (spacing < 0).sum()) > 0.75 * len(spacing):
            continue  # such as a temperature T
        if not spacing.any():
            continue  # such as the day of the export
        usual = np.median(spacing)
        if not (usual > 0 and np.all(np.abs(spacing - usual) <= 2 * JITTER * usual)):
            fault = "does not advance evenly"
        elif timed and columns.interval and abs(spacing.mean() / columns.interval - 1) > DRIFT:
            fault = f"advances by {usual:g} where `interval` is {columns.interval:g}"
        elif dated:
            return clock
        else:
            continue
        raise InputError(
            f"Column {name!r} of {table.path} looks like a clock, and {fault}. Under [table], set "
            f'`time = "{name}"` if it holds seconds or dates, `step = "{name}"` if it counts in another '
            'unit, or `time = ""` if the rows are one step apart whatever it says.'
        )
    return None
