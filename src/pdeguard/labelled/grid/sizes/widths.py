"""The extent of each cell along one axis: a straight one, a latitude or a longitude.

On a straight axis the points are nodes, as they are for `Integral`, unless the metadata or the user say that
they are the centres of cells. Nodes get the trapezoid rule. Latitudes and longitudes are always centres.
"""

import math
import re
from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr

from pdeguard.conservation import grids
from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.io.gridded.names import is_of_mesh
from pdeguard.io.gridded.stored import POINTS
from pdeguard.labelled.grid.cell_methods import method_along
from pdeguard.labelled.grid.coordinates import Grid, is_numeric, role_of, text, title

from . import EARTH_RADIUS, Weights
from .areas import in_degrees

_HOLE = 4  # a step this many times those on both sides of it parts two regions
_CENTRES = re.compile(r"[xyz]c|.*[-_ ](cent(er|re)s?|cells?|mid)")


def has_positions(grid: Grid, dim: Hashable) -> bool:
    """Whether an axis has a coordinate that tells of distance, and not names or the numbers of cells."""
    positions = grid.coordinate(dim)
    if positions is None or not is_numeric(positions):
        return False
    if grid.bounds_of(positions) is not None:
        return True
    indexed = "index" in (role_of(positions.name, positions), grid.roles[dim]) or is_of_mesh(str(dim))
    indexed |= text(positions, "units") == "1" and text(positions, "standard_name").startswith("projection_")
    return positions.size > 1 and not (indexed and (np.diff(read_whole(positions)) % 1 == 0).all())


def is_numbering(positions: xr.DataArray) -> bool:
    """Whether a coordinate may only count the cells: it goes up by 1, in no unit."""
    return text(positions, "units") in ("", "1") and bool((np.diff(read_whole(positions)) == 1).all())


def along(grid: Grid, dim: Hashable, points: str | None, space: Sequence[Hashable] = ()) -> Weights:
    """The widths along `dim`, one of the axes `space`. `points` is "nodes", "cells" or "periodic"."""
    positions = grid.coordinate(dim)
    if positions is None or not has_positions(grid, dim):
        return _without_positions(grid, dim, points, space or [dim])
    role, values, bounds = grid.roles[dim], read_whole(positions), grid.bounds(positions)
    if len(values) > grid.field.sizes[dim]:
        values, bounds = (values[:-1] + values[1:]) / 2, np.stack([values[:-1], values[1:]], -1, dtype=float)
    angular = role in ("latitude", "longitude")
    values = in_degrees(positions, evened(values)) if angular else values
    if bounds is not None and bounds.shape == (len(values), 2):
        bounds = in_degrees(positions, bounds) if angular else bounds
        _check_bounds(positions, values, bounds, role)
        widths, rule = _between(bounds, role), "from its bounds"
    else:
        points = (
            None
            if angular
            else points or _stated(grid, dim, positions) or _unless_ambiguous(positions, values)
        )
        try:
            widths, rule = (
                _on_globe(grid, dim, values, role) if angular else _straight(grid, dim, values, points)
            )
        except InputError as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            raise InputError(
                f"`{title(positions)}` gives no cell sizes: {cause}. Give them with --weights."
            ) from None
    if angular:
        return Weights(xr.Variable(dim, widths * EARTH_RADIUS), f"{dim}: {rule}, in m", "m")
    return Weights(xr.Variable(dim, widths), f"{dim}: {rule}", text(positions, "units") or None)


def gaussian_weights(latitudes: np.ndarray) -> np.ndarray | None:
    """The weights of Gaussian quadrature, which sum to 2, if these latitudes in degrees are its nodes."""
    count, order = len(latitudes), np.argsort(latitudes)
    step = 180 / (count + 0.5)
    if count < 2 or abs((90 - latitudes.max()) / step - 0.7655) > 0.02:  # the first zero of J₀, over π
        return None
    from scipy.special import roots_legendre

    nodes, weights = roots_legendre(count)
    matches = np.abs(np.rad2deg(np.arcsin(nodes)) - latitudes[order]).max() < 0.02 * step
    return weights[np.argsort(order)] if matches else None


