"""Stored numbers to physical values, with NaN for whatever is not data. Fields and logs share this.

xarray unpacks (`scale_factor`, `add_offset`, `_Unsigned`) and masks (`_FillValue`, `missing_value`), as in
sections 2.5.1 and 8.1 of the CF conventions. Added here is what it leaves out: the valid range, and cells
that were never written. This module imports xarray, so import it on first use.
"""

import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xarray as xr
from xarray.core import indexing

from pdeguard.errors import InputError

PACKING = ("scale_factor", "add_offset", "_Unsigned")
MARKERS = ("_FillValue", "missing_value")
RANGES = ("valid_range", "valid_min", "valid_max")

_NETCDF_FILL = 9.969209968386869e36  # of floats. It survives conversion, so it is missing in every format
LEAST_MARKER = 999  # an array whose fill value is 0, 1 or 300 starts from that value


def decode(stored: Any, attrs: Mapping[str, Any] | None = None) -> np.ndarray:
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
    stored: Any, attrs: Mapping[str, Any] | None = None, dims: Sequence[Any] | None = None, name: str = ""
) -> xr.Variable:
    """A stored array of numbers as a lazy variable of physical values: only what is indexed is read.

    Args:
        stored: an h5py dataset, a variable from `netcdf_variables`, or anything with `shape`, `dtype` and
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
    dims = [f"dim_{k}" for k in range(len(shape))] if dims is None else dims
    packing, marks = _packing(attrs, kind), markers(attrs, kind)
    scaled = packing.keys() - {"_Unsigned"}
    dtype = np.dtype(np.float32 if kind.kind == "f" and kind.itemsize <= 4 and not scaled else np.float64)

    rules: dict[str, Any] = packing | ({"missing_value": marks} if marks.size else {})
    if rules and kind.kind != "f":  # or xarray would hold small integers in float32
        rules.setdefault("scale_factor", np.float64(1))
    read: Callable = partial(_slice, stored, name or getattr(stored, "name", "an array"))
    if rules:
        axes, raw = [f"_{k}" for k in range(len(shape))], lazily(read, shape, kind.newbyteorder("="))
        with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):  # of several markers
            unpacked = xr.decode_cf(xr.Dataset({"values": (axes, raw, rules)})).variables["values"]
        read = unpacked.__getitem__
    sparse = stored if _has_unwritten_chunks(stored) else None
    read = partial(_valid, read, dtype, valid_range(attrs, kind), sparse)
    encoding = {key: attrs.pop(key) for key in (*PACKING, *MARKERS) if key in attrs}
    encoding = {key: value for key, value in encoding.items() if key in MARKERS} | packing | {"dtype": kind}
    return xr.Variable(dims, lazily(read, shape, dtype), attrs, encoding)


def attributes(stored: Any) -> dict[str, Any]:
    """The attributes of an HDF5, NetCDF or Zarr array, with what its unwritten cells hold as `_FillValue`."""
    kind = np.dtype(stored.dtype)
    if hasattr(stored, "ncattrs"):
        from netCDF4 import default_fillvals

        attrs = {key: stored.getncattr(key) for key in stored.ncattrs()}
        spare = kind.kind in "iu" and kind.itemsize > 1 and "_Unsigned" not in _packing(attrs, kind)
        return ({"_FillValue": kind.type(default_fillvals[kind.str[1:]])} if spare else {}) | attrs
    attrs = dict(getattr(stored, "attrs", {}))
    fill = getattr(stored, "fillvalue", getattr(stored, "fill_value", None)) if kind.kind in "iuf" else None
    return ({"_FillValue": fill} if fill is not None and (fill < 0 or fill >= LEAST_MARKER) else {}) | attrs


def markers(attrs: Mapping[str, Any], stored: np.dtype) -> np.ndarray:
    """The stored values that mean a missing one, in the type `stored` if it is a float, or else float64."""
    found = [marker.item() for key in MARKERS for marker in _numbers(attrs, key)]
    if stored.kind == "f":
        found += [_NETCDF_FILL] if _packing(attrs, stored) else []  # which unpacking would disguise
        with np.errstate(over="ignore"):
            return np.unique(np.array(found, stored.newbyteorder("=")))
    if "_Unsigned" in _packing(attrs, stored):
        found = [marker % 256**stored.itemsize for marker in found]
    return np.unique(np.array(found, np.float64))


def valid_range(attrs: Mapping[str, Any], stored: np.dtype) -> tuple[float | None, float | None]:
    """The physical limits beyond which a value is missing, for an array of type `stored` in its file."""
    packing = _packing(attrs, stored)
    scale, offset = packing.get("scale_factor", 1.0), packing.get("add_offset", 0.0)
    limits: list[float | None] = []
    flipped = False
    for end in _stated_range(attrs):
        if end is None or (end.dtype.kind == "f" and stored.kind != "f"):  # which is already unpacked
            limits.append(None if end is None else float(end))
        else:
            wrapped = 256**stored.itemsize if end < 0 and "_Unsigned" in packing else 0
            limits.append(float((float(end) + wrapped) * scale + offset))
            flipped = scale < 0
    return (limits[1], limits[0]) if flipped else (limits[0], limits[1])


def hdf5_datasets(group: Any) -> dict[str, Any]:
    """Every dataset of an open HDF5 file by its path, also those behind soft and external links."""
    return dict(_hdf5_walk(group, "", (group.id,)))


def netcdf_variables(group: Any) -> dict[str, Any]:
    """Every variable of an open `netCDF4.Dataset` by its path, set to give its values as they are stored."""
    group.set_auto_maskandscale(False)
    found = {f"{group.path}/{name}".lstrip("/"): stored for name, stored in group.variables.items()}
    for child in group.groups.values():
        found |= netcdf_variables(child)
    return found


def lazily(read: Callable[[Any], np.ndarray], shape: tuple[int, ...], dtype: Any) -> Any:
    """Data for an `xarray.Variable` that calls `read` with a tuple of slices and integers when it is used."""
    return indexing.LazilyIndexedArray(_Reader(read, shape, np.dtype(dtype)))


class _Reader(xr.backends.BackendArray):
    def __init__(self, read: Callable[[Any], np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.read, self.shape, self.dtype = read, shape, dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self.read)

    def __deepcopy__(self, memo: Any) -> "_Reader":
        return self  # an open file cannot be copied


def _slice(stored: Any, name: str, index: Any) -> np.ndarray:
    try:
        return np.asarray(stored[index or ...], np.dtype(stored.dtype).newbyteorder("="))
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read `{name}` ({error}). Is the file damaged?") from None


def _valid(
    read: Callable, dtype: np.dtype, limits: tuple[float | None, float | None], sparse: Any, index: Any
) -> np.ndarray:
    values = np.asarray(read(index), dtype)
    lower, upper = limits
    with np.errstate(over="ignore"):  # a limit may lie beyond the type's range
        missing = values == dtype.type(_NETCDF_FILL)
        if lower is not None:
            missing |= values < dtype.type(lower)
        if upper is not None:
            missing |= values > dtype.type(upper)
    if sparse is not None:
        missing |= _unwritten(sparse, index).reshape(values.shape)
    return np.where(missing, dtype.type(np.nan), values) if missing.any() else values


def _numbers(attrs: Mapping[str, Any], key: str) -> np.ndarray:
    numbers = np.ravel(attrs.get(key, ()))
    if numbers.dtype.kind in "SUO":  # a number that was saved as text
        with suppress(ValueError, TypeError):
            numbers = numbers.astype(np.float64)
    return numbers[numbers == numbers] if numbers.dtype.kind in "iuf" else np.empty(0)


def _stated_range(attrs: Mapping[str, Any]) -> list[Any]:
    pair = _numbers(attrs, "valid_range")
    return list(pair) if pair.size == 2 else [next(iter(_numbers(attrs, key)), None) for key in RANGES[1:]]


def _packing(attrs: Mapping[str, Any], stored: np.dtype) -> dict[str, Any]:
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


def _has_unwritten_chunks(stored: Any) -> bool:
    """Whether HDF5 makes up zeros for part of a dataset, which has no storage and no chosen fill value."""
    if not hasattr(stored, "is_virtual") or stored.is_virtual or stored.external or not stored.size:
        return False
    from h5py import h5d

    if stored.id.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        return False
    if stored.chunks is None:
        return stored.id.get_storage_size() == 0
    grid = (math.ceil(size / chunk) for size, chunk in zip(stored.shape, stored.chunks, strict=True))
    return stored.id.get_num_chunks() < math.prod(grid)


def _unwritten(stored: Any, index: Any) -> np.ndarray:
    places = [np.atleast_1d(np.arange(size)[cut]) for size, cut in zip(stored.shape, index, strict=True)]
    if stored.chunks is None:
        return np.ones([len(along) for along in places], bool)
    starts, members = zip(
        *(
            np.unique(p - p % size, return_inverse=True)
            for p, size in zip(places, stored.chunks, strict=True)
        ),
        strict=True,
    )
    absent = [stored.id.get_chunk_info_by_coord(at).byte_offset is None for at in itertools.product(*starts)]
    return np.array(absent, bool).reshape([len(along) for along in starts])[np.ix_(*members)]


def _hdf5_walk(group: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    for name in group:
        if (item := group.get(name)) is None:
            link = group.get(name, getlink=True)
            target = f"{link.path} in {link.filename}" if hasattr(link, "filename") else link.path
            raise InputError(
                f"`{prefix}{name}` in {group.file.filename} is a link to {target}, which is not there. "
                "Put that back, or remove the link."
            )
        if hasattr(item, "keys"):
            if item.id not in above:  # a link may lead back up
                yield from _hdf5_walk(item, f"{prefix}{name}/", (*above, item.id))
        elif getattr(item, "shape", None) is not None:
            yield prefix + name, item
