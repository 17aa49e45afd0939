"""A `.npy` file: one array with no name and no coordinates."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pdeguard.io.arrays import check_size
from pdeguard.io.gridded.variable import UNNAMED, Variable, Variables


@contextmanager
def read(path: Path) -> Iterator[Variables]:
    yield {UNNAMED: Variable(UNNAMED, np.lib.format.open_memmap(path, mode="r"))}


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Variable]) -> Iterator[list[np.ndarray]]:
    (field,) = fields
    array = empty_like(field)
    yield [array]
    with draft.open("wb") as file:
        np.lib.format.write_array(file, array)


def empty_like(field: Variable) -> np.ndarray:
    """Room for the corrected field, in its own byte and axis order."""
    check_size(f"`{field.name}`", math.prod(field.shape) * field.float_dtype.itemsize)
    return np.empty_like(field.data, None if field.keeps_encoding else field.float_dtype, subok=False)
