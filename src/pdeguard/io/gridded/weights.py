"""Cell weights from what a file says of its grid.

In order: the user's; 1 for values that are already sums over their cells; `cell_measures`; the bounds or
corners of the cells; and last the coordinates alone. Areas on the globe are in square metres.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pdeguard.conservation import grids
from pdeguard.errors import InputError
from pdeguard.io.gridded import meshes
from pdeguard.io.gridded.axes import laid_on
from pdeguard.io.gridded.roles import TEMPORAL, coordinate, mesh, role_of, role_of_name, roles
from pdeguard.io.gridded.spacing import axis_widths, evened
from pdeguard.io.gridded.variable import Variable, Variables, lookup

EARTH_RADIUS = 6_371_000.0
MEASURE_NAMES = (
    *("cell_volume", "volume", "volcello", "cell_area", "area", "areacella", "areacello", "areacell"),
    *("cell_weights", "weights", "weight", "dx"),
)


@dataclass(frozen=True)
class Weights:
    """The size of each cell, on some of the field's axes, and in words where it came from."""

    sizes: Variable
    source: str


def stated_measure(variables: Variables, field: Variable) -> Variable | None:
    """The variable that `cell_measures` names, or else one with a usual name for cell sizes."""
    stated = measure_names(field)
    usual = [name for name in MEASURE_NAMES if name != "dx" or not lookup(variables, "dy", field)]
    for name in stated or usual:
        found = lookup(variables, name, field)
        if not found or found.name == field.name or not found.numeric or not found.shape:
            continue
        if found.dims is not None and field.dims is not None:
            fits = set(found.dims) <= set(field.dims)
            steady = not any(role_of_name(dim) in TEMPORAL for dim in found.dims)
        else:
            fits = set(found.shape) <= {1, *field.shape}
            steady = len(found.shape) < len(field.shape) and found.shape[-1] == field.shape[-1]
        # An `area` that changes with time is more likely a field, such as that of sea ice.
        if fits and (stated or steady or found.text("standard_name") == "cell_area"):
            return found
    return None


def measure_names(field: Variable) -> list[str]:
    """What `cell_measures` names, with a volume before an area."""
    stated = re.findall(r"(\w+):\s*(\S+)", field.text("cell_measures"))
    return [name for kind, name in sorted(stated, key=lambda pair: pair[0] != "volume")]


def given_weights(sizes: Variable, field: Variable, space: Sequence[str], how: str) -> Weights:
    """Stored cell sizes. Unnamed axes are those of space where their lengths allow it."""
    in_space = len(sizes.shape) <= len(space) and sizes.dims is None
    return Weights(
        laid_on(sizes, field, space if in_space else field.axes, "Weights"), f"`{sizes.name}`, {how}"
    )


def equal_weights(source: str) -> Weights:
    return Weights(Variable("1", np.ones(()), ()), source)


def find_weights(
    variables: Variables, field: Variable, space: Sequence[str], spacing: Mapping[str, str]
) -> Weights:
    """Weights over the axes `space`. `spacing` marks axes as "nodes", "cells" or "periodic"."""
    summed = _summed_axes(variables, field, space)
    left = [dim for dim in space if dim not in summed]
    if not left:
        return equal_weights("1 for each cell, since cell_methods says that the values are sums over cells")
    factors = [equal_weights(f"{', '.join(summed)}: 1, since the values are sums")] if summed else []
    measure = stated_measure(variables, field)
    if (
        measure
        and not set(measure.axes) & set(summed)
        and (measure.dims is None or set(measure.dims) & set(left))
    ):
        how = "named by cell_measures" if measure_names(field) else "found by its name"
        factors.append(given_weights(measure, field, space, how))
    elif pair := mesh(variables, field):
        areas = _mesh_areas(variables, *pair) if {*pair[0].axes} & {*space} <= {*left} else None
        factors += [areas] if areas and {*areas.sizes.axes} & {*left} else []
    covered = {dim for factor in factors for dim in factor.sizes.axes}
    factors += [
        _along(variables, field, dim, spacing.get(dim), _step(variables, field, dim, space))
        for dim in left
        if dim not in covered
    ]
    source = "; ".join(factor.source for factor in factors)
    if measure is None and (absent := measure_names(field)):
        source += f" (cell_measures names `{absent[0]}`, which is not here)"
    if len(factors) == 1:
        return Weights(factors[0].sizes, source)
    dims = tuple(dim for dim in field.axes if any(dim in factor.sizes.axes for factor in factors))
    whole = (slice(None),) * len(dims)
    product = math.prod(factor.sizes.read_along(dims, whole).astype(np.float64) for factor in factors)
    return Weights(Variable("weights", np.asarray(product), dims), source)


def _summed_axes(variables: Variables, field: Variable, space: Collection[str]) -> list[str]:
    """The axes over which each value is already a sum. A sum over time does not count."""
    methods = re.sub(r"\(.*?\)", "", field.text("cell_methods").lower())
    names = {name for run in re.findall(r"((?:\w+:\s*)+)sum\b", methods) for name in re.findall(r"\w+", run)}
    role = roles(variables, field)
    return [
        dim
        for dim in space
        if names & {dim.lower(), role[dim], "volume"}
        or ("area" in names and role[dim] not in ("vertical", "level"))
    ]


