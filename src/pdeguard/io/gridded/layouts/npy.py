"""A `.npy` file: one array with no name and no coordinates."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pdeguard.io.gridded.blocks import Index
from pdeguard.io.gridded.stored import UNNAMED, Contents, Stored
from pdeguard.io.raw.truncation import NpyHeader, npy_header

RUN = 2**12  # values that lie together in the file, and are never parted


class NpyArray:
    """An array that stays in its file, and is read and written in blocks."""

    def __init__(self, path: Path, header: NpyHeader) -> None:
        self.path = path
        self.shape, self.fortran_order, self.dtype, self.offset = header

    @classmethod
    def like(cls, field: Stored, path: Path) -> "NpyArray":
        """A new file for the corrected field, in its own byte and axis order."""
        dtype = field.corrected_dtype
        layout = {"shape": field.shape, "fortran_order": field.data.fortran_order}
        with path.open("wb") as file:
            npy.write_array_header_1_0(file, {"descr": npy.dtype_to_descr(dtype), **layout})
            return cls(path, NpyHeader(**layout, dtype=dtype, offset=file.tell()))

    @property
    def chunks(self) -> tuple[int, ...]:
        sizes: list[int] = []
        for size in reversed(self._stored(self.shape)):
            sizes.insert(0, max(min(size, math.ceil(RUN / math.prod(sizes))), 1))
        return self._stored(tuple(sizes))

    def __getitem__(self, index: Any) -> np.ndarray:
        """The file is mapped anew each time, so that what was read does not stay in this process's memory."""
        order: Any = "F" if self.fortran_order else "C"
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)[index])

    def __setitem__(self, index: Index, values: np.ndarray) -> None:
        """Plain writes, since a full disk would crash a process that wrote to a mapped file."""
        shape, corner = self._stored(self.shape), self._stored(tuple(cut.start for cut in index))
        values = np.ascontiguousarray(values.T if self.fortran_order else values, self.dtype)
        last_cut = max((axis for axis, size in enumerate(shape) if values.shape[axis] < size), default=0)
        with self.path.open("r+b") as file:
            for run in np.ndindex(values.shape[:last_cut]):
                start = np.add(corner, run + (0,) * (len(shape) - last_cut))
                file.seek(self.offset + self.dtype.itemsize * int(np.ravel_multi_index(start, shape)))
                file.write(values[run].data)

    def _stored(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """In the order of the file, where the last axis varies fastest."""
        return axes[::-1] if self.fortran_order else axes


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with path.open("rb") as file:
        header = npy_header(file, path.stat().st_size, path)
    yield {UNNAMED: Stored(UNNAMED, NpyArray(path, header))}


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Stored]) -> Iterator[list[NpyArray]]:
    (field,) = fields
    yield [NpyArray.like(field, draft)]
