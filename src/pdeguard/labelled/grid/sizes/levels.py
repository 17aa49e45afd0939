"""The thickness of layers that follow the terrain or the surface pressure (CF 4.3.3 and appendix D).

A formula gives the height z, or the pressure p, of a level from terms that vary along the levels and terms
that vary across the surface. A layer's thickness is the difference between its two interfaces: Δz in m, or
Δp / g in kg m⁻². It changes with the surface, so it is worked out for each block when that is read.
"""

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.conservation import grids
from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import blockwise, read_whole
from pdeguard.io.gridded.dataset import renamed
from pdeguard.labelled.grid.coordinates import Grid, terms, text, title
from pdeguard.labelled.grid.model_conventions import at_cells
from pdeguard.labelled.grid.units import LENGTHS, PRESSURES, length_power

from . import Weights

GRAVITY = 9.80665  # m s⁻²


def _ocean_s(s: Any, depth: Any, a: Any, b: Any, depth_c: Any, eta: Any = 0) -> Any:
    c = (1 - b) * np.sinh(a * s) / np.sinh(a) + b * (np.tanh(a * (s + 0.5)) / (2 * np.tanh(a / 2)) - 0.5)
    return eta * (1 + s) + depth_c * s + (depth - depth_c) * c


def _sigma_z(
    k: Any, sigma: Any, zlev: Any, depth: Any, depth_c: Any, eta: Any = 0, nsigma: Any = np.inf
) -> Any:
    return np.where((k <= nsigma) & ~np.isnan(sigma), eta + sigma * (np.minimum(depth_c, depth) + eta), zlev)


def _double_sigma(k: Any, sigma: Any, depth: Any, z1: Any, z2: Any, a: Any, href: Any, k_c: Any) -> Any:
    f = (z1 + z2) / 2 + (z1 - z2) / 2 * np.tanh(2 * a / (z1 - z2) * (depth - href))
    return np.where(k <= k_c, sigma * f, f + (sigma - 1) * (depth - f))


# By standard name. `k` counts the levels from 1. A term with a default may be left out of `formula_terms`.
_PRESSURE: dict[str, Callable[..., Any]] = {
    "atmosphere_ln_pressure_coordinate": lambda p0, lev: p0 * np.exp(-lev),
    "atmosphere_sigma_coordinate": lambda sigma, ps, ptop=0: ptop + sigma * (ps - ptop),
    "atmosphere_hybrid_sigma_pressure_coordinate": lambda b, ps, ap=0, a=0, p0=1: ap + a * p0 + b * ps,
}
_HEIGHT: dict[str, Callable[..., Any]] = {
    "atmosphere_hybrid_height_coordinate": lambda a, b, orog: a + b * orog,
    "atmosphere_sleve_coordinate": lambda a, b1, b2, ztop, zsurf1, zsurf2: (
        a * ztop + b1 * zsurf1 + b2 * zsurf2
    ),
    "ocean_sigma_coordinate": lambda sigma, depth, eta=0: eta + sigma * (depth + eta),
    "ocean_s_coordinate": _ocean_s,
    "ocean_s_coordinate_g1": lambda s, c, depth, depth_c, eta=0: (
        (z := depth_c * s + (depth - depth_c) * c) + eta * (1 + z / depth)
    ),
    "ocean_s_coordinate_g2": lambda s, c, depth, depth_c, eta=0: (
        eta + (eta + depth) * (depth_c * s + depth * c) / (depth_c + depth)
    ),
    "ocean_sigma_z_coordinate": _sigma_z,
    "ocean_double_sigma_coordinate": _double_sigma,
}
_FORMULAS = _PRESSURE | _HEIGHT
_SPELLINGS = {  # as CDO and FVCOM write them
    "hybrid_sigma_pressure": "atmosphere_hybrid_sigma_pressure_coordinate",
    "ocean_sigma/general_coordinate": "ocean_sigma_coordinate",
}
_AT_INTERFACES = {"hyam": "hyai", "hybm": "hybi", "cs_r": "Cs_w", "s_rho": "s_w", "siglay": "siglev"}
_STORED = ("thkcello", "e3t", "e3t_0", "layerThickness", "dzt", "dz", "drF", "delp", "dpres")


def parametric(grid: Grid, dim: Hashable) -> xr.DataArray | None:
    """The coordinate that says that the levels of an axis follow a formula."""
    if grid.roles[dim] not in ("level", "vertical"):
        return None
    stated = [*grid.having("formula_terms"), *grid.having("standard_name", *_FORMULAS)]
    return next((one for one in stated if dim in one.dims and (one.name == dim or grid.covers(one))), None)


def thickness(grid: Grid, dim: Hashable) -> Weights | None:
    """The thickness of each cell, where the file stores it or has a formula for it."""
    for stored in (*grid.having("standard_name", "cell_thickness"), *map(grid.get, _STORED)):
        if stored is not None and grid.covers(stored) and dim in stored.dims:
            source, units = f"{dim}: the thickness `{title(stored)}`", text(stored, "units")
            if (pascals := PRESSURES.get(units.lower())) is None:
                return Weights(stored.variable, source, units or None, inputs=(title(stored),))
            mass = blockwise(partial(np.multiply, np.float64(pascals / GRAVITY)), stored.variable)
            return Weights(mass, f"{source} / g", "kg m-2", inputs=(title(stored),))
    levels = parametric(grid, dim)
    return None if levels is None else _from_formula(grid, dim, levels)


