"""Cuts an array into pieces that are small enough to hold, and large enough to be quick."""

import itertools
import math
from collections.abc import Collection, Iterator

from pdeguard.io.gridded.variable import Index

BLOCK_VALUES = 2**22


def blocks(shape: tuple[int, ...], whole: Collection[int] = ()) -> Iterator[Index]:
    """Slices that cover `shape` once, in storage order, and never cut the axes `whole`."""
    room = BLOCK_VALUES // max(math.prod(shape[axis] for axis in whole), 1)
    cuts = []
    for axis, size in reversed(list(enumerate(shape))):
        step = max(size if axis in whole else min(size, room), 1)
        room //= 1 if axis in whole else step
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
    return itertools.product(*reversed(cuts))
