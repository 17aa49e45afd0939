"""The update of a field that is backed by Dask, as a Dask array with the same chunks.

Chunks are joined into whole slices, unless that would make them too large and the laws can be met in pieces.
"""

import copy
import math
import sys
import uuid
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.optimization import cull
from dask.utils import parse_bytes
from torch import Tensor

from pdeguard.conservation import Law
from pdeguard.conservation.arrays import broadcast
from pdeguard.errors import InputError
from pdeguard.io.gridded.blocks import Index
from pdeguard.labelled.deferred import held
from pdeguard.labelled.missing import first_gaps
from pdeguard.labelled.placing import arrays_of

from .block import FIELD, FIRST_GAPS, VARIANCE, Block, BlockUpdate, Key


class LazyUpdate:
    """`field` has its `span` tied axes last. The laws' arrays, tensors or Dask arrays, broadcast along it.

    `dims` names its axes, and `times` are the positions of those along which its gaps must not move.
    """

    def __init__(
        self,
        field: da.Array,
        variance: Any,
        laws: Sequence[Any],
        dims: Sequence[Hashable],
        span: int,
        times: Sequence[int],
    ) -> None:
        if field.dtype.kind not in "biuf":
            raise InputError(f"The prediction must hold real numbers, but is of {field.dtype}.")
        self.field = field if field.dtype.kind == "f" else field.astype(np.float64)
        self.laws, self.span = laws, span
        self.update = BlockUpdate([_stripped(law) for law in laws], dims, span, checks=True)
        self.arrays: dict[Key, Any] = {FIELD: self.field} | ({} if variance is None else {VARIANCE: variance})
        for number, law in enumerate(laws):
            for name, lacking in arrays_of(law).items():
                array = held(law, name)
                array = array.reshape((1,) * (field.ndim - len(lacking) - array.ndim) + tuple(array.shape))
                axes = range(-field.ndim, 0)
                self.arrays[number, name] = array[tuple(None if k in lacking else slice(None) for k in axes)]
        for (_, name), array in self.arrays.items():
            if broadcast(prediction=field.shape, **{name: tuple(array.shape)}) != field.shape:
                raise InputError(
                    f"`{name}` has shape {tuple(array.shape)}, beyond the field's {field.shape}."
                )
        if times and (key := next((key for key in self.arrays if key[1] == "weights"), None)):
            self.arrays[FIRST_GAPS] = first_gaps(self.field, _chunked(self.arrays[key], self.field), times)

    def mean(self) -> da.Array:
        return self._summed() if self._too_large() and self._is_one_integral() else self.gathered("mean")

    def gathered(self, what: str) -> da.Array:
        """The posterior's `mean` or `variance`, from blocks of whole slices."""
        front = "auto" if self._too_large() else None
        cuts = {axis: -1 if axis >= self.field.ndim - self.span else front for axis in range(self.field.ndim)}
        field = self.field.rechunk(cuts)
        work = partial(_on_chunks, partial(self.update.whole, what=what), list(self.arrays), field.chunks)
        arrays = [_chunked(array, field) for array in self.arrays.values()]
        name, meta = f"conserve-{uuid.uuid4().hex}", np.empty((0,) * field.ndim, field.dtype)
        return da.map_blocks(work, *arrays, name=name, meta=meta).rechunk(self.field.chunks)

    def residual(self, number: int, mean: da.Array) -> da.Array:
        """Value less total for one integral, and zero for a slice that has no values."""
        weights, total = (_chunked(self.arrays[number, name], mean) for name in ("weights", "total"))
        axes = tuple(range(-self.laws[number].ndim, 0))
        left = da.nansum(weights.astype(np.float64) * mean, axes, keepdims=True) - total
        left = da.where(da.isnan(mean).all(axes, keepdims=True), 0.0, left)
        return left.squeeze(axes).astype(np.promote_types(mean.dtype, np.float32))

    def _too_large(self) -> bool:
        """Whether joining the chunks of each slice would enlarge them beyond Dask's usual size."""
        joined = math.prod(self.field.chunksize[: -self.span] + self.field.shape[-self.span :])
        usual = parse_bytes(dask.config.get("array.chunk-size")) // self.field.itemsize
        return joined > max(usual, math.prod(self.field.chunksize))

    def _is_one_integral(self) -> bool:
        """Whether the laws are one exact integral and constant bounds, on data that can be read again."""
        if sorted(type(law).__name__ for law in self.laws) not in (["Integral"], ["Bounds", "Integral"]):
            return False
        for (_, name), array in self.arrays.items():
            if name in ("noise_std", "lower", "upper") and (
                not isinstance(array, Tensor) or array.numel() > 1
            ):
                return False
            if name == "noise_std" and array.item() != 0:
                return False
        lazy = [array for array in self.arrays.values() if isinstance(array, da.Array)]
        return "distributed" not in sys.modules or not sys.modules["distributed"].futures_of(lazy)

    def _summed(self) -> da.Array:
        field, name = self.field, f"conserve-{uuid.uuid4().hex}"
        arrays, reader = {key: _chunked(array, field) for key, array in self.arrays.items()}, f"read-{name}"
        graph: dict[Any, Any] = {reader: _Reader(self.update, arrays)}
        for group in np.ndindex(field.numblocks[: -self.span]):
            graph[f"solve-{name}", *group] = (partial(_Reader.solve, group=group), reader)
        for chunk in np.ndindex(field.numblocks):
            solved = (f"solve-{name}", *chunk[: -self.span])
            graph[name, *chunk] = (partial(_Reader.apply, chunk=chunk), reader, solved)
        return da.Array(graph, name, field.chunks, field.dtype)


