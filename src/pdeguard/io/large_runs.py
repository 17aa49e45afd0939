"""Runs that arrive in pieces, and may be too many to hold at once."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pdeguard.io.arrays import (
    HDF5_SUFFIXES,
    HDF5_WRITING,
    Arrays,
    check_destination,
    check_size,
    check_suffix,
    joined,
    reading,
    write_arrays,
)
from pdeguard.io.atomic import PathLike, replacing
from pdeguard.io.columns import ROLES, Columns
from pdeguard.io.raw.hdf5 import hdf5_datasets
from pdeguard.io.sentinels import without_sentinels

CHUNK_BYTES = 2**16  # a chunk holds whole runs: one, or as many as fit in this
LARGE = 2**28  # bytes of runs, from which they are read in pieces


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


class StoredRuns:
    """One role's array in an open file. Indexing reads some runs, with NaN for whatever is no reading."""

    def __init__(self, role: str, variable: Any, columns: Columns | None) -> None:
        self._role, self._variable, self._columns = role, variable, columns
        self.shape, self.dtype, self.ndim = variable.shape, variable.dtype, variable.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, runs: slice | int | np.ndarray) -> np.ndarray:
        if isinstance(runs, slice):
            values = self._variable[runs].values
        else:  # one by one, or all that lies between them would be read too
            values = np.stack([self._variable[run].values for run in np.ravel(runs)])
        values = without_sentinels(values, self._role, self._columns, axes=2)[0]
        return values[0] if np.isscalar(runs) else values


def kept_on_disk(role: str, array: Any, columns: Columns | None) -> Any:
    """A large HDF5 dataset that the user has opened, as `StoredRuns`. Any other array as it is."""
    if not type(array).__module__.startswith("h5py") or array.nbytes < LARGE:
        return array
    from pdeguard.io.cf_decoding import decoded

    return StoredRuns(role, decoded(array), columns)


@contextmanager
def opened(path: PathLike, columns: Columns | None = None) -> Iterator[dict[str, Any] | None]:
    """The runs of a large HDF5 file, as a `StoredRuns` for each role, and their `start`; else None.

    `columns` says which readings are `bad` or `valid`.
    """
    if Path(path).suffix.lower() not in HDF5_SUFFIXES or not Path(path).is_file():
        yield None
        return
    check_suffix(path)
    import h5py

    from pdeguard.io.cf_decoding import decode, decoded

    with ExitStack() as stack:
        with reading(path):
            stored = {n.lower(): d for n, d in hdf5_datasets(stack.enter_context(h5py.File(path))).items()}
            runs = {role: stored[role] for role in ROLES if role in stored}
        if (
            not {"state", "control"} <= runs.keys()
            or sum(dataset.nbytes for dataset in runs.values()) < LARGE
            or any(dataset.dtype.kind not in "iuf" for dataset in runs.values())
            or runs["state"].shape[1:2] == runs["control"].shape[1:2]
        ):
            yield None  # small, or another layout, which is read whole
            return
        check_size(f"One run of {path}", 256 * sum(8 * math.prod(item.shape[1:]) for item in runs.values()))
        start = {"start": decode(stored["start"])} if "start" in stored else {}
        yield {role: StoredRuns(role, decoded(dataset), columns) for role, dataset in runs.items()} | start
