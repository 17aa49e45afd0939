"""The update of a field that is backed by Dask, as a Dask array with the same chunks.

Chunks are joined into whole slices, which any law can then correct. Where that would make them too large,
an integral is solved from sums over the chunks, which are computed again for each pass and not kept.
"""

import copy
import math
import sys
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.optimization import cull
from dask.utils import parse_bytes
from torch import Tensor

from pdeguard.conservation import Bounds, Gaussian, Integral, Law, conserve, pieces
from pdeguard.conservation.arrays import as_real, broadcast
from pdeguard.errors import InputError

from .deferred import held
from .labels import on_present_values

_PER_SLICE = ("total", "noise_std")


class LazyUpdate:
    """`field` has its `span` tied axes last. The laws' arrays, tensors or Dask arrays, broadcast along it."""

    def __init__(self, field: da.Array, variance: Any, laws: Sequence[Any], span: int) -> None:
        if field.dtype.kind not in "biuf":
            raise InputError(f"The prediction must hold real numbers, but is of {field.dtype}.")
        self.field = field if field.dtype.kind == "f" else field.astype(np.float64)
        self.laws, self.span = laws, span
        self.arrays: dict[tuple[int | None, str], Any] = (
            {} if variance is None else {(None, "variance"): variance}
        )
        for number, law in enumerate(laws):
            for name in _names(law):
                array = held(law, name)
                tail = (1,) * law.ndim if name in _PER_SLICE else ()
                self.arrays[number, name] = array.reshape((*array.shape, *tail))
        for (_, name), array in self.arrays.items():
            if broadcast(field=field.shape, **{name: tuple(array.shape)}) != field.shape:
                raise InputError(
                    f"`{name}` has shape {tuple(array.shape)}, beyond the field's {field.shape}."
                )

    def mean(self) -> da.Array:
        return self._summed() if self._too_large() and self._is_one_integral() else self.gathered("mean")

    def gathered(self, what: str) -> da.Array:
        """The posterior's `mean` or `variance`, from blocks of whole slices."""
        front = "auto" if self._too_large() else None
        cuts = {axis: -1 if axis >= self.field.ndim - self.span else front for axis in range(self.field.ndim)}
        field = self.field.rechunk(cuts)
        bare = [_stripped(law) for law in self.laws]
        work = partial(_on_slices, what, bare, list(self.arrays), field.chunks)
        arrays = [_chunked(array, field) for array in self.arrays.values()]
        name, meta = f"conserve-{uuid.uuid4().hex}", np.empty((0,) * field.ndim, field.dtype)
        return da.map_blocks(work, field, *arrays, name=name, meta=meta).rechunk(self.field.chunks)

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
        lazy = [self.field, *(array for array in self.arrays.values() if isinstance(array, da.Array))]
        return "distributed" not in sys.modules or not sys.modules["distributed"].futures_of(lazy)

    def _summed(self) -> da.Array:
        field, arrays = self.field, {name: array for (_, name), array in self.arrays.items()}
        bounds = Bounds(arrays["lower"].item(), arrays["upper"].item()) if "lower" in arrays else None
        per_cell = [
            field,
            *(_chunked(arrays[name], field) for name in ("weights", "variance") if name in arrays),
        ]
        name = f"conserve-{uuid.uuid4().hex}"
        reader = f"read-{name}"
        graph: dict[Any, Any] = {
            reader: _Reader(per_cell, _chunked(arrays["total"], field), bounds, self.span)
        }
        for group in np.ndindex(field.numblocks[: -self.span]):
            graph[f"solve-{name}", *group] = (partial(_Reader.solve, group=group), reader)
        for index in np.ndindex(field.numblocks):
            solved = (f"solve-{name}", *index[: -self.span])
            graph[name, *index] = (partial(_Reader.apply, index=index), reader, solved)
        return da.Array(graph, name, field.chunks, field.dtype)


