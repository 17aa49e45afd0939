"""The update of a field that is backed by Dask, as a Dask array with the same chunks.

Chunks are joined into whole slices, unless that would make them too large and the laws can be met in pieces.
"""

import copy
import sys
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.optimization import cull
from torch import Tensor

from pdeguard.conservation import Law
from pdeguard.conservation.arrays import broadcast
from pdeguard.errors import InputError
from pdeguard.labelled.deferred import held
from pdeguard.labelled.missing import first_gaps
from pdeguard.labelled.placing import arrays_of

from .block import FIELD, FIRST_GAPS, TOTAL, VARIANCE, Block, BlockUpdate, Key
from .chunks import Chunks, Runner, can_join, chunked


class LazyUpdate:
    """`update` for every block of `arrays`: the field, and tensors or Dask arrays that broadcast along it."""

    def __init__(self, update: BlockUpdate, arrays: Mapping[Key, Any]) -> None:
        self.update, self.arrays = update, arrays
        self.field, self.laws, self.span = arrays[FIELD], update.laws, update.span

    @classmethod
    def under(
        cls,
        field: da.Array,
        variance: Any,
        laws: Sequence[Any],
        dims: Sequence[Hashable],
        span: int,
        times: Sequence[int],
    ) -> "LazyUpdate":
        """The update under `laws`, which bring their own arrays and tie the last `span` axes of `field`.

        `dims` names its axes, and `times` are the positions of those along which its gaps must not move.
        """
        if field.dtype.kind not in "biuf":
            raise InputError(f"The prediction must hold real numbers, but is of {field.dtype}.")
        field = field if field.dtype.kind == "f" else field.astype(np.float64)
        arrays: dict[Key, Any] = {FIELD: field} | ({} if variance is None else {VARIANCE: variance})
        for number, law in enumerate(laws):
            for name, lacking in arrays_of(law).items():
                array = held(law, name)
                array = array.reshape((1,) * (field.ndim - len(lacking) - array.ndim) + tuple(array.shape))
                axes = range(-field.ndim, 0)
                arrays[number, name] = array[tuple(None if k in lacking else slice(None) for k in axes)]
        for (_, name), array in arrays.items():
            if broadcast(prediction=field.shape, **{name: tuple(array.shape)}) != field.shape:
                raise InputError(
                    f"`{name}` has shape {tuple(array.shape)}, beyond the field's {field.shape}."
                )
        if times and (key := next((key for key in arrays if key[1] == "weights"), None)):
            arrays[FIRST_GAPS] = first_gaps(field, chunked(arrays[key], field), times)
        return cls(BlockUpdate([_stripped(law) for law in laws], dims, span, checks=True), arrays)

    def mean(self, runner: Runner | None = None) -> da.Array:
        """The corrected field. A `runner` takes any sums over pieces now, so that workers can share them."""
        if not (self._too_large() and self._is_one_integral()):
            return self.gathered("mean", runner)
        chunks = Chunks(self.arrays, self.span)
        return self._deferred(chunks) if runner is None else self._solved(chunks, runner)

    def gathered(self, what: str, runner: Runner | None = None) -> da.Array:
        """The posterior's `mean` or `variance`, from blocks of whole slices."""
        front = "auto" if self._too_large() else None
        cuts = {axis: -1 if axis >= self.field.ndim - self.span else front for axis in range(self.field.ndim)}
        chunks = Chunks({**self.arrays, FIELD: self.field.rechunk(cuts)}, self.span)
        work = partial(self.update.whole, what=what)
        return chunks.map(runner.remote(work) if runner else work).rechunk(self.field.chunks)

    def residual(self, number: int, mean: da.Array) -> da.Array:
        """Value less total for one integral, and zero for a slice that has no values."""
        weights, total = (chunked(self.arrays[number, name], mean) for name in ("weights", "total"))
        axes = tuple(range(-self.laws[number].ndim, 0))
        left = da.nansum(weights.astype(np.float64) * mean, axes, keepdims=True) - total
        left = da.where(da.isnan(mean).all(axes, keepdims=True), 0.0, left)
        return left.squeeze(axes).astype(np.promote_types(mean.dtype, np.float32))

    def _too_large(self) -> bool:
        return not can_join(self.field, range(self.field.ndim)[-self.span :], self.field.chunksize)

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

    def _solved(self, chunks: Chunks, runner: Runner) -> da.Array:
        slices = self.field.shape[: -self.span]

        def summed(work: Callable[[Block], np.ndarray]) -> np.ndarray:
            parts = [*chunks.sums(work, runner, "Solving")]
            sums = np.empty((*slices, parts[0][1].shape[-1]))
            for index, part in parts:
                sums[index] = part
            return sums

        step = self.update.solve(self.arrays[TOTAL].reshape(slices), self.field.dtype, summed)
        return chunks.map(runner.remote(partial(self.update.apply, step)))

    def _deferred(self, chunks: Chunks) -> da.Array:
        field, name = self.field, f"conserve-{uuid.uuid4().hex}"
        graph: dict[Any, Any] = {(reader := f"read-{name}"): _Reader(self.update, chunks.arrays)}
        for group in np.ndindex(field.numblocks[: -self.span]):
            graph[f"solve-{name}", *group] = (partial(_Reader.solve, group=group), reader)
        for chunk in np.ndindex(field.numblocks):
            solved = (f"solve-{name}", *chunk[: -self.span])
            graph[name, *chunk] = (partial(_Reader.apply, chunk=chunk), reader, solved)
        return da.Array(graph, name, field.chunks, field.dtype)


class _Reader:
    """Computes chunks inside the task that needs them. As its dependencies, Dask would keep them all.

    A group is the chunks that share their slices. Each has its own step, so a block's cuts are of no account.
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
        chunks = [group + rest for rest in np.ndindex(*map(len, self.chunks[-span:]))]
        return self.update.solve(total, self.dtype, lambda work: sum(map(work, map(self._block, chunks))))

    def apply(self, step: np.ndarray, chunk: tuple[int, ...]) -> np.ndarray:
        return self.update.apply(step, self._block(chunk))

    def _block(self, chunk: tuple[int, ...]) -> Block:
        arrays = {key: _chunk(*graph, chunk) for key, graph in self.graphs.items()}
        return Block((slice(None),) * len(chunk), arrays)


def _chunk(graph: dict, name: str, counts: tuple[int, ...], chunk: tuple[int, ...]) -> np.ndarray:
    key: Any = (name, *(min(k, count - 1) for k, count in zip(chunk, counts, strict=True)))
    return dask.get(cull(graph, [key])[0], key, callbacks=[])


def _stripped(law: Law) -> Law:
    """The law without its arrays, which reach each task as blocks."""
    bare = copy.copy(law)
    vars(bare).update(dict.fromkeys(arrays_of(law), 0), deferred={}, labels={})
    return bare
