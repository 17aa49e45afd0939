"""The CF attributes that some well-known models leave out, and their staggered grids."""

import re
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.io.gridded.blockwise import blockwise, read_whole
from pdeguard.io.gridded.dataset import assemble, renamed

from .coordinates import Grid, is_numeric, text

_STAGGERED = re.compile("_(rho|u|v|psi|stag)$")

Additions = dict[Any, xr.Variable]


def with_conventions(grid: Grid) -> Grid:
    """The same field, in a dataset that says in CF's words what its model's users know."""
    added = _roms(grid) | _wrf(grid) | _scrip(grid)
    if not added:
        return grid
    return Grid(assemble({**grid.dataset.variables, **added}, grid.dataset.attrs), grid.name)


def at_cells(array: xr.DataArray, grid: Grid) -> xr.Variable | None:
    """A variable on the field's axes. One that is stored half a cell away is averaged from both sides."""
    variable = array.variable[
        {dim: 0 for dim, size in array.sizes.items() if size == 1 and dim not in grid.dims}
    ]
    stems = {_STAGGERED.sub("", str(dim)): dim for dim in grid.dims}
    for dim in [dim for dim in variable.dims if dim not in grid.dims]:
        own, size = stems.get(_STAGGERED.sub("", str(dim))), variable.sizes[dim]
        if own is None or abs((count := grid.field.sizes[own]) - size) > 1:
            return None
        variable = renamed(variable, {dim: own})
        if count != size:
            before = np.arange(count) - (count > size)
            sides = (variable[{own: (before + k).clip(0, size - 1)}] for k in (0, 1))
            variable = blockwise(lambda a, b: (a + b) / 2, *sides)
    return variable if is_numeric(variable) else None


def _described(array: xr.DataArray, **attrs: str) -> Additions:
    variable = renamed(array.variable, {})
    variable.attrs = variable.attrs | attrs
    return {array.name: variable}


def _roms(grid: Grid) -> Additions:
    for dim, stretching in (("s_rho", "Cs_r"), ("s_w", "Cs_w")):
        levels, transform = grid.get(dim), grid.get("Vtransform")
        if dim in grid.dims and levels is not None and not text(levels, "formula_terms"):
            kind = 1 if transform is None else int(read_whole(transform).item())
            formula = f"s: {dim} C: {stretching} eta: zeta depth: h depth_c: hc"
            return _described(levels, standard_name=f"ocean_s_coordinate_g{kind}", formula_terms=formula)
    return {}


def _wrf(grid: Grid) -> Additions:
    """Dry pressure is C4F + C3F (MU + MUB) + P_TOP at the interfaces, and before version 4 C3F is ZNW."""
    base, change, b, ap = grid.get("MUB"), grid.get("MU"), grid.get("C3F", "ZNW"), grid.get("C4F")
    if "bottom_top" not in grid.dims or base is None or change is None or b is None:
        return {}
    added = {"MU+MUB": blockwise(np.add, change.variable, base.variable)}
    for term, stored in {"b": b, "ap": b * 0 if ap is None else ap}.items():
        edges = read_whole(stored).reshape(-1, stored.shape[-1])[0]
        added[f"_{term}_bnds"] = xr.Variable(("bottom_top", "_side"), np.stack([edges[:-1], edges[1:]], -1))
        added[f"_{term}"] = added[f"_{term}_bnds"].mean("_side")
    attrs = {
        "standard_name": "atmosphere_hybrid_sigma_pressure_coordinate",
        "formula_terms": "ap: _ap b: _b ps: MU+MUB",
    }
    return added | {"bottom_top": xr.Variable("bottom_top", added["_b"].data, attrs)}


def _scrip(grid: Grid) -> Additions:
    added: Additions = {}
    for axis in ("lat", "lon"):
        if (centres := grid.get(f"grid_center_{axis}")) is not None:
            added |= _described(centres, bounds=f"grid_corner_{axis}")
    return added
