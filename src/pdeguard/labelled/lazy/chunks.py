"""A field on Dask and the arrays that broadcast along it, cut alike, so that each chunk is one `Block`."""

import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.utils import parse_bytes
from torch import Tensor

from pdeguard.io.gridded import blocks
from pdeguard.io.gridded.blocks import Index
from pdeguard.io.gridded.blockwise import read_block

from .block import FIELD, Block, Key


class Runner(Protocol):
    """Where the graphs of a file are computed."""

    def remote(self, work: Callable[[Block], Any]) -> Callable[[Block], Any]:
        """`work`, which touches no file, as a task is to call it."""

    def compute(self, array: da.Array, job: str | None) -> np.ndarray:
        """The array's values, with its progress announced as that of `job`."""


class Chunks:
    """`arrays[FIELD]` is a Dask array with its `span` tied axes last. The others are any kind of array."""

    def __init__(self, arrays: Mapping[Key, Any], span: int) -> None:
        self.field, self.span = arrays[FIELD], span
        self.arrays = {key: chunked(array, self.field) for key, array in arrays.items()}

    @classmethod
    def stored(
        cls, variables: Mapping[Key, xr.Variable], space: Sequence[Hashable], grain: tuple[int, ...] | None
    ) -> "Chunks":
        """Unread variables of a file, in blocks of its whole chunks, whose shape is `grain`.

        The axes `space` go last. A block holds whole slices if they can be joined.
        """
        field = variables[FIELD]
        tied = field.get_axis_num(space)
        whole = tied if can_join(field, tied, grain) else ()
        sizes = dict(zip(field.dims, blocks.block_shape(field.shape, whole, grain), strict=True))
        dims = (*(dim for dim in field.dims if dim not in space), *space)
        read = partial(da.from_array, chunks=tuple(sizes[dim] for dim in dims), name=False, meta=np.ndarray)
        return cls({key: read(_Unread(variable, dims)) for key, variable in variables.items()}, len(space))

    def map(self, work: Callable[[Block], np.ndarray]) -> da.Array:
        """The field with each chunk replaced by `work(block)`."""
        return self._map(work, self.field.chunks, self.field.dtype)

    def results(self, work: Callable[[Block], Any]) -> da.Array:
        """An array of objects, with `work(block)` in the place of each chunk."""
        return self._map(partial(_boxed, work), (1,) * self.field.ndim, object)

    def sums(self, work: Callable[[Block], Any], runner: Runner, job: str) -> Iterator[tuple[Index, Any]]:
        """For each group of chunks that share their slices: those slices, and the sum of `work(block)`."""
        parts = self.results(runner.remote(work))
        if max(parts.shape[-self.span :]) > 1:
            parts = parts.sum(tuple(range(-self.span, 0)), keepdims=True)
        for chunk, found in np.ndenumerate(runner.compute(parts, self.shown(job))):
            yield _index(self.field.chunks, chunk)[: -self.span], found

    def shown(self, job: str) -> str | None:
        """One chunk needs no progress bar."""
        return job if self.field.npartitions > 1 else None

    def _map(self, work: Callable[[Block], np.ndarray], chunks: tuple, dtype: Any) -> da.Array:
        task = partial(_on_chunks, work, list(self.arrays), self.field.chunks)
        name, meta = f"conserve-{uuid.uuid4().hex}", np.empty((0,) * self.field.ndim, dtype)
        return da.map_blocks(task, *self.arrays.values(), name=name, chunks=chunks, meta=meta)


def can_join(field: Any, axes: Sequence[int], chunk: tuple[int, ...] | None) -> bool:
    """Whether chunks that are joined along `axes` stay within Dask's usual size, or are no larger for it."""
    usual = parse_bytes(dask.config.get("array.chunk-size")) // field.dtype.itemsize
    joined, apart = (blocks.least_size(field.shape, whole, chunk) for whole in (axes, ()))
    return joined <= max(usual, apart)


def chunked(array: Any, field: da.Array) -> da.Array:
    """`array` with the field's number of axes, and its chunks along those that are not broadcast."""
    array = array.numpy(force=True) if isinstance(array, Tensor) else array
    array = array.reshape((1,) * (field.ndim - array.ndim) + array.shape)
    chunks = tuple(cuts if size > 1 else (1,) for size, cuts in zip(array.shape, field.chunks, strict=True))
    return array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks, name=False)


class _Unread:
    """A variable as an array with the axes `dims`. Those that it lacks have length 1."""

    def __init__(self, variable: xr.Variable, dims: Sequence[Hashable]) -> None:
        self.variable, self.dims, self.ndim, self.dtype = variable, dims, len(dims), variable.dtype
        self.shape = tuple(variable.sizes.get(dim, 1) for dim in dims)

    def __getitem__(self, index: Index) -> np.ndarray:
        return read_block(self.variable, dict(zip(self.dims, index, strict=True)))


def _index(chunks: tuple, chunk: tuple[int, ...]) -> Index:
    return tuple(slice(sum(sizes[:k]), sum(sizes[: k + 1])) for sizes, k in zip(chunks, chunk, strict=True))


def _on_chunks(
    work: Callable[[Block], np.ndarray], keys: list, chunks: tuple, *arrays: np.ndarray, block_id: Any = None
) -> np.ndarray:
    return work(Block(_index(chunks, block_id), dict(zip(keys, arrays, strict=True))))


def _boxed(work: Callable[[Block], Any], block: Block) -> np.ndarray:
    box = np.empty((1,) * len(block.cuts), object)
    box[(0,) * box.ndim] = work(block)
    return box
