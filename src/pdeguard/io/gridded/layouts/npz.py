"""A `.npz` archive. The other members are copied as bytes, so pickled ones are kept and never loaded."""

import copy
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, ZipFile

import numpy as np
from numpy.lib import format as npy

from pdeguard.io.arrays import check_size
from pdeguard.io.gridded.stored import Contents, Stored
from pdeguard.io.raw.truncation import NpyHeader, npz_headers

from .npy import NpyArray

PIECE = 2**20  # bytes that are copied at a time. A member no larger is held whole


class _Member(NpyArray):
    """A large array is read where it lies in the archive. A compressed one is unpacked when first read."""

    def __init__(self, path: Path, archive: ZipFile, name: str, header: NpyHeader) -> None:
        self.archive, self.entry = archive, archive.getinfo(f"{name}.npy")
        with path.open("rb") as file:  # a zip's local header has 30 bytes, which end in two more lengths
            file.seek(self.entry.header_offset + 26)
            start = self.entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        super().__init__(path, header._replace(offset=start + header.offset))

    def __getitem__(self, index: Any) -> np.ndarray:
        return super().__getitem__(index) if self._unpacked is None else self._unpacked[index]

    @cached_property
    def _unpacked(self) -> np.ndarray | None:
        with self.archive.open(self.entry) as file:
            if self.entry.compress_type != ZIP_STORED or self.entry.file_size <= PIECE:
                return npy.read_array(file, allow_pickle=False)
            while file.read(PIECE):  # which tests its checksum
                pass
        return None


@contextmanager
def read(path: Path) -> Iterator[Contents]:
    with ZipFile(path) as archive:
        check_size(path, sum(entry.file_size for entry in archive.infolist() if entry.compress_type))
        headers = npz_headers(archive)
        yield {name: Stored(name, _Member(path, archive, name, headers[name])) for name in headers}


@contextmanager
def rewrite(path: Path, draft: Path, fields: Sequence[Stored]) -> Iterator[list[NpyArray]]:
    """Blocks come in any order, so each field is written to a file of its own and then packed."""
    arrays = {f"{f.name}.npy": NpyArray.like(f, draft.with_suffix(f".{k}.npy")) for k, f in enumerate(fields)}
    yield list(arrays.values())
    with ZipFile(path) as old, ZipFile(draft, "w") as new:
        new.comment = old.comment
        for entry in old.infolist():
            corrected = arrays.get(entry.filename)
            with (
                corrected.path.open("rb") if corrected else old.open(entry) as source,
                new.open(copy.copy(entry), "w", force_zip64=True) as target,
            ):
                shutil.copyfileobj(source, target, PIECE)