def _from_formula(grid: Grid, dim: Hashable, levels: xr.DataArray) -> Weights:
    name, stated = text(levels, "standard_name"), terms(levels, "formula_terms")
    name = _SPELLINGS.get(name, name)
    formula = _FORMULAS.get(name)
    if formula is None:
        raise _cannot(grid, dim, f"its standard_name, {name!r}, is not one of CF's formulas")
    wanted = inspect.signature(formula).parameters
    needed = [
        term for term, one in wanted.items() if term != "k" and (term in stated or one.default is one.empty)
    ]
    found = {term: array for term in needed if (array := grid.get(stated.get(term, ""))) is not None}
    if absent := [stated.get(term, term) for term in needed if term not in found]:
        raise _cannot(grid, dim, f"its formula needs `{'`, `'.join(absent)}`, which the data lack")
    if name in _PRESSURE and length_power(text(grid.field, "units")) == -3:
        raise _cannot(grid, dim, "pressure gives their mass, and the field is an amount per volume")

    count = grid.field.sizes[dim]
    sides: dict[str, tuple[xr.Variable, ...]] = (
        {"k": (xr.Variable(dim, np.arange(count) + 1),)} if "k" in wanted else {}
    )
    scales, estimated = {}, False
    for term, array in found.items():
        units = text(array, "units").lower()
        scales[term] = (
            PRESSURES.get(units, 1.0) if term in ("p0", "ps", "ptop", "ap", "a") else LENGTHS.get(units, 1.0)
        )
        if array.shape == (count + 1,) and not grid.covers(array):  # the term is given at the interfaces
            sides[term] = tuple(xr.Variable(dim, read_whole(array)[k : k + count]) for k in (0, 1))
        elif dim in array.dims or (array.shape == (count,) and not grid.covers(array)):
            exact = _interfaces(grid, dim, levels, term, array)
            sides[term], estimated = exact or _midway(grid, dim, levels, array), estimated or not exact
        elif (across := at_cells(array, grid)) is not None:
            sides[term] = (across,)
        else:
            raise _cannot(grid, dim, f"`{title(array)}` does not lie on the field's axes")
    layout = [(term, len(pair), scales.get(term, 1.0)) for term, pair in sides.items()]
    between = partial(_difference, formula, layout, 1 / GRAVITY if name in _PRESSURE else 1.0)
    sizes = blockwise(between, *(side for pair in sides.values() for side in pair))
    surface = [title(array) for term, array in found.items() if len(sides[term]) == 1 and array.ndim]
    source = f"{dim}: {'masses' if name in _PRESSURE else 'thicknesses'} of the layers"
    source += f", from `{'`, `'.join(surface)}`" if surface else ""
    source += ", with interfaces estimated from the levels" if estimated else ""
    return Weights(sizes, source, "kg m-2" if name in _PRESSURE else "m", inputs=tuple(surface))


def _difference(formula: Callable[..., Any], layout: list, factor: float, *blocks: np.ndarray) -> np.ndarray:
    """The blocks are each term in turn, as one array or as two: at either interface."""
    one, other, remaining = {}, {}, iter(blocks)
    for term, count, scale in layout:
        pair = [next(remaining) * np.float64(scale) for _ in range(count)]
        one[term], other[term] = pair[0], pair[-1]
    with np.errstate(invalid="ignore", divide="ignore"):  # over land, where the depth is 0
        return np.abs(formula(**one) - formula(**other)) * factor


def _interfaces(
    grid: Grid, dim: Hashable, levels: xr.DataArray, term: str, array: xr.DataArray
) -> tuple | None:
    """A term on either side of each layer: from bounds, or from a coordinate that has one more level."""
    count, own = grid.field.sizes[dim], dim if dim in array.dims else array.dims[0]
    related = [grid.bounds_of(levels), *grid.having("standard_name", text(levels, "standard_name"))]
    named = [terms(other, "formula_terms").get(term) for other in related if other is not None]
    for other in (
        *map(grid.get, named),
        grid.bounds_of(array),
        grid.get(_AT_INTERFACES.get(str(array.name).lower())),
    ):
        extra = [] if other is None else [axis for axis in other.dims if axis not in array.dims]
        if other is None or len(extra) != 1:
            continue
        variable, (axis,) = renamed(other.variable, {own: dim}), extra
        if own in other.dims and other.sizes[axis] == 2:
            return variable[{axis: 0}], variable[{axis: 1}]
        if own not in other.dims and other.sizes[axis] == count + 1:
            return tuple(renamed(variable[{axis: slice(k, k + count)}], {axis: dim}) for k in (0, 1))
    return None


def _midway(grid: Grid, dim: Hashable, levels: xr.DataArray, array: xr.DataArray) -> tuple:
    """A term interpolated to the bounds of the levels, or else to midway between them."""
    if array.ndim != 1 or array.size < 2:
        raise _cannot(grid, dim, f"`{title(array)}` has no bounds")
    from scipy.interpolate import interp1d

    values, bounds = read_whole(array).astype(np.float64), grid.bounds(levels) if levels.ndim == 1 else None
    if bounds is None:
        edges = grids.cell_edges(at := np.arange(len(values), dtype=float))
        bounds = np.stack([edges[:-1], edges[1:]], -1)
    else:
        at = read_whole(levels)
    sides = interp1d(at, values, fill_value="extrapolate")(bounds)
    if np.abs(values).max() <= 1:  # a share of the column, which ends at the surface and the bottom or top
        sides = sides.clip(*((-1, 0) if values.min() < 0 else (0, 1)))
    return xr.Variable(dim, sides[:, 0]), xr.Variable(dim, sides[:, 1])


def _cannot(grid: Grid, dim: Hashable, cause: str) -> InputError:
    surface = ",".join(map(str, grid.dims_of("latitude", "longitude", "plane", "index")))
    return InputError(
        f"The layers along `{dim}` of {grid} vary in thickness, but {cause}. Give --weights a file that has "
        f"what is missing, or the size of each cell. To hold each level's own total, say --over {surface}."
    )
