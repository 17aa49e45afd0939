"""The cells that belong to a field, where the others hold a number and are not marked as missing.

The name of a mask seldom says which side counts, or that it concerns this field: a land mask lies beside air
temperatures too. So a mask is used if its name is one that a model gives to its wet cells, or if the field
itself is blank on one side of it.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.io.gridded.blockwise import blockwise

from .axes import placements
from .coordinates import Grid, is_numeric, is_unnamed, text, title

_SAMPLES = 8  # slices in which one side of a mask must be blank
_WET = re.compile(r"wet(_[cuve])?|mask_(rho|u|v|psi)|maskc")
_ANY = re.compile(r".*mask(?!ed).*|(.*_)?lsm(_.*)?|wet(_[cuve])?|kmt")


@dataclass(frozen=True)
class Mask:
    """True where a cell counts, on some of the field's axes, and in words what says so."""

    inside: xr.Variable
    source: str

    @classmethod
    def of(cls, variable: xr.Variable, name: str, *, zero: bool = False) -> "Mask":
        """The cells where a variable is neither zero nor missing, or with `zero` all the others."""
        inside = blockwise(lambda values: (np.nan_to_num(values) != 0) != zero, variable, dtype=bool)
        return cls(inside, f"cells where `{name}` is {'not ' * zero}0")


def is_mask(name: str, variable: Any) -> bool:
    """Whether a variable is named as a mask."""
    return bool(_ANY.fullmatch(name.lower())) or text(variable, "standard_name").endswith("_binary_mask")


def supplied_mask(grid: Grid, space: tuple) -> tuple[Mask | None, tuple[str, ...]]:
    """The mask that the dataset has for the field, if any, and a note on a plain `mask` that was not used."""
    notes, found = [], []
    for name, stored in grid.dataset.variables.items():
        word = str(name).lower()
        if not is_mask(word, stored) or name == grid.name or not is_numeric(stored) or not stored.ndim:
            continue
        array = grid.array(name)
        fits = placements(array, grid, space) if is_unnamed(array) else [array.dims] * grid.covers(array)
        if len(fits) != 1 or not set(fits[0]) & set(space):
            continue
        variable = xr.Variable(fits[0], stored.values) if is_unnamed(array) else stored
        if variable.shape != tuple(grid.field.sizes[dim] for dim in variable.dims):
            continue
        if _WET.fullmatch(word) and not set(variable.dims) & set(grid.dims_of("time")):  # or it is a field
            mask = Mask.of(variable, title(array))
            return None if mask.inside.all() else mask, ()
        if (blank := _blank_side(grid, variable)) is not None:
            found.append((blank[1], Mask.of(variable, title(array), zero=blank[0])))
        elif word == "mask":
            notes.append(f"`{title(array)}` was not used, since neither side of it is blank; see --mask")
    if found:  # of NEMO's `tmask` and `umask`, the field's own is the one that leaves out most
        return max(found, key=lambda pair: pair[0])[1], ()
    return None, tuple(notes)


def _blank_side(grid: Grid, mask: xr.Variable) -> tuple[bool, int] | None:
    """The one side of a mask on which the field holds a single number, and in how many cells."""
    times = grid.dims_of("time", "lead", "batch")
    dims = tuple(dim for dim in mask.dims if dim not in times)
    others = {dim: size for dim, size in grid.field.sizes.items() if dim not in dims}
    sides: dict[bool, list[np.ndarray]] = {False: [], True: []}
    for share in np.linspace(0, 1, min(max(others.values(), default=1), _SAMPLES)):
        at = {dim: round(share * (size - 1)) for dim, size in others.items()}
        flags = np.nan_to_num(mask.isel(at, missing_dims="ignore").values) != 0
        values = grid.field.variable[at].compute().transpose(*dims).values
        for side, found in sides.items():
            found.append(values[(flags == side) & ~np.isnan(values)])
    levels = {side: np.concatenate(found) for side, found in sides.items()}
    if not all(map(len, levels.values())):  # the field is missing there already, or the mask has one side
        return None
    blank = [side for side, values in levels.items() if np.ptp(values) == 0]
    blank = [side for side in blank if levels[side][0] == 0] if len(blank) == 2 else blank
    return (blank[0], len(levels[blank[0]])) if len(blank) == 1 else None
