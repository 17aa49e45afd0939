"""What the header of a file claims, held against the bytes that are there."""

import math
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from pdeguard.errors import InputError
from pdeguard.io.atomic import PathLike


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int  # of the values


def npy_header(file: IO[bytes], length: int, source: PathLike) -> NpyHeader:
    """The header of a `.npy` file that is `length` bytes long."""
    read = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    header = NpyHeader(*read(file), file.tell())
    if not header.dtype.hasobject:
        _check_length(source, length, header.offset + abs(math.prod(header.shape)) * header.dtype.itemsize)
    return header


def npz_headers(archive: ZipFile) -> dict[str, NpyHeader]:
    """The header of each array in a `.npz` archive."""
    headers = {}
    for entry in archive.infolist():
        if entry.filename.endswith(".npy"):
            with archive.open(entry) as file:
                source = f"{entry.filename} in {archive.filename}"
                headers[entry.filename.removesuffix(".npy")] = npy_header(file, entry.file_size, source)
    return headers


def check_netcdf(path: PathLike, root: Any) -> None:
    """Refuse a truncated NetCDF 3 file, whose lost end the library would read as zeros.

    The sizes are the least that the format's specification allows: words of 4 bytes, and counts of 4 or 8.
    """
    if not root.data_model.startswith("NETCDF3"):
        return
    count = 8 if root.data_model.endswith("DATA") else 4
    offset = 4 if root.data_model.endswith("CLASSIC") else 8

    def counted(value: Any) -> int:
        return count + 4 * math.ceil((len(value) if isinstance(value, str) else np.asarray(value).nbytes) / 4)

    def attributes(item: Any) -> int:
        return 4 + count + sum(counted(name) + 4 + counted(item.getncattr(name)) for name in item.ncattrs())

    needed = 12 + 3 * count + attributes(root) + sum(counted(name) + count for name in root.dimensions)
    for name, stored in root.variables.items():
        needed += counted(name) + count * (2 + stored.ndim) + attributes(stored) + 4 + offset
        needed += math.prod(stored.shape) * stored.dtype.itemsize
    _check_length(path, Path(path).stat().st_size, needed)


def _check_length(source: PathLike, length: int, needed: int) -> None:
    if length < needed:
        raise InputError(
            f"{source} is cut short: it has {length:,} bytes, and its header needs {needed:,}. Copy it again."
        )
