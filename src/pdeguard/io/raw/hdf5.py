"""The datasets of an HDF5 file, and the parts of them that were never written."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pdeguard.errors import InputError


def hdf5_datasets(group: Any) -> dict[str, Any]:
    """Every dataset of an open HDF5 file by its path, also those behind soft and external links."""
    return dict(_walk(group, "", (group.id,)))


def has_unwritten_chunks(stored: Any) -> bool:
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


def unwritten(stored: Any, index: Any) -> np.ndarray:
    """Which cells of `stored[index]` lie in such a part. An axis that an integer picks has length 1."""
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


def _walk(group: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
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
                yield from _walk(item, f"{prefix}{name}/", (*above, item.id))
        elif getattr(item, "shape", None) is not None:
            yield prefix + name, item
