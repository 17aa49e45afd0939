"""A stored array with the labels that say what it means, whatever file or library holds it."""

import math
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal
from zipfile import BadZipFile

import numpy as np

from pdeguard.errors import InputError, unknown
from pdeguard.io.arrays import check_size

Index = tuple[slice, ...]
Variables = Mapping[str, "Variable"]

UNNAMED = "field"  # stands for the name of a file's only array, where it has none

_MARKERS = ("_FillValue", "missing_value")
_LEAST_MARKER = 999  # an array that is filled with 0, 1 or 300 starts from that value
_UNWRITTEN = 9.969209968386869e36  # what NetCDF holds where nothing was written


@dataclass(frozen=True, eq=False)
class Variable:
    """An array that is read slice by slice, and decoded by the CF conventions.

    Attributes:
        name: its path in the file, such as `ocean/salt`.
        data: the stored values: anything with `shape`, `dtype` and slicing.
        dims: a name for each axis, or None where the file gives none.
        spacing: for a coordinate, what its layout says of the points.
    """

    name: str
    data: Any
    dims: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    spacing: Literal["cells", "periodic"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the axes, or nothing."""
        return self.dims or ()

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.shape, strict=False))

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of the pieces in which the file packs the values, if it does."""
        stated = (
            self.data.chunking() if hasattr(self.data, "chunking") else getattr(self.data, "chunks", None)
        )
        stated = getattr(self.data, "shards", None) or stated
        even = isinstance(stated, list | tuple) and not any(isinstance(size, tuple) for size in stated)
        return tuple(stated or ()) if even else None  # Dask lists the size of every chunk

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def numeric(self) -> bool:
        return getattr(self.data.dtype, "kind", "O") in "biuf"

    @property
    def packed(self) -> bool:
        return self._packing != (1, 0)

    @property
    def float_dtype(self) -> np.dtype:
        """The type that holds the decoded values, and a correction to them."""
        if self.packed or self.data.dtype.kind != "f":
            return np.dtype(np.float64)
        return np.dtype(np.float32 if self.data.dtype.itemsize <= 4 else np.float64)

    @property
    def keeps_encoding(self) -> bool:
        """Whether corrected values fit the stored type. Integers would round the correction away."""
        return not self.packed and self.data.dtype.kind == "f" and self.data.dtype.itemsize >= 4

    def text(self, attribute: str) -> str:
        """An attribute as text, which is empty if there is none."""
        value = self.attrs.get(attribute, "")
        return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()

    def read(self, index: Index = ()) -> np.ndarray:
        """Physical values, with NaN where one is missing. They may share the memory of `data`."""
        if not self.numeric:
            raise InputError(f"`{self.name}` holds values of type {self.data.dtype}, and not real numbers.")
        if not index:
            check_size(f"`{self.name}`", math.prod(self.shape) * self.float_dtype.itemsize)
        try:
            stored = np.asarray(self.data[index or ...])
        except InputError:
            raise
        except (OSError, RuntimeError, ValueError, EOFError, BadZipFile, zlib.error) as error:
            raise InputError(f"Cannot read `{self.name}` ({error}). Is the file damaged?") from None
        values = self._unpack(stored)
        markers = [marker for key in _MARKERS for marker in self._numbers(key)]
        if stored.dtype.kind == "f":
            with np.errstate(over="ignore"):  # a marker is often stored in another precision
                markers = list(np.array([*markers, _UNWRITTEN]).astype(stored.dtype))
        lower, upper = self.valid_range
        missing = [stored == marker for marker in set(markers) if marker == marker]
        missing += [] if lower is None else [values < lower]
        missing += [] if upper is None else [values > upper]
        for marked in filter(np.any, missing):
            values = np.where(marked, np.nan, values)
        return values

    def read_along(self, dims: tuple[str, ...], index: Index) -> np.ndarray:
        """The values that go with `index` of an array whose axes are `dims`, shaped to broadcast over it."""
        own = tuple(index[dims.index(dim)] if size > 1 else slice(None) for dim, size in self.sizes.items())
        values = self.read(own).transpose([self.axes.index(dim) for dim in dims if dim in self.axes])
        return values[tuple(slice(None) if dim in self.axes else None for dim in dims)]

    @property
    def valid_range(self) -> tuple[float | None, float | None]:
        """The physical limits beyond which a reader takes a value as missing."""
        pair = self._numbers("valid_range")
        ends = (pair[:1], pair[1:]) if pair.size == 2 else map(self._numbers, ("valid_min", "valid_max"))
        limits: list[float | None] = []
        flipped = False
        for end in ends:
            if end.size and end.dtype.kind == "f" and self.data.dtype.kind != "f":  # already unpacked
                limits.append(float(end[0]))
            else:
                limits.append(float(self._unpack(end)[0]) if end.size else None)
                flipped |= bool(end.size) and self._packing[0] < 0
        return (limits[1], limits[0]) if flipped else (limits[0], limits[1])

    def encode(self, values: np.ndarray, index: Index) -> np.ndarray:
        """Corrected values as they are to be stored. A missing cell keeps the marker that it had."""
        if self.keeps_encoding and np.isnan(values.min()):
            return np.where(np.isnan(values), self.data[index], values)
        return values

    @property
    def corrected_attrs(self) -> dict[str, Any]:
        """The attributes that describe the values after `encode`."""
        if self.keeps_encoding:
            return dict(self.attrs)
        lower, upper = self.valid_range
        changed = {"valid_range": [lower, upper]} if self._numbers("valid_range").size == 2 else {}
        ends = {} if changed else {"valid_min": lower, "valid_max": upper}
        dropped = {"scale_factor", "add_offset", "_Unsigned", "valid_min", "valid_max"}
        stated = {key: np.nan for key in _MARKERS if key in self.attrs} | changed | ends
        return {key: value for key, value in self.attrs.items() if key not in dropped} | {
            key: np.array(value, self.float_dtype)[()] for key, value in stated.items() if value is not None
        }

    @property
    def _packing(self) -> tuple[float, float]:
        scale, offset = self._numbers("scale_factor"), self._numbers("add_offset")
        return float(scale[0]) if scale.size else 1.0, float(offset[0]) if offset.size else 0.0

    def _unpack(self, stored: np.ndarray) -> np.ndarray:
        values = np.asarray(stored, self.float_dtype)
        if self.text("_Unsigned").lower() == "true" and self.data.dtype.kind == "i":
            values = values % 256**self.data.dtype.itemsize
        return np.asarray(values * self._packing[0] + self._packing[1] if self.packed else values)

    def _numbers(self, attribute: str) -> np.ndarray:
        numbers = np.ravel(self.attrs.get(attribute, ()))
        if numbers.dtype.kind in "SUO":  # a number that was saved as text
            with suppress(ValueError, TypeError):
                numbers = numbers.astype(np.float64)
        return numbers if numbers.dtype.kind in "iuf" else np.empty(0)


def with_fill(attrs: Mapping[str, Any], fill: Any) -> Mapping[str, Any]:
    """The attributes, with what a file holds in unwritten cells as a marker, if it looks like one."""
    marks = fill is not None and (fill < 0 or fill >= _LEAST_MARKER)
    return {"_FillValue": fill, **attrs} if marks else attrs


def lookup(variables: Variables, name: str, near: Variable | None = None) -> Variable | None:
    """The variable of this name in any letter case: in the group of `near` or above it, else the only one."""
    name = name.strip("/")
    groups = PurePosixPath(near.name if near else "_").parents
    for path in (str(group / name) for group in groups):
        if path in variables:
            return variables[path]
        if alike := [key for key in variables if key.lower() == path.lower()]:
            return variables[alike[0]]
    elsewhere = _named(variables, name)
    return elsewhere[0] if len(elsewhere) == 1 else None


def find(variables: Variables, name: str, near: Variable | None = None) -> Variable:
    """As `lookup`, for a name that the user gave."""
    if found := lookup(variables, name, near):
        return found
    if several := _named(variables, name):
        paths = ", ".join(variable.name for variable in several[:5])
        raise InputError(f"{len(several)} groups hold a variable {name!r}. Give its path, such as {paths}.")
    raise unknown("variable", name, list(variables)[:40])


def _named(variables: Variables, name: str) -> list[Variable]:
    return [variable for variable in variables.values() if variable.short_name.lower() == name.lower()]
