"""The weight of each cell: its area, times its thickness, times the share of it that the values stand for.

Each factor comes from the first source that the file allows. Where it allows none, the user is asked.
"""

import math
import operator
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import blockwise, read_whole
from pdeguard.io.gridded.dataset import assemble
from pdeguard.io.gridded.names import HORIZONTAL, VERTICAL, is_of_mesh
from pdeguard.io.gridded.stored import POINTS

from . import units
from .axes import laid_on_space, listed
from .cell_methods import portion, summed_axes
from .coordinates import Grid, text, title
from .grid_files import from_beside
from .sizes import EARTH_RADIUS, Weights, areas, levels, measures, meshes, projections, widths

SPHERE = 4 * math.pi * EARTH_RADIUS**2
_OVERLAP = 1.03  # spheres: the halo of a coarse ocean model adds about 1%
_MESH_TABLE = re.compile(
    r"(mesh|node|cell)?_?(pos|points|coord\w*|xyz?|vertices|nodes|cells|faces|tris?|triangles|elem\w*|conn\w*)"
)
_FRACTIONS = {"land": ("sftlf", "landfrac"), "sea": ("sftof", "ocnfrac"), "sea_ice": ("siconc", "siconca")}


def equal_weights(source: str) -> Weights:
    return Weights(xr.Variable((), 1.0), source, "")


def stored_weights(array: xr.DataArray, grid: Grid, space: Sequence[Hashable], how: str) -> Weights:
    """Sizes or a factor of them, as a variable holds them. Percentages become shares."""
    sizes, unit = laid_on_space(array, grid, space, "The variable"), text(array, "units")
    if unit in ("%", "percent"):
        sizes, unit = blockwise(lambda percent: percent / np.float64(100), sizes), "1"
    return Weights(sizes, f"`{title(array)}`, {how}", unit or None, inputs=(title(array),))


def find_weights(
    grid: Grid, space: Sequence[Hashable], points: Mapping[Hashable, str], measure: Weights | None
) -> list[Weights]:
    """The factors of the weights over the axes `space`.

    `points` marks axes as "nodes", "cells" or "periodic". `measure` is a stored area or volume.
    """
    summed = summed_axes(grid, space)
    left = [dim for dim in space if dim not in summed]
    factors = [equal_weights(f"1 for each cell, since {reason}") for reason in dict.fromkeys(summed.values())]
    if left and summed:
        factors = [replace(factor, source=f"{listed([*summed])}: {factor.source}") for factor in factors]
    if measure and not set(measure.sizes.dims) & set(summed) and set(measure.sizes.dims) & set(left):
        factors.append(measure)
    elif [dim for dim in left if grid.roles[dim] not in VERTICAL]:
        surface = _surface(grid, left, points)
        if surface and not set(surface.sizes.dims) & set(summed) and set(surface.sizes.dims) & set(left):
            factors.append(surface)
    covered = {dim for factor in factors for dim in factor.sizes.dims}
    for dim in [dim for dim in left if dim not in covered]:
        layer = levels.thickness(grid, dim) if grid.roles[dim] in VERTICAL else None
        if layer is None:
            _check_has_geometry(grid, dim, left, points)
        factors.append(layer or widths.along(grid, dim, points.get(dim), space))
    if measure is None and left and (absent := measures.measure_names(grid.field)):
        factors[-1] = replace(
            factors[-1], source=f"{factors[-1].source} (cell_measures names `{absent[0]}`, which is not here)"
        )
    _check_fits_globe(grid, factors)
    return factors


def area_fraction(grid: Grid, space: Sequence[Hashable], density: xr.DataArray | None) -> Weights | None:
    """The share of each cell that a mean `where land`, or the like, is taken over (CF 7.3.3).

    A user's `density` may be that share, and is taken to include it if the data have none.
    """
    kind = portion(grid)
    if kind is None or summed_axes(grid, space).keys() >= set(space):
        return None
    usual, how = _FRACTIONS.get(kind, ()), f"the share of {kind.replace('_', ' ')} in each cell"
    if density is not None and (
        density.name in ("1", *usual) or text(density, "standard_name") == f"{kind}_area_fraction"
    ):
        return None
    for stored in (*grid.having("standard_name", f"{kind}_area_fraction"), *map(grid.get, usual)):
        if stored is not None and grid.covers(stored):
            return stored_weights(stored, grid, space, how)
    if density is not None or text(grid.field, "standard_name") == f"{kind}_area_fraction" or kind == "sea":
        return None  # the cells of an ocean model are all sea, unless it stores a fraction
    if usual and (beside := from_beside(grid, usual[0])):
        return stored_weights(beside[0], grid, space, f"{how}, from {beside[1].name}")
    example = f", such as the file of `{usual[0]}`" if usual else ""
    raise InputError(
        f"{grid} is a mean over the {kind.replace('_', ' ')} in each cell, says its cell_methods, and the "
        f"data do not say how much that is. Give that share with --density FILE{example}. "
        "If it fills every cell, say --density 1."
    )


