"""Dimension names and coordinates, and how a tensor is brought from one set of them to another."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from pdeguard.conservation.arrays import Array, as_real
from pdeguard.errors import InputError

from .deferred import is_deferred

Dims = tuple[Hashable, ...]


@dataclass(frozen=True)
class Labels:
    """The names of an array's trailing axes, and the pandas index of each that has one."""

    dims: Dims = ()
    indexes: Mapping[Hashable, Any] = field(default_factory=dict)

    def along(self, dims: Iterable[Hashable]) -> "Labels":
        return Labels(tuple(dims), self.indexes)


def labels_of(array: Array) -> Labels | None:
    """The labels of a DataArray, and None for any other array."""
    if not hasattr(array, "coords") or not hasattr(array, "indexes"):
        return None
    if hasattr(array, "data_vars"):
        raise InputError(f"Expected one array, but got a Dataset. Choose one of {list(array.data_vars)}.")
    return Labels(array.dims, {dim: array.indexes[dim] for dim in array.dims if dim in array.indexes})


def union(arrays: Iterable[Array], last: Dims = ()) -> Labels:
    """The labels of all the arrays together, with the dimensions `last` at the end."""
    found = [labels for labels in map(labels_of, arrays) if labels]
    dims = dict.fromkeys(dim for labels in found for dim in labels.dims if dim not in last)
    return Labels(
        (*dims, *last), {dim: index for one in reversed(found) for dim, index in one.indexes.items()}
    )


def arranged(array: Array, target: Labels, name: str, *, lazily: bool = False) -> Array:
    """A DataArray as a tensor that broadcasts along `target`. Any other array is left as it is.

    With `lazily`, one that is backed by Dask gives a Dask array.
    """
    if (labels := labels_of(array)) is None:
        return array
    return place(array.data if lazily and is_deferred(array) else as_real(array, name), labels, target, name)


def permuted(array: Array, axes: list[int]) -> Array:
    """A tensor or a Dask array with its axes in another order."""
    return array.permute(axes) if isinstance(array, Tensor) else array.transpose(axes)


def place(tensor: Array, labels: Labels, target: Labels, name: str, order: Dims | None = None) -> Array:
    """A tensor or Dask array with an axis for each dimension of `target`, and at the coordinates there.

    Axes in front of those that `labels` names are taken as the last of the other dimensions, in `order`.
    """
    if stray := [dim for dim in labels.dims if dim not in target.dims]:
        raise InputError(f"`{name}` has the dimension {stray[0]!r}, and may have only {list(target.dims)}.")
    others = [dim for dim in order or target.dims if dim in target.dims and dim not in labels.dims]
    dims = [*others, *labels.dims]
    if math.prod(tensor.shape[: max(tensor.ndim - len(dims), 0)]) != 1:
        raise InputError(f"`{name}` has shape {tuple(tensor.shape)}, which is more axes than {dims}.")
    tensor = tensor.reshape(((1,) * len(dims) + tensor.shape)[tensor.ndim :])
    for axis, dim in enumerate(dims):
        if tensor.shape[axis] > 1 and dim in labels.dims and dim in labels.indexes and dim in target.indexes:
            tensor = _select(tensor, axis, labels.indexes[dim], target.indexes[dim], name)
    return permuted(tensor, [dims.index(dim) for dim in target.dims])


def relabelled(values: Array, dims: Dims, like: Any, leading: Dims = ()) -> Any:
    """Values along `leading` and `dims`, as a DataArray in the order and with the coordinates of `like`."""
    import xarray

    coords = {name: coord.variable for name, coord in like.coords.items() if set(coord.dims) <= set(dims)}
    array = xarray.DataArray(values, coords, (*leading, *dims), like.name)
    return array.transpose(*leading, *(dim for dim in like.dims if dim in dims), ...)


def as_field(values: Array, dims: Dims, like: Any, leading: Dims = ()) -> Any:
    """As `relabelled`, with the attributes and encoding of `like` that would not spoil it when saved."""
    from .encoding import lossless_encoding, true_attributes

    array = relabelled(values, dims, like, leading)
    array.attrs = true_attributes(like, array)
    array.encoding = {} if leading else lossless_encoding(like.encoding, array.dtype)
    return array


def _select(tensor: Array, axis: int, own: Any, wanted: Any, name: str) -> Array:
    """The entries of `tensor` at the coordinates `wanted`, which may be rounded, reordered or fewer."""
    if own.equals(wanted):
        return tensor
    if own.dtype.kind == wanted.dtype.kind == "f":
        own, wanted = own.astype(np.float32), wanted.astype(np.float32)
    positions = own.get_indexer(wanted) if own.is_unique else np.full(len(wanted), -1)
    if (positions < 0).any():
        raise InputError(
            f"`{name}` has no single value at {wanted.name} = {wanted[positions.argmin()]}. "
            "Put it on the coordinates of the field."
        )
    return tensor[(slice(None),) * axis + (positions,)]