class _Reader:
    """Computes chunks inside the task that needs them. As its dependencies, Dask would keep them all.

    A group is the chunks that share their slices. Inside it, a chunk's index is its place along the other
    axes.
    """

    def __init__(self, update: BlockUpdate, arrays: dict[Key, da.Array]) -> None:
        self.update, self.chunks, self.dtype = update, arrays[FIELD].chunks, arrays[FIELD].dtype
        optimized = {key: dask.optimize(array)[0] for key, array in arrays.items()}
        self.graphs = {key: (dict(a.__dask_graph__()), a.name, a.numblocks) for key, a in optimized.items()}
        self.total = self.graphs.pop(next(key for key in arrays if key[1] == "total"))

    def solve(self, group: tuple[int, ...]) -> np.ndarray:
        span = self.update.span
        slices = tuple(sizes[k] for sizes, k in zip(self.chunks, group, strict=False))
        total = np.broadcast_to(_chunk(*self.total, group + (0,) * span), slices + (1,) * span).reshape(
            slices
        )
        indexes = [self._index(rest) for rest in np.ndindex(*map(len, self.chunks[-span:]))]

        def each(work: Callable[[Block], np.ndarray], chosen: Sequence[Index]) -> Any:
            return (work(self._block(group + tuple(cut.start for cut in index[-span:]))) for index in chosen)

        return self.update.solve(total, self.dtype, indexes, each)

    def apply(self, step: np.ndarray, chunk: tuple[int, ...]) -> np.ndarray:
        return self.update.apply(step, self._block(chunk))

    def _index(self, rest: tuple[int, ...]) -> Index:
        return (slice(None),) * (len(self.chunks) - len(rest)) + tuple(slice(k, k + 1) for k in rest)

    def _block(self, chunk: tuple[int, ...]) -> Block:
        arrays = {key: _chunk(*graph, chunk) for key, graph in self.graphs.items()}
        return Block(self._index(chunk[-self.update.span :]), arrays)


def _chunk(graph: dict, name: str, counts: tuple[int, ...], chunk: tuple[int, ...]) -> np.ndarray:
    key: Any = (name, *(min(k, count - 1) for k, count in zip(chunk, counts, strict=True)))
    return dask.get(cull(graph, [key])[0], key, callbacks=[])


def _chunked(array: Any, field: da.Array) -> da.Array:
    """`array` with the field's number of axes, and its chunks along those that are not broadcast."""
    array = array.numpy(force=True) if isinstance(array, Tensor) else array
    array = array.reshape((1,) * (field.ndim - array.ndim) + array.shape)
    chunks = tuple(cuts if size > 1 else (1,) for size, cuts in zip(array.shape, field.chunks, strict=True))
    return array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks, name=False)


def _stripped(law: Law) -> Law:
    """The law without its arrays, which reach each task as blocks."""
    bare = copy.copy(law)
    vars(bare).update(dict.fromkeys(arrays_of(law), 0), deferred={}, labels={})
    return bare


def _on_chunks(
    work: Callable[[Block], np.ndarray], keys: list, chunks: tuple, *arrays: np.ndarray, block_id: Any = None
) -> np.ndarray:
    index = tuple(
        slice(sum(sizes[:k]), sum(sizes[: k + 1])) for sizes, k in zip(chunks, block_id, strict=True)
    )
    return work(Block(index, dict(zip(keys, arrays, strict=True))))