def multiplied(factors: Sequence[Weights], grid: Grid) -> Weights:
    """The product, in float64 and in the order of the field's axes. A missing size counts as 0."""
    source = "; ".join(factor.source for factor in factors)

    def product(*blocks: np.ndarray) -> np.ndarray:
        sizes: Any = reduce(operator.mul, blocks, np.float64(1))
        sizes = np.where(np.isnan(sizes), 0.0, sizes)
        if sizes.size and (sizes.min() < 0 or sizes.max() == np.inf):
            raise InputError(f"The weights ({source}) have negative or infinite values. Give cell sizes.")
        return sizes

    sizes = {dim: n for dim, n in grid.field.sizes.items() if any(dim in one.sizes.dims for one in factors)}
    order = [xr.Variable(dim, np.broadcast_to(True, n)) for dim, n in sizes.items()]
    return Weights(
        blockwise(
            lambda *blocks: product(*blocks[len(order) :]), *order, *(factor.sizes for factor in factors)
        ),
        source,
        units.product(*(factor.unit for factor in factors)),
        tuple(note for factor in factors for note in factor.notes),
        tuple(name for factor in factors for name in factor.inputs),
    )


def _surface(grid: Grid, space: Sequence[Hashable], points: Mapping[Hashable, str]) -> Weights | None:
    """The areas of a grid that is not the product of its axes, or None for one that is."""
    if found := measures.model_areas(grid) or meshes.from_mesh(grid) or _gathered(grid, points):
        return found
    pair = grid.centres
    if pair and (_is_regular(grid) or not set(pair[0].dims) & set(space)):
        return None
    if not (pair and grid.bounds_of(pair[0]) is not None) and (
        found := projections.from_projection(grid) or projections.from_wrf_attributes(grid)
    ):
        return found
    if pair is None:
        return None
    if found := _rows_of_latitude(pair) or areas.from_positions(grid, pair, points.get(pair[0].dims[-1])):
        return found
    raise InputError(
        f"The points at `{title(pair[0])}` and `{title(pair[1])}` have no areas or corners stored with them. "
        "Give --weights their mesh file or a variable of their sizes, or say --weights equal."
    )


def _is_regular(grid: Grid) -> bool:
    """Whether the axes' own latitudes and longitudes are true ones, perhaps about a rotated pole."""
    assert grid.centres is not None
    axes = [grid.coordinate(dims[0]) for role in ("latitude", "longitude") if (dims := grid.dims_of(role))]
    if len(axes) < 2 or axes[0] is None or axes[1] is None:
        return False
    mapping = "" if grid.mapping is None else text(grid.mapping, "grid_mapping_name")
    if "rotated" in mapping or text(axes[0], "standard_name") == "grid_latitude" or axes[0].name == "rlat":
        return True
    for axis, true in zip(axes, grid.centres, strict=True):
        assert axis is not None
        if (
            axis.dims[0] not in true.dims
            or (np.abs((true.variable - axis.variable + 180) % 360 - 180) > 1e-3).any()
        ):
            return False
    return True


def _rows_of_latitude(pair: Any) -> Weights | None:
    """A reduced Gaussian grid: a list of points, evenly spaced around each of the Gaussian latitudes."""
    if pair[0].ndim != 1 or not areas.is_geographic(pair):
        return None
    rows, row, counts = np.unique(read_whole(pair[0]), return_inverse=True, return_counts=True)
    bands = widths.gaussian_weights(areas.in_degrees(pair[0], rows))
    east = np.exp(1j * np.deg2rad(areas.in_degrees(pair[1], read_whole(pair[1]).astype(np.float64))))
    if bands is None or np.abs(np.bincount(row, east.real) + 1j * np.bincount(row, east.imag)).max() > 0.1:
        return None
    return areas.as_areas((2 * np.pi * bands / counts)[row], pair[0].dims, pair, "of a reduced Gaussian grid")


