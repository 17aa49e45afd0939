"""The columns of a wide table, which together hold one field: `0.0, 0.1`, `x=0.0, x=0.1` or `u_0, u_1`."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.gridded.names import HORIZONTAL, TEMPORAL, role_of_name
from pdeguard.io.gridded.stored import POINTS, UNNAMED, Stored
from pdeguard.io.tables import decimals
from pdeguard.io.tables.dates import in_time_order
from pdeguard.io.tables.table import DataTable

_NUMBERED = re.compile(r"(.*?)[\s_=:@(\[]*([-+\u2212]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?)[)\]]?")
_DATED = re.compile(r"\d{4}-\d\d$|\d+([-/.])\w+\1\d+")


@dataclass(frozen=True)
class WideField:
    """A field's name, the positions of its columns, and the axis that runs across them."""

    name: str
    columns: list[int]
    axis: Stored


def find_wide_fields(table: DataTable) -> list[WideField]:
    """Each run of columns whose names differ only in a number, or are dates."""
    if dated := _dated_series(table):
        return [dated]
    numbered: dict[str, dict[int, float]] = {}
    for position, name in enumerate(table.names):
        if match := _NUMBERED.fullmatch(unicodedata.normalize("NFKC", name)):
            number = float(match[2].replace(",", ".").replace("\u2212", "-"))
            numbered.setdefault(match[1].lower(), {})[position] = number
    others = {role_of_name(name) for name in table.names if not _NUMBERED.fullmatch(name)}
    timed, placed = bool(others & {*TEMPORAL}), bool(others & {*HORIZONTAL, "vertical"})
    series = []
    for prefix, numbers in numbered.items():
        if len(numbers) < 2 or (prefix and timed and placed):  # beside t and x, u1 and u2 are two fields
            continue
        points = np.array([*numbers.values()])
        if prefix and all(table.names[k].lower().startswith(f"{prefix}-") for k in numbers):
            points = -points  # day-1, day-2: a hyphen, and no minus
        axis = prefix if role_of_name(prefix) else "time" if placed and not timed else "x"
        numbers_cells = role_of_name(axis) == "plane" and points[0] in (0, 1) and (np.diff(points) == 1).all()
        axis, attrs = ("cell", {POINTS: "cells"}) if numbers_cells else (axis, {})
        name = prefix if prefix and not role_of_name(prefix) else UNNAMED
        series.append(WideField(name, [*numbers], Stored(axis, points, (axis,), attrs)))
    for one in series:
        _refuse_strays(table, one, {column for other in series for column in other.columns})
    return series


def _dated_series(table: DataTable) -> WideField | None:
    columns = [position for position, name in enumerate(table.names) if _DATED.match(name)]
    seconds = in_time_order([table.names[k] for k in columns], table.path) if len(columns) > 1 else None
    if seconds is None:
        return None
    series = WideField(UNNAMED, columns, Stored("time", seconds, ("time",)))
    _refuse_strays(table, series, set(columns))
    return series


def _refuse_strays(table: DataTable, series: WideField, taken: set[int]) -> None:
    """A column whose heading is garbled would be left out of the total."""
    first, last = series.columns[0], series.columns[-1]
    for position in range(max(first - 1, 0), min(last + 2, len(table.names))):
        name = table.names[position]
        if position in taken or role_of_name(name) or (position == 0 and not name):
            continue
        rest = name.lower().removeprefix(series.name)
        alike = not name or (re.search(r"\d", rest) and not re.search(r"[^\W\d_]{2}", rest))
        among = first < position < last and len(series.columns) > (last - first) / 2
        if among or alike or name.startswith("#"):
            raise InputError(
                f"Column {position + 1} of {table.path}, {name!r}, stands with those from "
                f"{table.names[first]!r} to {table.names[last]!r}, but is not named like them. "
                "Correct its heading, or give it a plain name and put it first or last."
            )


def with_header(table: DataTable) -> DataTable:
    """The table with its first line as a row of values, if it is a matrix that has no header."""
    indexed = not table.names[0] and decimals.matches(table.columns[0], ".").all()  # as pandas writes one
    if indexed or not decimals.all_numbers(table.names):
        return table
    matrix = table.headless()
    values = np.stack([matrix.numbers(name) for name in matrix.names], -1)
    rising = [(np.diff(row) > 0).all() for row in values[:2]]
    if table.names == matrix.names or (rising[0] and not rising[1]):  # the first line holds positions
        return table
    if _is_even(values[0]) and not _is_even(values[1]):
        raise InputError(
            f"The first line of {table.path} may hold positions or values. Add a first column `t` if they "
            "are positions, or else a line of names such as u_0,u_1,..."
        )
    if _is_grid(values[:, 0]) and not _is_grid(values[:, -1]):
        raise InputError(
            f"{table.path} has no header, and its first column may hold times or positions. Add a line of "
            "names, such as t,x,u for a row at each point, or t,0.0,0.1,... for a row at each time."
        )
    return matrix


def _is_grid(column: np.ndarray) -> bool:
    return len(column) > 2 and _is_even(np.unique(column), least=2)


def _is_even(points: np.ndarray, least: int = 4) -> bool:
    steps = np.diff(points)
    return len(points) >= least and bool(np.ptp(steps) < 1e-3 * abs(steps.mean()))