def evened(points: np.ndarray) -> np.ndarray:
    """The points in float64, and exactly evenly spaced if they are so but for their rounding."""
    even = np.linspace(float(points[0]), float(points[-1]), len(points))
    close = np.abs(points - even).max() <= 2 * np.finfo(np.float32).eps * np.abs(even).max()
    return even if close and points.dtype == np.float32 else points.astype(np.float64)


def _without_positions(grid: Grid, dim: Hashable, points: str | None, space: Sequence[Hashable]) -> Weights:
    """A stored number such as `dx` for each point, or else 1. A lone `dx` serves every axis."""
    widths = np.ones(grid.field.sizes[dim])
    if points == "nodes" or (points == "periodic" and _ends_agree(grid, dim)):
        widths[[0, -1]] = 0.5
    ends = ", and half at the ends" if widths[0] < 1 else ", having no coordinates"
    for name in (f"d{dim}", *(f"d{letter}" for letter in "xyz"[space.index(dim) :: -1])):
        step = grid.get(name)
        if (
            step is not None
            and is_numeric(step)
            and step.size == 1
            and 0 < (size := read_whole(step).item()) < math.inf
        ):
            source = f"{dim}: `{title(step)}` for each point{ends}"
            return Weights(xr.Variable(dim, widths * size), source, text(step, "units") or None)
    return Weights(xr.Variable(dim, widths), f"{dim}: 1 for each point{ends}")


def _stated(grid: Grid, dim: Hashable, positions: xr.DataArray) -> str | None:
    """What the metadata, or failing them the name, say that the points are."""
    if layout := text(positions, POINTS):
        return layout
    if method := method_along(grid, dim):
        return "nodes" if method == "point" else "cells"
    projected = text(positions, "standard_name").startswith("projection_")
    return "cells" if projected or _CENTRES.fullmatch(str(positions.name).lower()) else None


def _unless_ambiguous(positions: xr.DataArray, values: np.ndarray) -> str:
    if np.isfinite(values).all() and _could_be_cells(x := evened(np.sort(values))):
        raise InputError(
            f"Are the points of `{title(positions)}` ({x[0]:g}, {x[1]:g}, ..., {x[-1]:g}) the centres of "
            "cells, or nodes whose first and last lie on the boundary? Say --points cells or --points "
            f"nodes, or --periodic {positions.name} if the axis wraps around."
        )
    return "nodes"


def _straight(grid: Grid, dim: Hashable, values: np.ndarray, points: str | None) -> tuple[np.ndarray, str]:
    order = np.argsort(values)
    x = evened(values[order])
    if points == "periodic":
        nodes = _ends_agree(grid, dim) and not _could_be_cells(x)
        rule = "periodic, its repeated endpoint counted once" if nodes else "periodic"
    else:
        nodes = points == "nodes"
        rule = "nodes, by the trapezoid rule" if nodes else "cell centres, with edges midway"
    return (grids.trapezoid(x) if nodes else grids.cells(x))[np.argsort(order)], rule


def _on_globe(grid: Grid, dim: Hashable, degrees: np.ndarray, role: str | None) -> tuple[np.ndarray, str]:
    """Differences of sin(latitude), or widths in radians."""
    direction = min((1, -1), key=lambda way: (way * np.diff(degrees) % 360).sum())
    if role == "longitude":  # undo the jump at the seam
        turns = np.cumsum(direction * np.diff(degrees, prepend=degrees[0]) < 0)
        degrees = degrees + 360 * direction * turns
    widths = grids.latitude_bands(degrees) if role == "latitude" else grids.longitude_widths(degrees)
    if role == "latitude":
        stored = grid.get("gw", "gwt", "gaussian_weights")
        if stored is not None and stored.dims == (dim,) and np.allclose(read_whole(stored), widths, rtol=0.1):
            return read_whole(stored).astype(np.float64), f"the Gaussian weights `{title(stored)}`"
        if (gaussian := gaussian_weights(degrees)) is not None:
            return gaussian, "the weights of its Gaussian grid"
    steps = np.abs(np.diff(degrees))
    sides = np.r_[np.nan, steps, np.nan]
    if not (holes := steps > _HOLE * np.fmax(sides[:-2], sides[2:])).any():
        return widths, "bands with edges midway" if role == "latitude" else "edges midway"
    sides[1:-1][holes] = np.nan
    pairs = np.stack([sides[:-1], sides[1:]], -1)
    pairs = np.nan_to_num(np.where(np.isnan(pairs), pairs[:, ::-1], pairs), nan=np.median(steps[~holes]))
    reach = direction * pairs * [-0.5, 0.5]
    return _between(degrees[:, None] + reach, role), "edges midway within each region"


