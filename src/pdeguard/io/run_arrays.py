"""What runs, cases and plans share: their formats, and the order of their arrays' axes."""

import re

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
from pdeguard.io.columns import Columns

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
