"""Cuts an array into pieces that are small enough to hold, and large enough to be quick."""

import itertools
import math
from collections.abc import Collection, Iterator

from pdeguard.errors import InputError

Index = tuple[slice, ...]

BLOCK_VALUES = 2**22
MOST_CHUNKS = 2**12  # in a block, since HDF5 and Zarr spend kilobytes on each, however small
MOST_HELD = 2**25  # cell weights, beyond which they are worked out for each block
MOST_VALUES, MOST_CELLS, MOST_SLICES = 10**11, 250_000_000, 100_000_000


def check_count(name: object, count: int, limit: int, what: str) -> None:
    """Refuse an array that has more than `limit` of `what`."""
    if count > limit:
        raise InputError(f"`{name}` has {count:,} {what}, and the limit is {limit:,}. Use a part of it.")


def block_shape(
    shape: tuple[int, ...], whole: Collection[int] = (), grain: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """The shape of blocks that cut neither the axes `whole` nor a `grain`. The last axes are filled first."""
    least = _least(shape, whole, grain)
    room = BLOCK_VALUES // math.prod(least)
    if grain:
        room = min(room, MOST_CHUNKS * least_size(shape, (), grain) // math.prod(least))
    steps: list[int] = []
    for size, unit in zip(reversed(shape), reversed(least), strict=True):
        units = max(min(math.ceil(size / unit), room), 1)
        room //= units
        steps.insert(0, units * unit)
    return tuple(steps)


def blocks(shape: tuple[int, ...], grain: tuple[int, ...] | None = None) -> Iterator[Index]:
    """The indexes of such blocks, which cover `shape` once, in storage order."""
    axes = zip(shape, block_shape(shape, (), grain), strict=True)
    return itertools.product(*([slice(k, min(k + step, n)) for k in range(0, n, step)] for n, step in axes))


def least_size(shape: tuple[int, ...], whole: Collection[int], grain: tuple[int, ...] | None) -> int:
    """The number of values in the smallest such block."""
    return math.prod(_least(shape, whole, grain))


def _least(shape: tuple[int, ...], whole: Collection[int], grain: tuple[int, ...] | None) -> list[int]:
    units = zip(shape, grain or (1,) * len(shape), strict=True)
    return [max(size if axis in whole else min(size, unit), 1) for axis, (size, unit) in enumerate(units)]
