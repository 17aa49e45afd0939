"""Which axes of a field are integrated, and which one is time. Each place on the others has its own total."""

from collections.abc import Collection, Hashable, Sequence
from itertools import combinations, permutations
from typing import Any

import xarray as xr

from pdeguard.errors import InputError, unknown
from pdeguard.io.gridded.dataset import renamed
from pdeguard.io.gridded.names import HORIZONTAL, TEMPORAL

from .coordinates import Grid, is_numeric, is_unnamed, title


def axis_named(grid: Grid, name: str) -> Any:
    """The field's axis of this name, in any letter case."""
    for dim in sorted(grid.dims, key=lambda dim: dim != name):
        if str(dim).lower() == name.lower():
            return dim
    raise unknown(f"axis of {grid},", name, map(str, grid.dims))


def space_axes(grid: Grid, weighted: Collection[Hashable], time: Hashable | None) -> list[Any]:
    """The axes to integrate over.

    These are the horizontal axes, and those that are `weighted`: stored sizes vary along them. With no such
    sizes, a vertical axis counts in a box but not on the globe, where each level is taken alone.
    """
    role = grid.roles
    free = [dim for dim in grid.dims if dim != time and role[dim] not in (*TEMPORAL, "batch")]
    chosen = {dim for dim in free if role[dim] in HORIZONTAL or dim in weighted}
    if not weighted and not grid.on_globe:
        chosen |= {dim for dim in free if role[dim] == "vertical"}
    if not (weighted and chosen) and _is_ambiguous(grid, free, chosen, time):
        raise InputError(
            f"Cannot tell which of the axes of {grid} ({listed(grid.dims)}) are space. "
            "Name them with --over, and the time axis with --time."
        )
    if not (space := [dim for dim in free if dim in chosen] or free):
        raise InputError(
            f"{grid} has no axis in space: its axes are ({listed(grid.dims)}). "
            "Choose another variable with --var, or name the axes to integrate with --over."
        )
    return space


def _is_ambiguous(grid: Grid, free: list[Any], chosen: set[Any], time: Hashable | None) -> bool:
    """Whether an axis of unknown name could be space or not."""
    others = [
        dim for dim in free if grid.roles[dim] is None and dim not in chosen and grid.field.sizes[dim] > 1
    ]
    time = time or next(iter(grid.dims_of(*TEMPORAL)), None)
    if chosen:  # beside `z` alone, it may be a radius or a list of stations
        return bool(time and others) and all(grid.roles[dim] == "vertical" for dim in chosen)
    if time is None:  # it may be time
        return len(free) > 1
    return len({grid.dims.index(dim) < grid.dims.index(time) for dim in others}) > 1  # or a batch


def time_axis(grid: Grid, space: Sequence[Hashable], *, needed: bool) -> Any:
    """The axis along which the total drifts, or None. In a set of forecasts that is the lead time."""
    role = {dim: kind for dim, kind in grid.roles.items() if dim not in space}
    temporal = [dim for dim in role if role[dim] in TEMPORAL]
    long = [dim for dim in temporal if grid.field.sizes[dim] > 1]
    leads = [dim for dim in long if role[dim] == "lead"]
    found = leads or long or temporal[:1] or [dim for dim in role if role[dim] is None]
    if needed and len(found) != 1:
        raise InputError(
            f"--total first needs a time axis, and {'several' if found else 'none'} of the axes of "
            f"{grid} ({listed(grid.dims)}) could be it. Name it with --time, or give a number."
        )
    return found[0] if len(found) == 1 else None


def placements(other: Any, grid: Grid, dims: Sequence[Hashable]) -> list[tuple[Any, ...]]:
    """The ways in which the axes of `other` can be some of `dims`: by name, or else by length."""

    def fits(names: tuple[Any, ...]) -> bool:
        return all(
            size == 1 or size == sizes.get(name) for size, name in zip(other.shape, names, strict=True)
        )

    sizes = {dim: grid.field.sizes[dim] for dim in dims}
    if set(other.dims) <= set(grid.dims):
        return [other.dims] if fits(other.dims) else []
    in_order = [*filter(fits, combinations(dims, other.ndim))]
    exact = [names for names in in_order if other.shape == tuple(map(sizes.get, names))]
    return exact or in_order[:1] or [*filter(fits, permutations(dims, other.ndim))]


def laid_on(other: xr.DataArray, grid: Grid, dims: Sequence[Hashable], option: str) -> xr.Variable:
    """`other` on some of the field's axes `dims`, and without those along which it has a single value."""
    if not is_numeric(variable := other.variable):
        raise InputError(f"{option} `{title(other)}` must hold numbers.")
    if not set(variable.dims) <= set(grid.dims) and variable.ndim > len(dims):
        variable = variable.squeeze()
    if len(fits := placements(variable, grid, dims)) != 1:
        offered = ", ".join(f"{dim}: {grid.field.sizes[dim]}" for dim in dims)
        raise InputError(
            f"{option} `{title(other)}` has shape {other.shape if is_unnamed(other) else dict(other.sizes)}, "
            f"which fits the axes ({offered}) of {grid} in {len(fits) or 'no'} ways. Store it with all of "
            "those axes, or check --over."
        )
    variable = renamed(variable, dict(zip(variable.dims, fits[0], strict=True)))
    return variable[
        {
            dim: 0
            for dim, n in variable.sizes.items()
            if n == 1 and (dim not in dims or grid.field.sizes[dim] > 1)
        }
    ]


def laid_on_space(other: xr.DataArray, grid: Grid, space: Sequence[Hashable], option: str) -> xr.Variable:
    """As `laid_on`, for cell sizes or a mask. Unnamed axes are those of space if their lengths fit."""
    in_space = not set(other.dims) <= set(grid.dims) and placements(other, grid, space)
    return laid_on(other, grid, space if in_space else grid.dims, option)


def listed(dims: Sequence[Hashable]) -> str:
    return ", ".join(map(str, dims))
