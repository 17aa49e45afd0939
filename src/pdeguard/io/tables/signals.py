"""What tables of runs and of cases share: the columns of each signal, and the labels of the rows."""

import math
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from pdeguard.errors import InputError
from pdeguard.io.columns import Columns, key
from pdeguard.io.sentinels import declared_bad
from pdeguard.io.tables.decimals import BLANK
from pdeguard.io.tables.table import DataTable

SWITCH = "(?i)^(false|off)$", "(?i)^(true|on)$"


def numbered(base: str, shape: tuple[int, ...]) -> list[str]:
    """The columns of an array that has no names for its values: `state_0_0`, `state_0_1`, and so on."""
    return ["_".join([base, *map(str, index)]) for index in np.ndindex(shape)]


def read_block(
    table: DataTable, columns: Columns, role: str, prefix: str, past: np.ndarray
) -> np.ndarray | None:
    """The values (rows, ...) in the columns of a role, or None if the table has none of them.

    On the `past` rows, which are logged history, a reading may be bad.
    """
    names, shape = columns.names(role), numbered_shape(table, prefix + role)
    if not any(prefix + name in table for name in names) if names else shape is None:
        return None
    values = []
    for name in names or numbered(role, shape or ()):
        if prefix in ("target_", "track_") and prefix + name not in table:  # an objective need not read all
            values.append(np.full(len(table), np.nan))
        elif prefix:
            values.append(table.numbers(prefix + name))
        else:
            values.append(column := read_readings(table, name, past))
            table.refuse(~past & np.isnan(column) & ~table.matches(name, BLANK), name, "is not a number")
            table.refuse(~past & declared_bad(column, [name], columns), name, "is `bad`, or not `valid`")
    return np.stack(values, -1).reshape(len(table), *((len(names),) if names else shape or ()))


def read_readings(table: DataTable, name: str, wanted: np.ndarray) -> np.ndarray:
    """A column in which words are bad readings. On `wanted` rows a number such as `(1.5)` is an error.

    A column with no numbers may be a switch, whose words stand for 1 and 0.
    """
    values = table.numbers(name, strict=False)
    if np.isnan(values).all():
        values = np.select([table.matches(name, words) for words in SWITCH], range(len(SWITCH)), np.nan)
    if (unread := np.isnan(values) & wanted).any():
        table.refuse(unread & table.matches(name, r"^\PL*\pN\PL*$"), name, "is not a plain number")
    return values


def read_numbered(table: DataTable, base: str) -> np.ndarray | None:
    """The values (rows, ...) in the columns that `numbered` names, or None if there are none."""
    if (shape := numbered_shape(table, base)) is None:
        return None
    return np.stack([table.numbers(name) for name in numbered(base, shape)], -1).reshape(-1, *shape)


def numbered_shape(table: DataTable, base: str) -> tuple[int, ...] | None:
    """The shape of the array whose values are in the columns that `numbered` names, if there are any."""
    found = (re.fullmatch(rf"{re.escape(base)}((_[0-9]+)*)", key(name)) for name in table.names)
    indices = [[int(digits) for digits in match[1].split("_")[1:]] for match in found if match]
    if not indices:
        return None
    shape = tuple(max(axis) + 1 for axis in zip(*indices, strict=False))
    if len(set(map(len, indices))) > 1 or math.prod(shape) > len(indices):
        raise InputError(
            f"The {len(indices)} columns `{base}_...` of {table.path} do not fill an array of shape {shape}. "
            "Number them from 0 with none left out, or name them under [table]."
        )
    return shape


def first_present(table: DataTable, names: Iterable[str]) -> str | None:
    """The first of `names` that is a column of the table."""
    return next((name for name in names if name in table), None)


def group(table: DataTable, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The labels in a column, in order of appearance, and the number of each row's label."""
    text = table.text(name)
    table.refuse(text == "", name, "is empty", "Give every row its label, or remove the row.")
    index, labels = pd.factorize(text)
    return labels.astype(str), index


def refuse_repeats(
    table: DataTable, index: np.ndarray, step: np.ndarray, labels: np.ndarray, noun: str
) -> None:
    """Refuse two rows for one step of one run or case."""
    order = np.lexsort((step, index))
    same = (np.diff(index[order]) == 0) & (np.diff(step[order]) == 0)
    if same.any():
        first, second = order[same.argmax() :][:2]
        raise InputError(
            f"{table.place(second)} repeats {noun} {str(labels[index[first]])!r} and the step of "
            f"{table.place(first)}. Keep one row for each {noun} and step (repeats: {same.sum():,})."
        )
