"""MATLAB files. Version 7.3 is HDF5 with its axes reversed; the earlier ones are held whole."""

import io
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat, matlab, savemat, whosmat

from pdeguard.errors import InputError
from pdeguard.io.arrays import check_size
from pdeguard.io.gridded.stored import Contents, Stored

_HEADER = 128  # bytes. They end in the place of the objects' data, the version and the byte order
_OBJECTS = slice(116, 124)
_COMPRESSED = 15  # the tag of a variable
_CLASSES = {"double": "f8", "single": "f4", "logical": "u1"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class _Variable:
    """A variable of version 5, 6 or 7, which is loaded when it is first read."""

    def __init__(self, path: Path, name: str, shape: tuple[int, ...], kind: str) -> None:
        self.path, self.name, self.shape, self.dtype = path, name, shape, np.dtype(_CLASSES[kind])

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._values[index]

    @cached_property
    def _values(self) -> np.ndarray:
        check_size(f"`{self.name}`", 8 * math.prod(self.shape))
        if np.iscomplexobj(values := loadmat(self.path, variable_names=[self.name])[self.name]):
            raise InputError(f"`{self.name}` is complex, and must hold real numbers. Save its real part.")
        return values.astype(self.dtype, copy=False)


class _Reversed:
    """An HDF5 dataset with its axes in MATLAB's order."""

    def __init__(self, stored: Any) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape[::-1], stored.dtype
        self.chunks = stored.chunks and stored.chunks[::-1]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.transpose(self.stored[index if index is ... else index[::-1]])

    def __setitem__(self, index: Any, values: np.ndarray) -> None:
        self.stored[index[::-1]] = values.T


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    if _is_hdf5(path):
        import h5py

        from . import hdf5

        with h5py.File(path, "r") as file:
            yield {
                name: replace(stored, data=_Reversed(stored.data))
                for name, stored in hdf5.datasets(file).items()
                if bytes(stored.attrs.get("MATLAB_class", b"")).decode() in _CLASSES and name[0] != "#"
            }
    else:
        listed = [entry for entry in whosmat(path) if entry[2] in _CLASSES and entry[0][:2] != "__"]
        yield {name: Stored(name, _Variable(path, name, shape, kind)) for name, shape, kind in listed}


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Stored]) -> Iterator[list[Any]]:
    if _is_hdf5(path):
        from . import hdf5

        with hdf5.rewrite(path, draft, fields) as arrays:
            for array in arrays:
                array.attrs["MATLAB_class"] = np.bytes_("single" if array.dtype.itemsize == 4 else "double")
            yield [*map(_Reversed, arrays)]
        return
    corrected = {field.name: np.empty(field.shape, field.corrected_dtype) for field in fields}
    yield [*corrected.values()]
    with path.open("rb") as source, draft.open("wb") as file:
        file.write(header := source.read(_HEADER))
        read_up_to = _HEADER
        for name, alone in matlab.varmats_from_mat(source):  # the other variables are copied as bytes
            body = alone.getvalue()[_HEADER:]
            if header[_OBJECTS] == struct.pack("<Q", read_up_to):
                header = header[: _OBJECTS.start] + struct.pack("<Q", file.tell()) + header[_OBJECTS.stop :]
            read_up_to += len(body)
            if name in corrected:
                savemat(new := io.BytesIO(), {name: corrected[name]}, do_compression=body[0] == _COMPRESSED)
                body = new.getvalue()[_HEADER:]
            file.write(body)
        file.seek(0)
        file.write(header)


def _is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        ending = file.read(_HEADER)[_OBJECTS.stop :]
    if ending not in (b"\x00\x01IM", b"\x00\x02IM"):
        raise InputError(f"{path} is not a MATLAB file of version 5 to 7.3. Save it again, with -v7.")
    return ending[1] == 2
