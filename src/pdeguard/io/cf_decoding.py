"""Stored numbers to physical values, with NaN for whatever is not data. Fields and logs share this.

`xarray.decode_cf` unpacks (`scale_factor`, `add_offset`, `_Unsigned`) and masks (`_FillValue`,
`missing_value`). This module hands it those attributes, and masks what it leaves: values outside the valid
range, and cells that were never written. It imports xarray, so import it on first use.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.io.raw.hdf5 import has_unwritten_chunks, unwritten
from pdeguard.io.raw.lazy import lazily, read_slice
from pdeguard.io.raw.netcdf import netcdf_attributes

Attributes = Mapping[str, Any]
Limits = tuple[float | None, float | None]

PACKING = ("scale_factor", "add_offset", "_Unsigned")
MARKERS = ("_FillValue", "missing_value")
RANGES = ("valid_range", "valid_min", "valid_max")

_NETCDF_FILL = 9.969209968386869e36  # of floats. It survives conversion, so it is missing in every format
LEAST_MARKER = 999  # an array whose fill value is 0, 1 or 300 starts from that value


def decode(stored: Any, attrs: Attributes | None = None) -> np.ndarray:
    """The values of a whole stored array. See `decoded` for the arguments.

    Text and booleans come back as they are, and so do integers that are neither packed nor missing anywhere.
    """
    if getattr(stored.dtype, "kind", "O") not in "iuf":
        return np.asarray(stored[...])
    variable = decoded(stored, attrs)
    values = variable.values
    plain = stored.dtype.kind != "f" and not variable.encoding.keys() & PACKING
    return np.asarray(stored[...]) if plain and not np.isnan(values).any() else values


def decoded(
    stored: Any, attrs: Attributes | None = None, dims: Sequence[Any] | None = None, name: str = ""
) -> xr.Variable:
    """A stored array of numbers as a lazy variable of physical values: only what is indexed is read.

    Args:
        stored: an h5py dataset, a variable from `open_netcdf`, or anything with `shape`, `dtype` and
            slicing.
        attrs: its attributes. By default, `attributes(stored)`.
        dims: a name for each axis.
        name: what to call it if it cannot be read.

    Returns:
        float32 for stored float32 or float16, and otherwise float64. The packing, the markers and the stored
        `dtype` are in its `encoding`, and the other attributes in its `attrs`.
    """
    attrs = dict(attributes(stored) if attrs is None else attrs)
    kind, shape = np.dtype(stored.dtype), tuple(stored.shape)
    packing, marks = _packing(attrs, kind), markers(attrs, kind)
    dtype = np.dtype(np.float32 if kind.kind == "f" and kind.itemsize <= 4 and not packing else np.float64)

    read: Callable = partial(read_slice, stored, name or getattr(stored, "name", "an array"))
    if rules := packing | ({"missing_value": marks} if marks.size else {}):
        read = _decode_cf(lazily(read, shape, kind.newbyteorder("=")), rules).__getitem__
    sparse = stored if has_unwritten_chunks(stored) else None
    read = partial(_valid, read, dtype, valid_range(attrs, kind), sparse)
    encoding = {key: attrs[key] for key in MARKERS if key in attrs} | packing | {"dtype": kind}
    attrs = {key: value for key, value in attrs.items() if key not in (*PACKING, *MARKERS)}
    dims = [f"dim_{k}" for k in range(len(shape))] if dims is None else dims
    return xr.Variable(dims, lazily(read, shape, dtype), attrs, encoding)


def attributes(stored: Any) -> dict[str, Any]:
    """The attributes of an HDF5, NetCDF or Zarr array, with what its unwritten cells hold as `_FillValue`."""
    kind = np.dtype(stored.dtype)
    if hasattr(stored, "ncattrs"):
        from netCDF4 import default_fillvals

        attrs = netcdf_attributes(stored)
        spare = kind.kind in "iu" and kind.itemsize > 1 and "_Unsigned" not in _packing(attrs, kind)
        return ({"_FillValue": kind.type(default_fillvals[kind.str[1:]])} if spare else {}) | attrs
    attrs = dict(getattr(stored, "attrs", {}))
    fill = getattr(stored, "fillvalue", getattr(stored, "fill_value", None)) if kind.kind in "iuf" else None
    return ({"_FillValue": fill} if fill is not None and (fill < 0 or fill >= LEAST_MARKER) else {}) | attrs


def markers(attrs: Attributes, stored: np.dtype) -> np.ndarray:
    """The stored values that mean a missing one, in the type `stored` if it is a float, or else float64."""
    packing = _packing(attrs, stored)
    found = [_unwrapped(marker, stored, packing) for key in MARKERS for marker in _numbers(attrs, key)]
    found += [_NETCDF_FILL] if packing and stored.kind == "f" else []  # which unpacking would disguise
    with np.errstate(over="ignore"):
        return np.unique(np.array(found, stored.newbyteorder("=") if stored.kind == "f" else np.float64))


def valid_range(attrs: Attributes, stored: np.dtype) -> Limits:
    """The physical limits beyond which a value is missing, for an array of type `stored` in its file."""
    packing = _packing(attrs, stored)
    limits: list[float | None] = [None, None]
    for side, end in enumerate(_stated_range(attrs)):
        if end is not None and packing and (stored.kind == "f" or end.dtype.kind != "f"):
            unpacked = _decode_cf(np.array(_unwrapped(end, stored, packing)), packing).values.item()
            limits[1 - side if packing.get("scale_factor", 1) < 0 else side] = unpacked
        elif end is not None:  # a float beside packed integers is in physical units
            limits[side] = float(end)
    return limits[0], limits[1]


def _decode_cf(data: Any, rules: dict[str, Any]) -> xr.Variable:
    if data.dtype.kind != "f":  # or xarray would hold small integers in float32
        rules = {"scale_factor": np.float64(1)} | rules
    dataset = xr.Dataset({"values": ([f"_{k}" for k in range(data.ndim)], data, rules)})
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):  # of several markers
        return xr.decode_cf(dataset).variables["values"]


def _valid(read: Callable, dtype: np.dtype, limits: Limits, sparse: Any, index: Any) -> np.ndarray:
    values = np.asarray(read(index), dtype)
    lower, upper = limits
    with np.errstate(over="ignore"):  # a limit may lie beyond the type's range
        missing = values == dtype.type(_NETCDF_FILL)
        if lower is not None:
            missing |= values < dtype.type(lower)
        if upper is not None:
            missing |= values > dtype.type(upper)
    if sparse is not None:
        missing |= unwritten(sparse, index).reshape(values.shape)
    return np.where(missing, dtype.type(np.nan), values) if missing.any() else values


def _numbers(attrs: Attributes, key: str) -> np.ndarray:
    numbers = np.ravel(attrs.get(key, ()))
    if numbers.dtype.kind in "SUO":  # a number that was saved as text
        with suppress(ValueError, TypeError):
            numbers = numbers.astype(np.float64)
    return numbers[numbers == numbers] if numbers.dtype.kind in "iuf" else np.empty(0)


def _stated_range(attrs: Attributes) -> list[Any]:
    pair = _numbers(attrs, "valid_range")
    return list(pair) if pair.size == 2 else [next(iter(_numbers(attrs, key)), None) for key in RANGES[1:]]


def _packing(attrs: Attributes, stored: np.dtype) -> dict[str, Any]:
    """The attributes that unpack, in the form that has xarray work in float64. Those that do nothing go."""
    stated = {key: _numbers(attrs, key) for key in ("add_offset", "scale_factor")}
    packing: dict[str, Any] = {
        key: np.float64(value[0])
        for idle, (key, value) in enumerate(stated.items())
        if value.size and value[0] != idle
    }
    if stored.kind == "i":  # NetCDF 3 has no unsigned types: an attribute or the valid range says so
        flag, (lower, upper) = attrs.get("_Unsigned", ""), _stated_range(attrs)
        by_range = upper is not None and upper.dtype.kind != "f" and (lower is None or lower >= 0)
        if (flag.decode() if isinstance(flag, bytes) else str(flag)).lower() == "true" or (
            by_range and np.iinfo(stored).max < int(upper) < 256**stored.itemsize
        ):
            packing["_Unsigned"] = "true"
    return packing


def _unwrapped(number: Any, stored: np.dtype, packing: Attributes) -> float:
    """An attribute as xarray reads the values beside it: -1 is 255 for unsigned bytes."""
    return float(number) + (256**stored.itemsize if number < 0 and "_Unsigned" in packing else 0)
