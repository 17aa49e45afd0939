"""What runs, cases and plans share: finding their arrays in a file, and their columns in a table."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.arrays import (
    ARRAY_SUFFIXES,
    TABLE_SUFFIXES,
    Arrays,
    check_suffix,
    read_arrays,
    read_dimensions,
)
from pdeguard.io.atomic import PathLike
from pdeguard.io.columns import Columns, key

if TYPE_CHECKING:
    from pdeguard.io.delimited import Table

SUFFIXES = ARRAY_SUFFIXES + TABLE_SUFFIXES
RUN_AXIS = re.compile(r"(runs?|cases?|samples?|episodes?|batch|trajector(y|ies))(_id|_index)?")
STEP_AXIS = re.compile(r"(.*_)?(t|time|times|steps?|frames?)(_\D*)?")


def is_table(path: PathLike) -> bool:
    """Whether a path names a table or a file of arrays. Any other suffix is an error."""
    return check_suffix(path, SUFFIXES) in TABLE_SUFFIXES


def read_ordered(path: PathLike, columns: Columns) -> Arrays:
    """A file's arrays. Where their axes have names, runs come first and steps second."""
    arrays, dimensions = read_arrays(path), read_dimensions(path)
    space = dimensions.get("state", dimensions.get("initial", ()))

    def rank(axis: str) -> int:
        if axis == columns.run.lower() or RUN_AXIS.fullmatch(axis):
            return -2
        if axis in (columns.step.lower(), columns.time.lower()) or STEP_AXIS.fullmatch(axis):
            return -1
        return space.index(axis) if axis in space else len(space)

    for name, axes in dimensions.items():
        ranks = [rank(axis) for axis in axes]
        if -2 in ranks and (-1 in ranks or set(axes) <= set(space)):
            arrays[name] = arrays[name].transpose(np.argsort(ranks, kind="stable"))
        elif -2 in ranks:  # an axis of unknown name may count the steps, so the rest keep their order
            arrays[name] = np.moveaxis(arrays[name], ranks.index(-2), 0)
        elif ranks[:1] == [-1] and len(axes) > 1 and name in ("state", "control"):
            raise InputError(
                f"The axes of `{name}` in {path} are {axes}, and none is known to count the runs. "
                "Name that one `run`, or give its name as `run` under [table]."
            )
    return arrays


def check_rows(arrays: Arrays, count: int, source: PathLike) -> None:
    """Refuse arrays that do not have one entry for each of `count` runs or cases."""
    for name, array in arrays.items():
        if array.shape[:1] != (count,) or array.size == 0:
            raise InputError(
                f"`{name}` in {source} has shape {array.shape}. It must not be empty, and its first axis "
                f"must count the {count:,} runs or cases."
            )


def numbered(base: str, shape: tuple[int, ...]) -> list[str]:
    """The columns of an array that has no names for its values: `state_0_0`, `state_0_1`, and so on."""
    return ["_".join([base, *map(str, index)]) for index in np.ndindex(shape)]


def read_block(table: Table, columns: Columns, role: str, prefix: str = "") -> np.ndarray | None:
    """The values (rows, ...) in the columns of a role, or None if the table has none of them."""
    if names := columns.names(role):
        if not any(prefix + name in table for name in names):
            return None
        optional = prefix in ("target_", "track_")  # an objective need not read every column
        absent = np.full(len(table), np.nan)
        read = (absent if optional and prefix + n not in table else table.numbers(prefix + n) for n in names)
        values = np.stack(list(read), -1)
        for name, column in zip(names, values.T, strict=True):
            if not prefix:
                table.refuse(is_bad(column, name, columns), name, "is `bad`, or outside its `valid` range")
        return values
    return read_numbered(table, prefix + role)


def read_numbered(table: Table, base: str) -> np.ndarray | None:
    """The values (rows, ...) in the columns that `numbered` names, or None if there are none."""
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
    return np.stack([table.numbers(name) for name in numbered(base, shape)], -1).reshape(-1, *shape)


def is_bad(values: np.ndarray, name: str, columns: Columns) -> np.ndarray:
    """Which numbers of a column the user has declared to be failed readings."""
    ranges = {key(column): span for column, span in columns.valid.items()}
    low, high = ranges.get(key(name), (-np.inf, np.inf))
    sentinel = np.isin(values, columns.bad) | np.isin(values, np.array(columns.bad, np.float32))
    return sentinel | (values < low) | (values > high)


def first_present(table: Table, names: Iterable[str]) -> str | None:
    """The first of `names` that is a column of the table."""
    return next((name for name in names if name in table), None)


def group(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The labels in a column, in order of appearance, and the number of each row's label."""
    import pandas as pd

    text = table.text(name)
    table.refuse(text == "", name, "is empty", "Give every row its label, or remove the row.")
    index, labels = pd.factorize(text)
    return labels.astype(str), index


def refuse_repeats(table: Table, index: np.ndarray, step: np.ndarray, labels: np.ndarray, noun: str) -> None:
    """Refuse two rows for one step of one run or case."""
    order = np.lexsort((step, index))
    same = (np.diff(index[order]) == 0) & (np.diff(step[order]) == 0)
    if same.any():
        first, second = order[same.argmax() :][:2]
        raise InputError(
            f"{table.place(second)} repeats {noun} {str(labels[index[first]])!r} and the step of "
            f"{table.place(first)}. Keep one row for each {noun} and step (repeats: {same.sum():,})."
        )
