"""The sizes of cells, with one module for each way in which a file can give them."""

from dataclasses import dataclass

import xarray as xr

EARTH_RADIUS = 6_371_000.0  # m


@dataclass(frozen=True)
class Weights:
    """The size of each cell, or one factor of it.

    Attributes:
        sizes: on some of the field's axes. Those that change with time are read when they are used.
        source: where they came from, in words.
        unit: their unit, or None where the file does not say.
        notes: what a user should know of them, such as cells that were mended.
        inputs: the paths of other fields that they were worked out from.
    """

    sizes: xr.Variable
    source: str
    unit: str | None = None
    notes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
