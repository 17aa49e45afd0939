"""An array as a file holds it: what a layout finds, and what its writer needs to put values back."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.io.cf_decoding import MARKERS, PACKING, RANGES, decoded, markers, valid_range
from pdeguard.io.raw.lazy import lazily

Contents = Mapping[str, "Stored"]  # of a file, by path

UNNAMED = "field"  # stands for the name of a file's only array, where it has none
ROOT = "/"  # the path of an empty array that carries the file's own attributes

# Attributes by which a layout tells what the CF conventions have no word for.
POINTS = "_points"  # of a coordinate: "nodes", "cells" or "periodic"
SCALE_OF = "_scale_of_axis"  # of a coordinate: the position of its axis in a field whose axes have no names
ALIAS = "_alias"  # of an array that is in the file under another path too


@dataclass(frozen=True, eq=False)
class Stored:
    """An array that has not been read.

    Attributes:
        name: its path in the file, such as `ocean/salt`.
        data: the stored values: anything with `shape`, `dtype` and slicing.
        dims: a name for each axis, or None where the file gives none.
        attrs: its attributes.
    """

    name: str
    data: Any = field(default_factory=lambda: np.empty((), object))
    dims: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def variable(self) -> xr.Variable:
        """The physical values, read on demand. Axes with no names get made-up ones of their own."""
        made_up = [f"dim_{zlib.crc32(self.name.encode())}_{k}" for k in range(len(self.shape))]
        dims, kind = self.dims or made_up, getattr(self.data.dtype, "kind", "O")
        if kind in "biuf":
            variable = decoded(self.data, self.attrs, dims, self.name)
        elif kind in "Mm":
            variable = xr.Variable(dims, np.asarray(self.data[...]), self.attrs)
        else:
            variable = xr.Variable(dims, lazily(self.data.__getitem__, self.shape, object), self.attrs)
        variable.encoding["path"] = self.name
        return variable

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of the pieces in which the file packs the values, if it does."""
        data = self.data
        stated = data.chunking() if hasattr(data, "chunking") else getattr(data, "chunks", None)
        stated = getattr(data, "shards", None) or stated
        return tuple(stated) if isinstance(stated, list | tuple) else None

    @property
    def valid_range(self) -> tuple[float | None, float | None]:
        """The physical limits beyond which a reader takes a value as missing."""
        return valid_range(self.attrs, np.dtype(self.data.dtype))

    @property
    def keeps_encoding(self) -> bool:
        """Whether corrected values fit the stored type. Integers would round the correction away."""
        floats = self.data.dtype.kind == "f" and self.data.dtype.itemsize >= 4
        return floats and not self.variable.encoding.keys() & PACKING

    @property
    def corrected_dtype(self) -> np.dtype:
        """The type in which corrected values are stored."""
        return self.data.dtype if self.keeps_encoding else self.variable.dtype

    @property
    def corrected_attrs(self) -> dict[str, Any]:
        """The attributes that describe the values after `encode`."""
        if self.keeps_encoding:
            return dict(self.attrs)
        lower, upper = self.valid_range
        paired = "valid_range" in self.attrs and None not in (lower, upper)
        ends = {"valid_range": [lower, upper]} if paired else {"valid_min": lower, "valid_max": upper}
        stated = {key: np.nan for key in MARKERS if key in self.attrs} | ends
        return {key: value for key, value in self.attrs.items() if key not in (*PACKING, *RANGES)} | {
            key: np.array(value, self.corrected_dtype)[()]
            for key, value in stated.items()
            if value is not None
        }

    def encode(self, values: np.ndarray, index: tuple[slice, ...], upper: float = np.inf) -> np.ndarray:
        """Corrected values as they are to be stored. Each NaN is overwritten with what its cell had.

        A value that lands on a marker of missing ones moves by the least step, down if the marker is `upper`.
        """
        for marker in markers(self.attrs, np.dtype(self.data.dtype)) if self.keeps_encoding else ():
            if (hit := values == marker).any():
                step = max(np.spacing(abs(marker)), np.finfo(values.dtype).tiny)
                values = np.where(hit, marker - step if marker >= upper else marker + step, values)
        if not np.isnan(values.min()):
            return values
        before = self.data[index] if self.keeps_encoding else self.variable[index].values
        np.copyto(values := np.require(values, requirements="W"), before, where=np.isnan(values))
        return values
