"""Values that are read only where xarray indexes them. This module imports xarray."""

import zlib
from collections.abc import Callable
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xarray as xr
from xarray.core import indexing

from pdeguard.errors import InputError


def lazily(read: Callable[[Any], np.ndarray], shape: tuple[int, ...], dtype: Any) -> Any:
    """Data for an `xarray.Variable` that calls `read` with a tuple of slices and integers when it is used."""
    return indexing.LazilyIndexedArray(_OnDemand(read, shape, np.dtype(dtype)))


def read_slice(stored: Any, name: str, index: Any) -> np.ndarray:
    """Part of a stored array, in this machine's byte order. `name` is for the message if it is damaged."""
    try:
        return np.asarray(stored[index or ...], np.dtype(stored.dtype).newbyteorder("="))
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read `{name}` ({error}). Is the file damaged?") from None


class _OnDemand(xr.backends.BackendArray):
    def __init__(self, read: Callable[[Any], np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.read, self.shape, self.dtype = read, shape, dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self.read)

    def __deepcopy__(self, memo: Any) -> "_OnDemand":
        return self  # an open file cannot be copied
