"""A stored field, read in blocks of the file's whole chunks: measured, or corrected into another file."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.io.gridded import blocks
from pdeguard.io.gridded.blocks import Index
from pdeguard.io.gridded.blockwise import read_block
from pdeguard.io.gridded.layouts import require_shared
from pdeguard.progress import announce

from .block import FIELD, Block, BlockUpdate, Key

WEIGHTS, TOTAL = (0, "weights"), (0, "total")

Write = Callable[[Index, np.ndarray], Any]  # takes a block in the order of the field's own axes


@dataclass(frozen=True)
class Stream:
    """A field with its weights, and where the work on its blocks is done.

    Attributes:
        arrays: The field, its weights, and any variance, none of them read yet.
        space: The integrated axes.
        grain: The shape of the file's chunks.
        map: Applies a function to each of some pieces of work, here or on a cluster.
        shared: The Zarr arrays that are read or written, if there are no others. Workers then do so
            themselves. Otherwise the blocks pass through this process.
    """

    arrays: Mapping[Key, xr.Variable]
    space: tuple[Hashable, ...]
    grain: tuple[int, ...] | None = None
    map: Callable[[Callable, Iterable], Iterator] = map
    shared: Sequence[Any] = ()

    @property
    def field(self) -> xr.Variable:
        return self.arrays[FIELD]

    @cached_property
    def batch(self) -> tuple[Hashable, ...]:
        """The axes along which each place has a total of its own."""
        return tuple(dim for dim in self.field.dims if dim not in self.space)

    @property
    def holds_slices(self) -> bool:
        return blocks.can_hold(self.field.shape, self.field.get_axis_num(self.space), self.grain)

    def indexes(self) -> list[Index]:
        """The blocks in the order of the file, each with its integrated axes last."""
        whole = self.field.get_axis_num(self.space) if self.holds_slices else ()
        axes = self.field.get_axis_num(self.batch + self.space)
        return [tuple(index[k] for k in axes) for index in blocks.blocks(self.field.shape, whole, self.grain)]

    def read(self, index: Index) -> Block:
        cuts = dict(zip(self.batch + self.space, index, strict=True))
        return Block(index, {key: read_block(variable, cuts) for key, variable in self.arrays.items()})

    def each(
        self, job: str, work: Callable, indexes: Sequence[Index], write: Write | None = None
    ) -> Iterator:
        """`work(block)` for each index, or else what `write` returns when it is given that."""
        if self.shared:
            results = self.map(partial(self._in_store, work, write), indexes)
        else:
            results = self.map(work, map(self.read, indexes))
        for done, (index, result) in enumerate(zip(indexes, results, strict=True), 1):
            yield result if self.shared or write is None else self._write(write, index, result)
            if len(indexes) > 1:  # one block needs no progress bar
                announce(job, done / len(indexes))

    def correct(
        self, laws: Sequence[Any], total: np.ndarray, write: Write, device: Callable[[], Any]
    ) -> list:
        """Write every slice with its `total`, which has the axes `batch`. The first law is the integral."""
        update = BlockUpdate(laws, self.batch + self.space, len(self.space), device)
        stream, indexes = (
            replace(self, arrays={**self.arrays, TOTAL: xr.Variable(self.batch, total)}),
            self.indexes(),
        )
        work: Callable = update.whole
        if not self.holds_slices:
            step = update.solve(total, self.field.dtype, indexes, partial(self.each, "Solving"))
            work = partial(update.apply, step)
        return [*stream.each("Correcting", work, indexes, write)]

    def _write(self, write: Write, index: Index, values: np.ndarray) -> Any:
        axes = [(self.batch + self.space).index(dim) for dim in self.field.dims]
        return write(tuple(index[k] for k in axes), values.transpose(axes))

    def _in_store(self, work: Callable, write: Write | None, index: Index) -> Any:
        for array in self.shared:
            require_shared(array)
        result = work(self.read(index))
        return result if write is None else self._write(write, index, result)
