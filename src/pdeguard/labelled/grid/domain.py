"""A field together with its axes, weights and mask: what a user said, and the rest from the labels."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.gridded.blocks import MOST_CELLS, MOST_HELD, MOST_SLICES, MOST_VALUES, check_count
from pdeguard.io.gridded.dataset import assemble
from pdeguard.io.gridded.names import AREA_NAMES, VERTICAL

from . import axes, unnamed_axes
from .coordinates import Grid, is_numeric, is_unnamed, title
from .grid_files import from_beside, with_grid_file
from .masks import Mask, supplied_mask
from .model_conventions import with_conventions
from .sizes import Weights, levels, measures
from .weights import area_fraction, equal_weights, find_weights, multiplied, stored_weights


@dataclass(frozen=True)
class Hints:
    """What a user says of the grid. `conserve_file` describes each.

    `weights` is the sizes themselves, or a dataset that describes the grid. `outside` turns the mask around.
    """

    dims: Sequence[str] = ()
    over: Sequence[str] = ()
    time: str | None = None
    periodic: Sequence[str] = ()
    points: str | None = None
    weights: xr.DataArray | xr.Dataset | Literal["equal"] | None = None
    density: xr.DataArray | None = None
    mask: xr.DataArray | Literal["none"] | None = None
    outside: bool = False


@dataclass(frozen=True)
class Domain:
    """A field with named axes, those that are integrated, its time axis if it has one, and its weights.

    `stated` is whether stored sizes, or the user, decided which axes are integrated.
    """

    grid: Grid
    space: tuple[Hashable, ...]
    time: Hashable | None
    weights: Weights
    mask: Mask | None
    notes: tuple[str, ...]
    stated: bool

    @property
    def batch(self) -> tuple[Hashable, ...]:
        """The axes along which each place has a total of its own."""
        return tuple(dim for dim in self.grid.dims if dim not in self.space)


def find_domain(
    dataset: xr.Dataset,
    name: Hashable,
    hints: Hints,
    total: xr.DataArray | None = None,
    *,
    timed: bool = False,
) -> Domain:
    """The domain of a field. `timed` insists on a time axis, and a stored `total` helps to name bare axes."""
    grid = Grid(dataset, name)
    _check_field(grid, hints)
    given = hints.weights if isinstance(hints.weights, xr.DataArray) else None
    grid = _with_names(grid, hints, given, total)
    if isinstance(hints.weights, xr.Dataset):
        grid = with_grid_file(grid, hints.weights)
    grid, equal = with_conventions(grid), isinstance(hints.weights, str)
    measure, how = (given, "as given") if given is not None or equal else _measure(grid, hints.weights)

    time = axes.axis_named(grid, hints.time) if hints.time else None
    over = {axes.axis_named(grid, name) for name in hints.over}
    if time in over:
        raise InputError(f"The axis `{time}` is named by both --time and --over. It can be only one.")
    weighted = _weighted_axes(grid, measure, layers=given is None and not equal)
    space = tuple([dim for dim in grid.dims if dim in over] or axes.space_axes(grid, weighted, time))
    cells = math.prod(grid.field.sizes[dim] for dim in space)
    check_count(title(grid.field), cells, MOST_CELLS, "cells in a slice")
    check_count(title(grid.field), grid.field.size // cells, MOST_SLICES, "slices")
    time = time or axes.time_axis(grid, space, needed=timed)

    stored = None if measure is None else stored_weights(measure, grid, space, how)
    if equal or (stored and given is not None):
        factors = [stored or equal_weights("1 for each cell, as asked")]
    else:
        points = dict.fromkeys(space, hints.points) if hints.points else {}
        points |= {axes.axis_named(grid, name): "periodic" for name in hints.periodic}
        factors = find_weights(grid, space, points, stored)
        if not (stored and set(stored.sizes.dims) & set(grid.dims_of(*VERTICAL))):  # a volume includes it
            factors += filter(None, [area_fraction(grid, space, hints.density)])
    if hints.density is not None:
        factors.append(stored_weights(hints.density, grid, space, "as a density"))
    weights = multiplied(factors, grid)
    if set(weights.sizes.dims) <= set(space) and weights.sizes.size <= MOST_HELD:
        weights.sizes.load()  # every block needs the same ones

    mask, notes = supplied_mask(grid, space) if hints.mask is None else (None, ())
    if isinstance(hints.mask, xr.DataArray):
        mask = Mask.of(
            axes.laid_on_space(hints.mask, grid, space, "--mask"), title(hints.mask), zero=hints.outside
        )
    notes += (f"{mask.source} were left out, and stay as they are",) if mask else ()
    return Domain(grid, space, time, weights, mask, weights.notes + notes, bool(over or weighted or equal))


def _check_field(grid: Grid, hints: Hints) -> None:
    field = grid.field
    if not is_numeric(field) or not field.shape or 0 in field.shape:
        raise InputError(
            f"{grid} has shape {field.shape} and type {field.dtype}, and must be an array of real numbers. "
            "Choose another variable with --var."
        )
    check_count(title(field), math.prod(field.shape), MOST_VALUES, "values")
    check_count(title(field), max(field.shape), MOST_CELLS, "points along an axis")
    if hints.points not in (None, "nodes", "cells"):
        raise InputError(f"--points is 'nodes' or 'cells', and not {hints.points!r}.")


def _with_names(grid: Grid, hints: Hints, given: xr.DataArray | None, total: xr.DataArray | None) -> Grid:
    """The field with a name for each axis, and without a stored total, which might pass for cell sizes."""
    if total is not None:
        kept = {
            name: one
            for name, one in grid.dataset.variables.items()
            if name == grid.name or name != total.name
        }
        grid = Grid(assemble(kept, grid.dataset.attrs), grid.name)
    if is_unnamed(grid.field):
        grid = unnamed_axes.with_flat_coordinates(grid)
    if hints.dims:
        return unnamed_axes.with_dims(grid, hints.dims)
    if is_unnamed(grid.field) and not (hints.over and set(hints.over) <= set(grid.dims)):
        on_space = (given, measures.stated_measure(grid), unnamed_axes.positions_of_cells(grid))
        return unnamed_axes.guess_dims(grid, next((one for one in on_space if one is not None), None), total)
    return grid


def _measure(grid: Grid, grid_file: Any) -> tuple[xr.DataArray | None, str]:
    """Stored sizes: in the user's grid file, in the field's own, or in a file that is named after them."""
    stated = measures.measure_names(grid.field)
    if grid_file is not None:
        theirs = [name for name in grid_file.variables if str(name).lower() in AREA_NAMES or name in stated]
        theirs.sort(key=lambda name: stated.index(name) if name in stated else len(stated))
        if (found := grid.get(*theirs)) is not None and grid.covers(found):
            return found, "from the --weights file"
    if (found := measures.stated_measure(grid)) is not None:
        return found, "named by cell_measures" if stated else "found by its name"
    for name in stated if grid_file is None else ():
        if beside := from_beside(grid, name):
            return beside[0], f"named by cell_measures, from {beside[1].name}"
    return None, ""


def _weighted_axes(grid: Grid, measure: xr.DataArray | None, *, layers: bool) -> set[Hashable]:
    """The axes along which stored sizes vary, and with `layers` those whose levels follow a formula."""
    stored = set() if measure is None else set(measure.dims)
    long = [dim for dim in grid.dims if layers and grid.field.sizes[dim] > 1]
    return stored | {dim for dim in long if levels.parametric(grid, dim) is not None}
