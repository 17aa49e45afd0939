"""Arithmetic on xarray variables that reads only the part of them that is asked for."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.io.arrays import check_size
from pdeguard.io.raw.lazy import lazily


def read_block(variable: xr.Variable, cuts: Mapping[Hashable, slice]) -> np.ndarray:
    """Part of a variable, with an axis for each of `cuts` in turn. Those that it lacks have length 1."""
    values = variable[tuple(cuts[dim] for dim in variable.dims)].values
    values = values.transpose([variable.dims.index(dim) for dim in cuts if dim in variable.dims])
    return values[tuple(slice(None) if dim in variable.dims else None for dim in cuts)]


def read_whole(array: xr.DataArray) -> np.ndarray:
    """All the values of a coordinate or the like, as floats, unless they would not fit in memory."""
    check_size(f"`{array.name}`", 8 * array.size)
    values = array.variable.values
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def blockwise(function: Callable[..., Any], *variables: xr.Variable, dtype: Any = np.float64) -> xr.Variable:
    """An elementwise function of variables that meet by the names of their axes, worked out on demand."""
    if any(variable.chunks for variable in variables):
        options = {"output_dtypes": [dtype], "dask_gufunc_kwargs": {"allow_rechunk": True}}
        return xr.apply_ufunc(function, *variables, dask="parallelized", keep_attrs=False, **options)  # type: ignore[arg-type]
    sizes = {dim: size for variable in variables for dim, size in variable.sizes.items()}
    read = partial(_evaluate, function, variables, tuple(sizes), dtype)
    return xr.Variable(tuple(sizes), lazily(read, tuple(sizes.values()), dtype))


def _evaluate(function: Callable[..., Any], variables: tuple, dims: tuple, dtype: Any, index: tuple) -> Any:
    cuts = {
        d: cut if isinstance(cut, slice) else slice(cut, cut + 1) for d, cut in zip(dims, index, strict=True)
    }
    values = np.asarray(function(*(read_block(variable, cuts) for variable in variables)), dtype)
    return values[tuple(slice(None) if isinstance(cut, slice) else 0 for cut in index)]