def _gathered(grid: Grid, points: Mapping[Hashable, str]) -> Weights | None:
    """The sizes of the cells of a full grid, at the indexes into it that an axis lists (CF 8.2)."""
    index = next((one for one in grid.having("compress") if grid.covers(one)), None)
    if index is None:
        return None
    dims = text(index, "compress").split()
    if absent := [dim for dim in dims if dim not in grid.dataset.sizes]:
        raise InputError(
            f"`{title(index)}` indexes the axis `{absent[0]}`, which the data lack. Give --weights."
        )
    shape = [grid.dataset.sizes[dim] for dim in dims]
    attrs = {key: value for key, value in grid.field.attrs.items() if key in ("grid_mapping", "coordinates")}
    filled = xr.Variable(dims, np.broadcast_to(0.0, shape), attrs)
    full = Grid(assemble({**grid.dataset.variables, grid.name: filled}, grid.dataset.attrs), grid.name)
    measure = full.get(*measures.measure_names(grid.field), "cell_area", "area")
    stored = (
        stored_weights(measure, full, dims, "on the full grid")
        if measure is not None and full.covers(measure)
        else None
    )
    whole = multiplied(find_weights(full, dims, dict.fromkeys(dims, "cells") | dict(points), stored), full)
    places = read_whole(index)
    if not 0 <= places.min() <= places.max() < math.prod(shape):
        raise InputError(f"`{title(index)}` points outside its grid of {shape}. It must count from 0.")
    sizes = xr.Variable(index.dims, whole.sizes.values.ravel()[places.astype(np.intp)])
    return replace(whole, sizes=sizes, source=f"{whole.source}; gathered by `{title(index)}`")


def _check_has_geometry(grid: Grid, dim: Hashable, space: Sequence[Hashable], points: Mapping) -> None:
    """Refuse to give equal weights, or those of a flat map, to the cells of a mesh or of a curved grid."""
    field, role, positions = grid.field, grid.roles[dim], grid.coordinate(dim)
    if role in VERTICAL or field.sizes[dim] == 1 or (positions is not None and text(positions, POINTS)):
        return
    bare = not widths.has_positions(grid, dim)
    if bare and (points.get(dim) == "periodic" or grid.get(f"d{dim}", "dx") is not None):
        return
    named = text(field, "grid_mapping").replace(":", " ").split()[:1] if role == "plane" else []
    if bare or (role in ("plane", None) and positions is not None and widths.is_numbering(positions)):
        named += [
            *measures.measure_names(field),
            *f"{text(field, 'mesh')} {text(field, 'coordinates')}".split(),
        ]
    alone = len([other for other in space if grid.roles[other] in (*HORIZONTAL, None)]) == 1
    tables = [
        name
        for name, one in grid.dataset.variables.items()
        if one.ndim == 2 and _MESH_TABLE.fullmatch(str(name).lower())
    ]
    if absent := [name for name in named if grid.get(name) is None]:
        lacking = f"It refers to `{absent[0]}`, which is not here."
    elif bare and (role in ("latitude", "longitude") or is_of_mesh(str(dim)) or (role is None and alone)):
        lacking = f"Its axis `{dim}` has no positions."
    elif bare and alone and (tables := [name for name in tables if name != grid.name]):
        lacking = f"`{tables[0]}` beside it suggests a mesh."
    else:
        return
    raise InputError(
        f"Nothing says how large the cells of {grid} are. {lacking} Give --weights its mesh or grid "
        "file, or a variable of cell sizes. If the cells are all of one size, say --weights equal."
    )


def _check_fits_globe(grid: Grid, factors: Sequence[Weights]) -> None:
    """Refuse areas that add up to more than the Earth, where the field has values."""
    dims = grid.dims_of(*HORIZONTAL)
    surface = [
        one
        for one in factors
        if set(one.sizes.dims) & set(dims) and not set(one.sizes.dims) & set(grid.dims_of(*VERTICAL))
    ]
    scale = {"m²": 1.0, "km²": 1e6, "cm²": 1e-4}.get(units.product(*(one.unit for one in surface)) or "")
    if scale is None or not grid.on_globe:
        return
    first = [one.sizes[{dim: 0 for dim in one.sizes.dims if dim not in dims}] for one in surface]
    if scale * math.prod(np.nansum(sizes.values) for sizes in first) <= _OVERLAP * SPHERE:
        return
    area = reduce(operator.mul, (sizes.compute() for sizes in first))
    if (spheres := scale * float((area * grid.first(area.dims).notnull()).sum()) / SPHERE) > _OVERLAP:
        raise InputError(
            f"The cells of {grid} cover {spheres:.3g} times the Earth "
            f"({'; '.join(one.source for one in surface)}). Give the right areas with --weights, which are "
            "then taken as they are."
        )
