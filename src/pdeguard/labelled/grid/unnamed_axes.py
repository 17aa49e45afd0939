"""Names for the axes of a bare array, from the lengths of the arrays stored beside it."""

import re
from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.blockwise import read_whole
from pdeguard.io.gridded.dataset import assemble, renamed
from pdeguard.io.gridded.names import HORIZONTAL, TEMPORAL, Role, role_of_name
from pdeguard.io.gridded.stored import SCALE_OF

from .axes import placements
from .coordinates import Grid, is_numeric, is_unnamed, role_of

_MOST_CHANNELS = 4
_MOST_AXES = 8
_MOST_READ = 10**8  # values of a stored grid
_SPACE = (*HORIZONTAL, "vertical")


def with_dims(grid: Grid, dims: Sequence[str], aliases: dict[str, xr.Variable] | None = None) -> Grid:
    """The field with other names for its axes. Unnamed positions of its cells get those names too."""
    if not len(dims) == len(set(dims)) == len(grid.dims):
        raise InputError(
            f"{grid} has shape {grid.field.shape}, so --dims needs {len(grid.dims)} different names, "
            f"but it has: {', '.join(dims)}."
        )
    names = dict(zip(grid.dims, dims, strict=True))
    stored: dict[Any, xr.Variable] = {grid.name: grid.field.variable, **grid.dataset.variables}
    variables = {name: renamed(one, names) for name, one in (stored | (aliases or {})).items()}
    named = Grid(assemble(variables, grid.dataset.attrs), grid.name)
    free = [dim for dim in dims if role_of_name(dim) not in (*TEMPORAL, "batch")]
    for name, variable in variables.items():
        role = role_of(name, variable) if is_unnamed(variable) and name not in (grid.name, *dims) else None
        placed = role in ("latitude", "longitude") or (role == "plane" and variable.ndim > 1)
        if placed and len(fits := placements(variable, named, free)) == 1:
            variables[name] = renamed(variable, dict(zip(variable.dims, fits[0], strict=True)))
    return Grid(assemble(variables, grid.dataset.attrs), grid.name)


def with_flat_coordinates(grid: Grid) -> Grid:
    """Coordinates that were saved as a column, or from `meshgrid`, reduced to the axis they vary along.

    Those of a curved grid stay whole, also if one of them varies along a single axis.
    """
    variables, lines, curved = dict(grid.dataset.variables), {}, set()
    for name, other in grid.dataset.variables.items():
        if name == grid.name or other.ndim < 2 or not (is_unnamed(other) and is_numeric(other)):
            continue
        if other.size in other.shape:  # as MATLAB keeps every vector
            variables[name] = other.squeeze()
        elif set(other.shape) <= {1, *grid.field.shape} and role_of(name, other) and other.size <= _MOST_READ:
            values = other.values
            varying = [dim for axis, dim in enumerate(other.dims) if np.ptp(values, axis).any()]
            if len(varying) == 1:
                lines[name] = other[{dim: 0 for dim in other.dims if dim not in varying}]
            elif role_of(name, other) in HORIZONTAL and other.ndim < grid.field.ndim:
                curved.add(other.shape)
    variables |= {name: line for name, line in lines.items() if variables[name].shape not in curved}
    return Grid(assemble(variables, grid.dataset.attrs), grid.name)


def positions_of_cells(grid: Grid) -> xr.Variable | None:
    """One of a pair of unnamed arrays that place each cell of a curved grid. Its axes are those of space."""
    variables = grid.dataset.variables.items()
    found = [
        one for name, one in variables if 1 < one.ndim < grid.field.ndim and role_of(name, one) in HORIZONTAL
    ]
    return found[0] if len(found) > 1 and found[0].shape == found[1].shape else None


