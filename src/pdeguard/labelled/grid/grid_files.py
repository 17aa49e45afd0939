"""Geometry that lies outside the field's own file: in a mesh or grid file, or in CF's external variables."""

import glob
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.io.gridded.dataset import assemble, open_dataset, renamed
from pdeguard.io.gridded.layouts import open_file
from pdeguard.io.gridded.names import HORIZONTAL, TEMPORAL, VERTICAL, is_of_mesh, role_of_name

from .axes import placements
from .coordinates import Grid, is_numeric, role_of, text
from .sizes import meshes

_IDENTITY = ("source_id", "model_id", "grid_label")  # attributes by which CMIP tells one grid from another


def with_grid_file(grid: Grid, other: xr.Dataset) -> Grid:
    """The field, in a dataset that also has the variables of a grid file, on the field's axes.

    Axes meet by name, or else by length. Where both have a variable, the field's own file wins.
    """
    there = Grid(
        assemble({**other.variables, grid.name: xr.Variable((), 0, grid.field.attrs)}, {}), grid.name
    )
    free = grid.dims_of(*HORIZONTAL, None)
    names = {dim: dim for dim, size in other.sizes.items() if grid.field.sizes.get(dim) == size}
    for dims in _cell_axes(there):
        if not set(free) & set(names.values()) and not set(dims) & set(names):
            like = xr.Variable(
                [f"?{dim}" for dim in dims], np.broadcast_to(0, [other.sizes[dim] for dim in dims])
            )
            if 1 not in like.shape and len(fits := placements(like, grid, free)) == 1:
                names |= dict(zip(dims, fits[0], strict=True))
    if not set(names.values()) & set(free):
        raise InputError(
            f"No axis of the --weights file ({_sizes(other)}) is one of {grid} ({_sizes(grid.field)}), by "
            "name or by length. Give the grid that the field is on."
        )
    for level in set(grid.dims_of(*VERTICAL)) - names.keys():  # NEMO's mesh file calls it `z`
        alike = [
            dim for dim, size in other.sizes.items() if size == grid.field.sizes[level] and dim not in names
        ]
        names |= dict.fromkeys([dim for dim in alike if role_of_name(str(dim)) in VERTICAL][:1], level)
    variables = {}
    for name, variable in other.variables.items():
        # A grid file has one time, if any, and FESOM repeats its areas for each level.
        spare = [
            dim
            for dim, size in variable.sizes.items()
            if dim not in names and (size == 1 or (name == "nod_area" and variable.ndim > 1))
        ]
        steady = [
            dim for dim, size in variable.sizes.items() if size == 1 and role_of_name(str(dim)) in TEMPORAL
        ]
        if name not in (*spare, *steady):
            variables[names.get(name, name)] = renamed(variable[dict.fromkeys(spare + steady, 0)], names)
    for name in variables.keys() & grid.dataset.variables.keys() - {grid.name}:
        role = role_of(name, variables[name])
        if role in ("latitude", "longitude", "plane", *VERTICAL) or (name in grid.dims and role is None):
            _check_same(grid.array(name), xr.DataArray(variables[name]), grid)
        if bounds := text(variables[name], "bounds"):  # the field's file may have lost them
            variables[f"{name}_bnds"] = variables.get(bounds, xr.Variable((), 0))
    own = {grid.name: grid.field.variable} | dict(grid.dataset.variables)
    return Grid(assemble(own | variables | own, other.attrs | grid.dataset.attrs), grid.name)


def check_same_axes(grid: Grid, other: Grid) -> None:
    """Refuse a variable of another file if it has other positions or times along one of the field's axes."""
    for dim in set(other.dims) & set(grid.dims):
        here, there = grid.coordinate(dim), other.coordinate(dim)
        if here is not None and there is not None:
            if grid.roles[dim] in TEMPORAL and text(here, "units") != text(there, "units"):
                continue  # the times count from different dates
            _check_same(here, there, grid)


def _check_same(here: xr.DataArray, there: xr.DataArray, grid: Grid) -> None:
    if not (grid.covers(here) and is_numeric(there) and here.shape == there.shape):
        return
    a, b = read_whole(here), read_whole(there)
    apart = np.abs((a - b + 180) % 360 - 180 if role_of(here.name, here) == "longitude" else a - b)
    # Positions of a curved grid are often junk over land, and not the same junk in each file.
    if np.mean(apart > 1e-4 * (np.nanmax(a) - np.nanmin(a)) + 1e-6) > (0.5 if here.ndim > 1 else 0):
        raise InputError(
            f"The other file lies on other values of `{here.name}` than the field. Use one grid."
        )


def from_beside(grid: Grid, name: str) -> tuple[xr.DataArray, Path] | None:
    """A variable from the file that is named after it in the field's folder, as CMIP's `areacella_*.nc` is.

    It must be of the same model and on the same coordinates. If several are, they must agree.
    """
    source = grid.field.encoding.get("source")
    paths = Path(source).parent.glob(f"{glob.escape(name)}[._]*") if source and "/" not in name else ()
    ours, found = {key: value for key, value in grid.dataset.attrs.items() if key in _IDENTITY}, []
    for path in sorted(paths):
        with suppress(InputError), open_file(path) as contents:
            other = open_dataset(contents)
            if name not in other.variables or any(
                other.attrs.get(key, own) != own for key, own in ours.items()
            ):
                continue
            there = Grid(other, name)
            if there.field.sizes.items() <= grid.field.sizes.items():
                with_grid_file(grid, other)  # which refuses other places
                check_same_axes(grid, there)
                found.append((there.field.load(), path))
    return found[0] if found and all(array.equals(found[0][0]) for array, _ in found) else None


def _cell_axes(there: Grid) -> Iterator[tuple[Hashable, ...]]:
    """The axes along which a grid file may list its cells, the likeliest first."""
    for mesh in meshes.topologies(there):
        axes = meshes.locations(there, mesh)
        kinds = [text(there.field, "location"), "face", "node", "edge"]
        yield from ((axes[kind],) for kind in kinds if kind in axes)
    variables = there.dataset.variables
    yield tuple(
        name for name, one in variables.items() if one.dims == (name,) and role_of(name, one) in HORIZONTAL
    )
    for name, variable in variables.items():
        if role_of(name, variable) in HORIZONTAL or "area" in str(name).lower():
            yield tuple(dim for dim in variable.dims if variable.sizes[dim] > 1)[-2:]
    yield from ((dim,) for dim in there.dataset.dims if is_of_mesh(str(dim)))


def _sizes(item: xr.Dataset | xr.DataArray) -> str:
    return ", ".join(f"{dim}: {size}" for dim, size in [*item.sizes.items()][:8])
