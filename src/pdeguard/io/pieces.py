"""Runs that arrive in pieces, and may be too many to hold at once."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pdeguard.io.arrays import (
    CF_ENCODING,
    HDF5_SUFFIXES,
    HDF5_WRITING,
    Arrays,
    check_destination,
    check_size,
    joined,
    reading,
    write_arrays,
)
from pdeguard.io.atomic import PathLike, replacing

CHUNK_BYTES = 2**16  # a chunk holds whole runs: one, or as many as fit in this
LARGE = 2**28  # bytes, from which a file is read in pieces


def write_pieces(path: PathLike, pieces: Iterable[Arrays]) -> None:
    """Join pieces along their first axis. HDF5 takes one at a time; other formats need all in memory.

    The file is replaced whole or not at all.
    """
    if check_destination(path) in HDF5_SUFFIXES:
        with replacing(path) as draft:
            _stream(draft, pieces)
    else:
        write_arrays(path, joined(pieces))


def _stream(path: Path, pieces: Iterable[Arrays]) -> None:
    import h5py

    with h5py.File(path, "w", **HDF5_WRITING) as file:
        for piece in pieces:
            for name, array in piece.items():
                run = array.shape[1:]
                if name not in file:
                    together = max(1, CHUNK_BYTES // (array.itemsize * int(np.prod(run))))
                    file.create_dataset(
                        name, (0, *run), array.dtype, maxshape=(None, *run), chunks=(together, *run)
                    )
                dataset = file[name]
                written = len(dataset)
                dataset.resize(written + len(array), axis=0)
                dataset[written:] = array


@contextmanager
def opened(path: PathLike) -> Iterator[dict[str, Any] | None]:
    """The arrays of a large HDF5 file of runs, left on disk to be read in pieces; else None."""
    if (
        Path(path).suffix.lower() not in HDF5_SUFFIXES
        or not Path(path).is_file()
        or Path(path).stat().st_size < LARGE
    ):
        yield None
        return
    import h5py

    with reading(path):
        file = h5py.File(path, "r")
    with file:
        arrays = {name.lower(): item for name, item in file.items() if isinstance(item, h5py.Dataset)}
        if (
            not {"state", "control"} <= arrays.keys()
            or arrays["state"].shape[1:2] == arrays["control"].shape[1:2]
            or any(key in item.attrs for item in arrays.values() for key in CF_ENCODING)
        ):
            yield None  # another layout, which is read whole
            return
        check_size(f"One run of {path}", 256 * sum(8 * math.prod(item.shape[1:]) for item in arrays.values()))
        yield arrays | ({"start": arrays["start"][()]} if "start" in arrays else {})
