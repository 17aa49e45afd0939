"""The rows of a long table, arranged on a grid by the columns that say where and when each row is."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pdeguard.errors import InputError
from pdeguard.io.gridded.names import TEMPORAL, role_of_name
from pdeguard.io.gridded.stored import Stored
from pdeguard.io.tables import decimals
from pdeguard.io.tables.dates import in_time_order
from pdeguard.io.tables.table import DataTable

_PRIORITY = ("batch", "time", "lead", "latitude", "longitude", "plane", "level", "vertical", "index", None)
_POSITION = ("latitude", "longitude", "plane")
_SPARSEST = 4  # grid points for each row, beyond which the rows are not on a grid


@dataclass(frozen=True)
class KeyAxis:
    """An axis of the grid: each row's place along it, and the coordinates of those places."""

    name: str
    codes: np.ndarray
    coordinates: list[Stored]

    @property
    def size(self) -> int:
        return int(self.codes.max()) + 1


def holds_numbers(table: DataTable, name: str) -> bool:
    """Whether a column is one of numbers, if perhaps with a few faults."""
    return bool(
        2 * np.isfinite(table.numbers(name, strict=False)).sum()
        > (~table.matches(name, decimals.BLANK)).sum()
    )


def find_keys(table: DataTable, names: list[str]) -> list[KeyAxis]:
    """The fewest of the columns `names` that tell all rows apart. Those named like an axis go first."""
    keys: list[KeyAxis] = []
    for name in sorted(names, key=lambda name: _PRIORITY.index(role_of_name(name))):
        role, found = role_of_name(name), _count(keys)
        places = [key for key in keys if role_of_name(key.name) in _POSITION]
        first_time = role in TEMPORAL and not any(role_of_name(key.name) in TEMPORAL for key in keys)
        if found == len(table) and not (first_time or (role in _POSITION and places)):
            continue
        key = _key(table, name, strict=role is not None and found < len(table))
        if role is None:
            wanted = _count([*keys, key]) >= 1.5 * found and (2 * key.size <= len(table) or not keys)
            wanted &= bool(name) or len(names) == 1  # a column with no name numbers the rows
        elif role in _POSITION and places and key.size > 1 and _count([*places, key]) == _count(places):
            wanted = True  # the second coordinate of scattered points
        else:
            wanted = _count([*keys, key]) > found or (first_time and len(table) == 1)
        if wanted:
            keys.append(key)
    if keys and _count(keys) < len(table):
        row = int(pd.Series(_joint(keys)).duplicated().argmax())
        shared = ", ".join(key.name for key in keys)
        raise InputError(f"{table.place(row)} has the same {shared} as a line above it. Remove one of them.")
    return _merge_scattered(table, keys)


def arrange(keys: list[KeyAxis]) -> np.ndarray:
    """The row at each point of the grid, or -1 where there is none."""
    rows = np.full([key.size for key in keys], -1)
    rows[tuple(key.codes for key in keys)] = np.arange(len(keys[0].codes))
    return rows


def _key(table: DataTable, name: str, *, strict: bool) -> KeyAxis:
    if holds_numbers(table, name):
        values = table.numbers(name, strict=strict)
        table.refuse(~np.isfinite(values) & strict, name, "gives the row no place on the grid")
    else:
        values = _dates(table, name)
    codes, points = pd.factorize(values, sort=values.dtype.kind == "f", use_na_sentinel=False)
    return KeyAxis(name, codes, [Stored(name, np.asarray(points), (name,))])


def _dates(table: DataTable, name: str) -> np.ndarray:
    """Seconds for a column of dates. Other text stays as it is, in the order of the file."""
    if role_of_name(name) not in TEMPORAL:
        return table.text(name)
    dated = table.matches(name, r"\d")
    table.refuse(~dated & dated.any(), name, "is not a time", "Remove the row.")
    codes, stamps = pd.factorize(table.text(name))
    seconds = in_time_order(list(stamps), table.path)
    return table.text(name) if seconds is None else seconds[codes]


def _joint(keys: list[KeyAxis]) -> np.ndarray:
    """One code for each combination of the keys."""
    joint = np.zeros(1, int)
    for key in keys:
        joint = pd.factorize(joint * key.size + key.codes)[0]
    return joint


def _count(keys: list[KeyAxis]) -> int:
    return int(_joint(keys).max()) + 1


def _merge_scattered(table: DataTable, keys: list[KeyAxis]) -> list[KeyAxis]:
    """Points that do not fill a grid of their coordinates become one axis of cells."""
    places = [key for key in keys if role_of_name(key.name) in _POSITION]
    if len(places) > 1 and math.prod(key.size for key in places) > _SPARSEST * _count(places):
        codes = _joint(places)
        rows = np.unique(codes, return_index=True)[1]
        where = [Stored(key.name, key.coordinates[0].data[key.codes[rows]], ("cell",)) for key in places]
        keys = [key for key in keys if role_of_name(key.name) not in _POSITION] + [
            KeyAxis("cell", codes, where)
        ]
    if (points := math.prod(key.size for key in keys)) > _SPARSEST * len(table):
        raise InputError(
            f"The {len(table):,} rows of {table.path} fill little of the {points:,} combinations of "
            f"{', '.join(key.name for key in keys)}. Put every time on the same grid."
        )
    return keys
