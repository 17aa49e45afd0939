"""A `.npz` archive. The other members are copied as bytes, so pickled ones are kept and never loaded."""

import copy
import math
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pdeguard.io.arrays import check_size
from pdeguard.io.gridded.variable import Variable, Variables

from .npy import empty_like


class _Member:
    """An array that is unpacked when first read."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name = archive, name
        with archive.open(name) as file:
            header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
            self.shape, _, self.dtype = header(file)

    @cached_property
    def values(self) -> np.ndarray:
        with self.archive.open(self.name) as file:
            return npy.read_array(file, allow_pickle=False)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.values[index]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.values


@contextmanager
def read(path: Path) -> Iterator[Variables]:
    with zipfile.ZipFile(path) as archive:
        members = {name[:-4]: _Member(archive, name) for name in archive.namelist() if name.endswith(".npy")}
        claimed = sum(abs(math.prod(member.shape)) * member.dtype.itemsize for member in members.values())
        check_size(path, max(claimed, sum(entry.file_size for entry in archive.infolist())))
        yield {name: Variable(name, member) for name, member in members.items()}


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Variable]) -> Iterator[list[np.ndarray]]:
    arrays = {f"{field.name}.npy": empty_like(field) for field in fields}
    yield list(arrays.values())
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(draft, "w") as new:
        for entry in old.infolist():
            with new.open(copy.copy(entry), "w", force_zip64=True) as file:
                if entry.filename in arrays:
                    npy.write_array(file, arrays[entry.filename])
                else:
                    with old.open(entry) as source:
                        shutil.copyfileobj(source, file)