def _between(bounds: np.ndarray, role: str | None) -> np.ndarray:
    """Extents from bounds (n, 2) in either order. On a globe, their product is a solid angle."""
    if role == "latitude":
        bounds = np.sin(np.deg2rad(bounds.clip(-90, 90)))
    widths = np.abs(bounds[:, 1] - bounds[:, 0])
    if role != "longitude":
        return widths
    if len(widths) > 2:
        widths = np.where(widths > 180, np.abs(360 - widths), widths)  # a cell from 359° to 1°
    overlap = widths.sum() - 360
    if widths.min() / 2 < overlap < 2 * widths[[0, -1]].min():  # the first meridian is repeated at the end
        widths[[0, -1]] -= overlap / 2
    return np.deg2rad(widths)


def _check_bounds(positions: xr.DataArray, values: np.ndarray, bounds: np.ndarray, role: str | None) -> None:
    """Refuse bounds that belong to other points, as after one of the two was flipped."""
    reach = bounds - values[:, None]
    if role == "longitude" and len(values) > 2:
        reach = (reach + 180) % 360 - 180
    width = np.abs(reach[:, 1] - reach[:, 0])
    if (bad := ~(np.abs(reach).max(1) <= 1.01 * width + 1e-6 * np.abs(values))).any():
        first = bad.argmax()
        raise InputError(
            f"The bounds of `{title(positions)}` do not surround {bad.sum():,} of its {len(bad):,} points: "
            f"the first is {values[first]:g}, with bounds {bounds[first, 0]:g} and {bounds[first, 1]:g}. "
            "Correct or remove the bounds, or give the cell sizes with --weights."
        )


def _could_be_cells(x: np.ndarray) -> bool:
    """Whether sorted points may as well be cell centres as nodes. This never chooses weights for them.

    Domains tend to end on round numbers, and 0.05, ..., 0.95 or 0, 0.1, ..., 0.9 would do so as cells. Where
    nodes would do as well, an even number of evenly spaced points is ambiguous too.
    """
    gaps = np.diff(x)
    step = gaps.mean()
    error = min(1e-6 * np.abs(x).max(), 1e-2 * step)
    as_nodes = _roundness(x[0], x[-1], error)
    as_cells = _roundness(x[0] - gaps[0] / 2, x[-1] + gaps[-1] / 2, error)
    if np.ptp(gaps) > 1e-2 * step:
        return as_cells > as_nodes
    as_cells = max(as_cells, _roundness(x[0], x[-1] + step, error), _roundness(x[0] - step, x[-1], error))
    return as_cells > as_nodes or (as_cells == as_nodes > 0 and len(x) % 2 == 0)


def _roundness(start: float, end: float, error: float) -> float:
    """The largest power of ten, in units of 1 or π, that both ends are multiples of; 0 if there is none."""
    if not 0 < error < math.inf:
        return 0.0
    top = math.floor(math.log10(max(abs(start), abs(end))) + 1e-3)
    for power in (10.0**exponent for exponent in range(top, top - 4, -1)):
        for unit in (math.pi * power, power):
            if unit > 20 * error and all(abs(x - unit * round(x / unit)) <= error for x in (start, end)):
                return power
    return 0.0


def _ends_agree(grid: Grid, dim: Hashable) -> bool:
    """Whether the last point along an axis repeats the first, as judged on a corner of the field."""
    corner = grid.field.variable[{other: slice(8) for other in grid.dims if other != dim}]
    first, second, last = (corner[{dim: k % grid.field.sizes[dim]}].values for k in (0, 1, -1))
    return bool(np.nansum(np.abs(first - last)) <= 0.05 * np.nansum(np.abs(first - second)))