class _Reader:
    """Computes chunks inside the task that needs them. As its dependencies, Dask would keep them all."""

    def __init__(self, per_cell: list[da.Array], total: da.Array, bounds: Bounds | None, span: int) -> None:
        self.chunks, self.dtype, self.bounds, self.span = per_cell[0].chunks, per_cell[0].dtype, bounds, span
        arrays = [dask.optimize(array)[0] for array in (*per_cell, total)]
        *self.per_cell, self.total = [(dict(a.__dask_graph__()), a.name, a.numblocks) for a in arrays]

    def solve(self, group: tuple[int, ...]) -> np.ndarray:
        indexes = [(*group, *rest) for rest in np.ndindex(*map(len, self.chunks[-self.span :]))]
        slices = self._shape(indexes[0])[: -self.span]
        total = np.broadcast_to(_chunk(*self.total, indexes[0]), slices + (1,) * self.span)

        def summed(reduction: pieces.Reduction, step: np.ndarray, _: np.ndarray) -> Any:
            return sum(reduction(self._piece(index), step) for index in indexes)

        return pieces.solve(total.astype(np.float64).flatten(), summed, self.dtype)

    def apply(self, step: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
        return pieces.apply(self._piece(index), step).reshape(self._shape(index))

    def _shape(self, index: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sizes[k] for sizes, k in zip(self.chunks, index, strict=True))

    def _piece(self, index: tuple[int, ...]) -> pieces.Piece:
        shape, matrices = self._shape(index), []
        for array in self.per_cell:
            block = as_real(_chunk(*array, index), "chunk")
            front = (
                shape[: -self.span]
                if block.shape[: -self.span].numel() > 1
                else (1,) * (len(shape) - self.span)
            )
            matrices.append(block.expand(*front, *shape[-self.span :]).reshape(math.prod(front), -1))
        values, weights, *variance = matrices
        return pieces.Piece(values, weights, variance[0] if variance else None, self.bounds)


def _chunk(graph: dict, name: str, counts: tuple[int, ...], index: tuple[int, ...]) -> np.ndarray:
    key: Any = (name, *(min(k, count - 1) for k, count in zip(index, counts, strict=True)))
    return dask.get(cull(graph, [key])[0], key, callbacks=[])


def _chunked(array: Any, field: da.Array) -> da.Array:
    """`array` with the field's number of axes, and its chunks along those that are not broadcast."""
    array = array.numpy(force=True) if isinstance(array, Tensor) else array
    array = array.reshape((1,) * (field.ndim - array.ndim) + array.shape)
    chunks = tuple(cuts if size > 1 else (1,) for size, cuts in zip(array.shape, field.chunks, strict=True))
    return array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks, name=False)


def _names(law: Law) -> tuple[str, ...]:
    if isinstance(law, Integral):
        return ("weights", *_PER_SLICE)
    return ("lower", "upper") if isinstance(law, Bounds) else ()


def _stripped(law: Law) -> Law:
    """The law without its arrays, which reach each task as blocks."""
    bare = copy.copy(law)
    for name in (*_names(law), "deferred", "labels"):
        vars(bare).pop(name, None)
    return bare


def _on_slices(
    what: str,
    laws: list,
    keys: list,
    chunks: tuple,
    block: np.ndarray,
    *arrays: np.ndarray,
    block_id: Any = None,
) -> np.ndarray:
    laws, field, variance = [copy.copy(law) for law in laws], as_real(block, "prediction"), None
    for (number, name), array in zip(keys, arrays, strict=True):
        tensor = as_real(array, name)
        if number is None:
            variance = tensor
        else:
            law = laws[number]
            setattr(law, name, tensor.reshape(tensor.shape[: -law.ndim]) if name in _PER_SLICE else tensor)
    try:
        present = on_present_values(laws, field)
        if variance is None:
            return conserve(field, *present).numpy()
        return getattr(conserve(Gaussian(field, variance), *present), what).numpy()
    except InputError as error:
        corner = tuple(sum(sizes[:k]) for sizes, k in zip(chunks, block_id, strict=True))
        raise InputError(f"In the chunk that starts at index {corner}: {error}") from None