def guess_dims(grid: Grid, weights: Any, total: Any) -> Grid:
    """The field with its axes named, and any coordinate that two of them share stored under each name.

    Where lengths do not decide, the order is (samples, time, space). Stored `weights` and totals help.
    """
    shape = grid.field.shape
    if len(shape) > _MOST_AXES:
        raise _ambiguous(grid)
    placed = _place_coordinates(grid)
    names = {axis: str(positions.name) for axis, positions in placed.items()}
    time = next((axis for axis, positions in placed.items() if _role(positions) in TEMPORAL), None)
    space = [axis for axis, positions in placed.items() if _role(positions) in _SPACE]
    free = [axis for axis in range(len(shape)) if axis not in placed]

    if weights is not None and 0 < weights.ndim < len(shape) and shape[-weights.ndim :] == weights.shape:
        space = sorted({*space, *range(len(shape) - weights.ndim, len(shape))})
    elif not space and time is not None:
        space = [axis for axis in free if axis > time] or free
    elif (
        not space and total is not None and 1 < total.ndim < len(shape) and shape[: total.ndim] == total.shape
    ):
        space = free[total.ndim :]
    elif not space:
        if len(free) > 3 or (len(shape) == 3 and _starts_with_samples(grid)):
            raise _ambiguous(grid)
        space = free[1:] or free
    elif len(space) == 1 and (time is not None or (len(shape) > 2 and not _starts_with_samples(grid))):
        # A square grid often stores one coordinate for both axes.
        space += [axis for axis in free if axis > (time or 0) and shape[axis] == shape[space[0]]]
    free = [axis for axis in free if axis not in space]
    if time is None and free:
        time = max((axis for axis in free if axis < min(space)), default=free[0])
    if time is not None and any(axis > time and shape[axis] > _MOST_CHANNELS for axis in free):
        raise _ambiguous(grid)

    def unused(name: str) -> str:
        """A name that no stored array has, which would then be taken for the axis's coordinate."""
        return name if name not in grid.dataset.variables else f"{name} (axis)"

    shared = {shape[axis]: placed[axis] for axis in space if axis in placed}
    aliases = {}
    for axis in range(len(shape)):
        if axis in space and axis not in placed:
            names[axis] = unused("x" if len(space) == 1 else f"x{axis}")
            if shape[axis] in shared:
                aliases[names[axis]] = shared[shape[axis]].variable
        names.setdefault(axis, unused("time" if axis == time else f"sample{axis}"))
    return with_dims(grid, [names[axis] for axis in range(len(shape))], aliases)


def _role(positions: xr.DataArray) -> Role | None:
    return role_of(positions.name, positions) or ("plane" if SCALE_OF in positions.attrs else None)


def _place_coordinates(grid: Grid) -> dict[int, xr.DataArray]:
    """The axis that each coordinate array beside the field belongs to."""
    shape = grid.field.shape

    def fits(positions: xr.DataArray, axis: int) -> bool:
        return positions.shape[0] - shape[axis] in (0, 1) and positions.attrs.get(SCALE_OF, axis) == axis

    def merit(placed: dict[int, xr.DataArray]) -> tuple[int, ...]:
        order = [_rank(placed[axis]) for axis in sorted(placed)]
        exact = [positions for axis, positions in placed.items() if positions.shape[0] == shape[axis]]
        return sum(_role(p) in _SPACE for p in exact), order == sorted(order), len(exact), sum(placed)

    axes = range(len(shape))
    lines = (
        grid.array(name)
        for name, other in grid.dataset.variables.items()
        if other.ndim == 1 and name != grid.name
    )
    found = [other for other in lines if _role(other) and any(fits(other, axis) for axis in axes)]
    # One for each axis: `x_edges` in place of `x`, and one of `t` and `steps`.
    stems = {
        _role(p) in TEMPORAL or re.split("[-_]", str(p.name))[0]: p
        for p in sorted(found, key=lambda p: p.shape)
    }
    found = [*stems.values()][:_MOST_AXES]
    options = [
        dict(zip(chosen, found, strict=True))
        for chosen in permutations(axes, len(found))
        if all(map(fits, found, chosen))
    ]
    if not options:  # x(n) and y(n) of scattered points, say
        names = ", ".join(str(p.name) for p in found)
        raise _ambiguous(grid, f" Its coordinates {names} do not fit one to an axis.")
    best = max(options, key=merit)
    for rival in options:
        if merit(rival) == merit(best) and not all(_alike(best[axis], rival.get(axis)) for axis in best):
            raise _ambiguous(
                grid, " Two of its coordinates have the same length and differ in their spacing."
            )
    return best


def _rank(positions: xr.DataArray) -> int:
    """Where an axis usually stands."""
    order = {"batch": 0, "lead": 1, "time": 1, "level": 2, "latitude": 3, "longitude": 4}
    return order.get(_role(positions) or "", 3)


def _alike(one: xr.DataArray, other: xr.DataArray | None) -> bool:
    """Whether swapping two coordinates would leave the product of their weights as it is."""
    if other is None or one is other or _role(one) not in _SPACE:
        return True
    a, b = np.diff(read_whole(one)), np.diff(read_whole(other))
    return a.shape == b.shape and np.allclose(a * b.sum(), b * a.sum(), rtol=1e-3, atol=0)


def _starts_with_samples(grid: Grid) -> bool:
    """Whether neighbours along the first axis are unrelated while those along the second are close."""
    corner = grid.field.variable[tuple(slice(64) for _ in grid.dims)].values.astype(np.float64)
    if np.isnan(corner).all():
        return False
    first, second = (np.nan_to_num(np.diff(corner, axis=axis)) ** 2 for axis in (0, 1))
    return bool(first.size and second.size and first.mean() > max(10 * second.mean(), np.nanvar(corner) / 2))


def _ambiguous(grid: Grid, cause: str = "") -> InputError:
    shape = grid.field.shape
    example = ",".join(("sample", "time", "x", "y", "z")[: len(shape)]) if len(shape) > 2 else "time,x"
    return InputError(
        f"Cannot tell which axes of {grid}, of shape {shape}, are time and space.{cause} "
        f"Name each axis with --dims, as in --dims {example}."
    )