def _mesh_areas(variables: Variables, first: Variable, second: Variable) -> Weights:
    sphere = role_of(first) == "latitude"
    place, scale = (meshes.on_sphere, EARTH_RADIUS**2) if sphere else (meshes.on_plane, 1.0)
    one, other = _bounds(variables, first), _bounds(variables, second)
    if one is not None and other is not None and one.shape[-1] > 2:
        corners = place(one * _to_degrees(first), other * _to_degrees(second))
        areas, how = meshes.polygon_areas(corners, sphere=sphere), "from the corners of the cells"
    elif (
        len(first.shape) > 1 and min(first.shape[-2:]) > 1 and np.isfinite(first.read() + second.read()).all()
    ):
        centres = place(first.read() * _to_degrees(first), second.read() * _to_degrees(second))
        areas, how = meshes.areas_from_centres(centres), "estimated from the centres of the cells"
    else:
        raise InputError(
            f"The points at `{first.name}` and `{second.name}` have no areas or corners stored with them. "
            "Give their sizes with --weights VARIABLE, or use --weights equal."
        )
    source = f"{first.name}, {second.name}: areas{' in m²' if sphere else ''} {how}"
    return Weights(Variable("area", scale * areas, first.dims), source)


def _step(variables: Variables, field: Variable, dim: str, space: Sequence[str]) -> Variable | None:
    """A single number, such as `dx`, that gives the spacing along an axis. A lone `dx` serves every axis."""
    for name in (f"d{dim}", *(f"d{letter}" for letter in "xyz"[space.index(dim) :: -1])):
        found = lookup(variables, name, field)
        if found and found.numeric and math.prod(found.shape) == 1 and 0 < found.read().item() < math.inf:
            return found
    return None


def _along(
    variables: Variables, field: Variable, dim: str, spacing: str | None, step: Variable | None
) -> Weights:
    """The extent of each cell along one axis."""
    size, positions = field.sizes[dim], coordinate(variables, field, dim)
    bounds = _bounds(variables, positions) if positions else None
    if positions is None or (bounds is None and _are_labels(positions)):
        widths = np.ones(size)
        if spacing == "nodes" or (spacing == "periodic" and _ends_agree(field, dim)):
            widths[[0, -1]] = 0.5
        each, half = (f"`{step.name}`", "half") if step else ("1", "½")
        ends = f", and {half} at the ends" if widths[0] < 1 else ", having no coordinates"
        rule, widths = f"{each} for each point{ends}", widths * (step.read().item() if step else 1)
        return Weights(Variable(dim, widths, (dim,)), f"{dim}: {rule}")
    points, role, degrees = positions.read(), role_of(positions), _to_degrees(positions)
    if len(points) > size:
        bounds = np.stack([points[:-1], points[1:]], -1)
    try:
        if bounds is not None and bounds.shape == (size, 2):
            widths, rule = _between(bounds.astype(np.float64) * degrees, role), "from its bounds"
        elif role == "latitude":
            widths, rule = grids.latitude_bands(evened(points) * degrees), "bands with edges midway"
        elif role == "longitude":
            widths, rule = grids.longitude_widths(evened(points) * degrees), "edges midway"
        else:
            widths, rule = axis_widths(points, spacing or positions.spacing, lambda: _ends_agree(field, dim))
    except InputError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise InputError(
            f"`{positions.name}` gives no cell sizes: {cause}. Give them with --weights."
        ) from None
    if role in ("latitude", "longitude"):
        widths, rule = widths * EARTH_RADIUS, f"{rule}, in m"
    return Weights(Variable(dim, widths, (dim,)), f"{dim}: {rule}")


def _are_labels(positions: Variable) -> bool:
    """Whether a coordinate tells nothing of distance: names, the numbers of cells, or a single point."""
    if not positions.numeric or positions.shape == (1,):
        return True
    return role_of(positions) == "index" and not (positions.read() % 1).any()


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
    if overlap > widths.min() / 2:  # the first meridian is repeated at the end
        widths[[0, -1]] -= overlap / 2
    return np.deg2rad(widths)


def _bounds(variables: Variables, positions: Variable) -> np.ndarray | None:
    """The bounds or corners of a coordinate's cells, along a last axis."""
    name = positions.short_name
    for candidate in (positions.text("bounds"), f"{name}_bnds", f"{name}_bounds"):
        stored = lookup(variables, candidate, positions) if candidate else None
        if stored and stored.numeric and len(stored.shape) == len(positions.shape) + 1:
            values = stored.read()
            if positions.dims and set(positions.dims) < set(stored.axes):
                values = np.moveaxis(
                    values, [*map(stored.axes.index, positions.dims)], range(values.ndim - 1)
                )
            if values.shape[:-1] == positions.shape:
                return values
    return None


def _to_degrees(positions: Variable) -> np.float64:
    radians = positions.text("units").lower().startswith("rad") and role_of(positions) != "plane"
    return np.float64(180 / math.pi if radians else 1)


def _ends_agree(field: Variable, dim: str) -> bool:
    """Whether the last point along an axis repeats the first, as judged on a corner of the field."""
    size = field.sizes[dim]

    def at(k: int) -> np.ndarray:
        return field.read(tuple(slice(k % size, k % size + 1) if d == dim else slice(8) for d in field.axes))

    across, inward = np.nansum(np.abs(at(0) - at(-1))), np.nansum(np.abs(at(0) - at(1)))
    return bool(across <= 0.05 * inward)
