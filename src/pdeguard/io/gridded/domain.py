"""A field together with its axes and cell weights: what a user said, and the rest from the labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pdeguard.errors import InputError
from pdeguard.io.gridded import axes, unnamed
from pdeguard.io.gridded.roles import role_of
from pdeguard.io.gridded.variable import UNNAMED, Variable, Variables, find
from pdeguard.io.gridded.weights import (
    MEASURE_NAMES,
    Weights,
    equal_weights,
    find_weights,
    given_weights,
    stated_measure,
)

EQUAL = equal_weights("1 for each cell, as asked")
MOST_VALUES, MOST_CELLS, MOST_SLICES = 10**11, 250_000_000, 100_000_000


@dataclass(frozen=True)
class Hints:
    """What a user says of the grid. `conserve_file` describes each."""

    dims: Sequence[str] = ()
    over: Sequence[str] = ()
    time: str | None = None
    weights: Variable | None = None
    periodic: Sequence[str] = ()
    points: str | None = None


@dataclass(frozen=True)
class Domain:
    """A field with named axes, those that are integrated, the time axis if it has one, and the weights."""

    field: Variable
    space: tuple[str, ...]
    time: str | None
    weights: Weights

    @property
    def batch(self) -> tuple[str, ...]:
        """The axes along which each place has a total of its own."""
        return tuple(dim for dim in self.field.axes if dim not in self.space)


def choose_field(variables: Variables, name: str | None, others: Sequence[Variable] = ()) -> Variable:
    """The variable of this name, or else the only one that could be the field, leaving out `others`."""
    if UNNAMED in variables and name not in variables:
        return variables[UNNAMED]
    if name is not None:
        return find(variables, name)
    described = {other.short_name for other in others} | {*MEASURE_NAMES}
    for variable in variables.values():
        for attribute in ("bounds", "cell_measures", "coordinates"):
            described.update(variable.text(attribute).split())
    numeric = [v for v in variables.values() if v.numeric and v.shape and v.short_name not in described]
    fields = [v for v in numeric if not _is_coordinate(v)] or numeric
    rank = max((len(field.shape) for field in fields), default=0)
    fields = [field for field in fields if len(field.shape) == rank]
    if len(fields) != 1:
        names = ", ".join(field.name for field in fields[:20]) or "none has numbers"
        raise InputError(f"The file has {len(fields)} fields ({names}). Choose with --var.")
    return fields[0]


def find_domain(
    variables: Variables, field: Variable, hints: Hints, total: Variable | None = None, *, timed: bool = False
) -> Domain:
    """The domain of a field. `timed` insists on a time axis, and a stored `total` helps to name bare axes."""
    if not field.numeric or not field.shape or 0 in field.shape:
        raise InputError(
            f"`{field.name}` has shape {field.shape} and type {field.data.dtype}, and must be an array of "
            "real numbers. Choose another variable with --var."
        )
    check_count(field, math.prod(field.shape), MOST_VALUES, "values")
    check_count(field, max(field.shape), MOST_CELLS, "points along an axis")
    check_count(field, math.prod(field.chunks or ()), MOST_CELLS, "values in a chunk")
    if hints.points not in (None, "nodes", "cells"):
        raise InputError(f"--points is 'nodes' or 'cells', and not {hints.points!r}.")
    variables = {name: other for name, other in variables.items() if other is not total}
    if field.dims is None:
        variables = unnamed.with_flat_coordinates(variables, field)
    measure = hints.weights or stated_measure(variables, field)
    if hints.dims or not unnamed.is_unnamed(field) or (field.dims and hints.over):
        field = unnamed.with_dims(field, hints.dims or field.axes)
    else:
        field, variables = unnamed.guess_dims(variables, field, measure, total)

    time = axes.axis_named(field, hints.time) if hints.time else None
    over = {axes.axis_named(field, name) for name in hints.over}
    if time in over:
        raise InputError(f"The axis `{time}` is named by both --time and --over. It can be only one.")
    if measure is EQUAL.sizes:
        measure = None
    space = [dim for dim in field.axes if dim in over] or axes.space_axes(variables, field, measure, time)
    cells = math.prod(field.sizes[dim] for dim in space)
    check_count(field, cells, MOST_CELLS, "cells in a slice")
    check_count(field, math.prod(field.shape) // cells, MOST_SLICES, "slices")
    time = time or axes.time_axis(variables, field, space, needed=timed)

    if hints.weights is EQUAL.sizes:
        weights = EQUAL
    elif hints.weights:
        weights = given_weights(hints.weights, field, space, "as given")
    else:
        spacing = dict.fromkeys(space, hints.points) if hints.points else {}
        spacing |= {axes.axis_named(field, name): "periodic" for name in hints.periodic}
        weights = find_weights(variables, field, space, spacing)
    return Domain(field, tuple(space), time, weights)


def check_count(field: Variable, count: int, limit: int, what: str) -> None:
    """Refuse a variable that has more than `limit` of `what`."""
    if count > limit:
        raise InputError(
            f"`{field.name}` has {count:,} {what}, and the limit is {limit:,}. Use a part of it."
        )


def _is_coordinate(variable: Variable) -> bool:
    """A name alone does not tell: `t` and `z` may be temperature and geopotential."""
    if variable.name.endswith(("_bnds", "_bounds")) or not variable.name:
        return True
    role = role_of(variable)
    return role is not None and (len(variable.shape) == 1 or role in ("latitude", "longitude"))


def names(axes: str | Sequence[str]) -> tuple[str, ...]:
    """Names of axes, from a sequence or from text such as "lat,lon"."""
    return tuple(filter(None, map(str.strip, axes.split(",") if isinstance(axes, str) else axes)))
