"""Cuts an array into pieces that are small enough to hold, and large enough to be quick."""

import itertools
import math
from collections.abc import Collection, Iterator

from pdeguard.errors import InputError

Index = tuple[slice, ...]

BLOCK_VALUES = 2**22
MOST_CHUNKS = 2**12  # in a block, since HDF5 and Zarr spend kilobytes on each, however small
MOST_HELD = 2**25  # values, beyond which whole slices are not gathered into one block
MOST_VALUES, MOST_CELLS, MOST_SLICES = 10**11, 250_000_000, 100_000_000


def check_count(name: object, count: int, limit: int, what: str) -> None:
    """Refuse an array that has more than `limit` of `what`."""
    if count > limit:
        raise InputError(f"`{name}` has {count:,} {what}, and the limit is {limit:,}. Use a part of it.")


def blocks(
    shape: tuple[int, ...], whole: Collection[int] = (), grain: tuple[int, ...] | None = None
) -> Iterator[Index]:
    """Slices that cover `shape` once, in storage order. They cut neither the axes `whole` nor a `grain`."""
    least = _least(shape, whole, grain)
    room = BLOCK_VALUES // math.prod(least)
    if grain:
        room = min(room, MOST_CHUNKS * math.prod(_least(shape, (), grain)) // math.prod(least))
    cuts = []
    for size, unit in zip(reversed(shape), reversed(least), strict=True):
        units = max(min(math.ceil(size / unit), room), 1)
        room, step = room // units, units * unit
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
    return itertools.product(*reversed(cuts))


def can_hold(shape: tuple[int, ...], whole: Collection[int], grain: tuple[int, ...] | None) -> bool:
    """Whether such blocks are small enough, or no larger than they would be if any axis could be cut."""
    return math.prod(_least(shape, whole, grain)) <= max(MOST_HELD, math.prod(_least(shape, (), grain)))


def _least(shape: tuple[int, ...], whole: Collection[int], grain: tuple[int, ...] | None) -> list[int]:
    units = zip(shape, grain or (1,) * len(shape), strict=True)
    return [max(size if axis in whole else min(size, unit), 1) for axis, (size, unit) in enumerate(units)]
