"""Names for the axes of a bare array, from the lengths of the arrays stored beside it."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.gridded.roles import HORIZONTAL, TEMPORAL, role_of, role_of_name
from pdeguard.io.gridded.variable import Variable, Variables, lookup

_MOST_CHANNELS = 4
_MOST_AXES = 8
_MOST_READ = 10**8  # values of a stored grid
_SPACE = (*HORIZONTAL, "vertical")


def with_dims(field: Variable, dims: Sequence[str]) -> Variable:
    """The field with the axis names that a user gave."""
    if not len(dims) == len(set(dims)) == len(field.shape):
        raise InputError(
            f"`{field.name}` has shape {field.shape}, so --dims needs {len(field.shape)} different names, "
            f"but it has: {', '.join(dims)}."
        )
    return replace(field, dims=tuple(dims))


def is_unnamed(field: Variable) -> bool:
    """Whether the axes have no names, or only ones that a library made up, such as `dim_0`."""
    return all(re.fullmatch(r".*_\d+", dim) and not role_of_name(dim) for dim in field.axes)


def with_flat_coordinates(variables: Variables, field: Variable) -> dict[str, Variable]:
    """Coordinates that were saved as a column, or from `meshgrid`, reduced to the axis they vary along."""
    flat = dict(variables)
    for name, other in variables.items():
        grid = len(other.shape) > 1 and set(other.shape) <= {1, *field.shape} and other.dims is None
        if (
            grid
            and name != field.name
            and other.numeric
            and role_of(other)
            and math.prod(other.shape) <= _MOST_READ
        ):
            values = other.read()
            varying = [axis for axis in range(values.ndim) if np.ptp(values, axis).any()]
            if len(varying) == 1:
                line = values[tuple(slice(None) if axis in varying else 0 for axis in range(values.ndim))]
                flat[name] = Variable(name, line, attrs=other.attrs)
    return flat


def guess_dims(
    variables: Variables, field: Variable, weights: Variable | None, total: Variable | None
) -> tuple[Variable, Variables]:
    """The field with its axes named, and the variables with any shared coordinate under each name.

    Where lengths do not decide, the order is (samples, time, space).
    """
    shape = field.shape
    if len(shape) > _MOST_AXES:
        raise _ambiguous(field)
    placed = _place_coordinates(variables, field)
    names = {axis: positions.short_name for axis, positions in placed.items()}
    time = next((axis for axis, positions in placed.items() if role_of(positions) in TEMPORAL), None)
    space = [axis for axis, positions in placed.items() if role_of(positions) in _SPACE]
    free = [axis for axis in range(len(shape)) if axis not in placed]

    if weights and 0 < len(weights.shape) < len(shape) and shape[-len(weights.shape) :] == weights.shape:
        space = sorted({*space, *range(len(shape) - len(weights.shape), len(shape))})
    elif not space and time is not None:
        space = [axis for axis in free if axis > time] or free
    elif (
        not space and total and 1 < len(total.shape) < len(shape) and shape[: len(total.shape)] == total.shape
    ):
        space = free[len(total.shape) :]
    elif not space:
        if len(free) > 3 or (len(shape) == 3 and _starts_with_samples(field)):
            raise _ambiguous(field)
        space = free[1:] or free
    elif len(space) == 1 and (time is not None or (len(shape) > 2 and not _starts_with_samples(field))):
        # A square grid often stores one coordinate for both axes.
        space += [axis for axis in free if axis > (time or 0) and shape[axis] == shape[space[0]]]
    free = [axis for axis in free if axis not in space]
    if time is None and free:
        time = max((axis for axis in free if axis < min(space)), default=free[0])
    if time is not None and any(axis > time and shape[axis] > _MOST_CHANNELS for axis in free):
        raise _ambiguous(field)

    shared = {shape[axis]: placed[axis] for axis in space if axis in placed}
    aliases = {}
    for axis in range(len(shape)):
        if axis in space and axis not in placed:
            names[axis] = "x" if len(space) == 1 else f"x{axis}"
            if shape[axis] in shared:
                aliases[names[axis]] = shared[shape[axis]]
        names.setdefault(axis, "time" if axis == time else f"sample{axis}")
    return replace(field, dims=tuple(names[axis] for axis in range(len(shape)))), {**variables, **aliases}


def _place_coordinates(variables: Variables, field: Variable) -> dict[int, Variable]:
    """The axis that each coordinate array beside the field belongs to."""

    def fits(positions: Variable, axis: int) -> bool:
        return positions.shape[0] - field.shape[axis] in (0, 1)

    def merit(placed: dict[int, Variable]) -> tuple[int, ...]:
        order = [_rank(placed[axis]) for axis in sorted(placed)]
        exact = sum(positions.shape[0] == field.shape[axis] for axis, positions in placed.items())
        spatial = sum(p.shape[0] == field.shape[a] for a, p in placed.items() if role_of(p) in _SPACE)
        return spatial, order == sorted(order), exact, sum(placed)

    axes = range(len(field.shape))
    found = [
        other
        for other in variables.values()
        if len(other.shape) == 1
        and other.name != field.name
        and role_of(other)
        and any(fits(other, axis) for axis in axes)
        and lookup(variables, other.short_name, field) is other
    ]
    # One for each axis: `x_edges` in place of `x`, and one of `t` and `steps`.
    stems = {
        role_of(p) in TEMPORAL or re.split("[-_]", p.name)[0]: p for p in sorted(found, key=lambda p: p.shape)
    }
    found = [*stems.values()][:_MOST_AXES]
    options = [
        dict(zip(chosen, found, strict=True))
        for chosen in permutations(axes, len(found))
        if all(map(fits, found, chosen))
    ]
    if not options:  # x(n) and y(n) of scattered points, say
        raise _ambiguous(
            field, f" Its coordinates {', '.join(p.name for p in found)} do not fit one to an axis."
        )
    best = max(options, key=merit)
    for rival in options:
        if merit(rival) == merit(best) and not all(_alike(best[axis], rival.get(axis)) for axis in best):
            raise _ambiguous(
                field, " Two of its coordinates have the same length and differ in their spacing."
            )
    return best


def _rank(positions: Variable) -> int:
    """Where an axis usually stands."""
    order = {"batch": 0, "lead": 1, "time": 1, "level": 2, "latitude": 3, "longitude": 4}
    return order.get(role_of(positions) or "", 3)


def _alike(one: Variable, other: Variable | None) -> bool:
    """Whether swapping two coordinates would leave the product of their weights as it is."""
    if other is None or one is other or role_of(one) not in _SPACE:
        return True
    a, b = np.diff(one.read()), np.diff(other.read())
    return a.shape == b.shape and np.allclose(a * b.sum(), b * a.sum(), rtol=1e-3, atol=0)


def _starts_with_samples(field: Variable) -> bool:
    """Whether neighbours along the first axis are unrelated while those along the second are close."""
    corner = field.read(tuple(slice(64) for _ in field.shape)).astype(np.float64)
    first, second = (np.nan_to_num(np.diff(corner, axis=axis)) ** 2 for axis in (0, 1))
    return bool(first.size and second.size and first.mean() > max(10 * second.mean(), np.nanvar(corner) / 2))


def _ambiguous(field: Variable, cause: str = "") -> InputError:
    example = (
        ",".join(("sample", "time", "x", "y", "z")[: len(field.shape)]) if len(field.shape) > 2 else "time,x"
    )
    return InputError(
        f"Cannot tell which axes of `{field.name}`, of shape {field.shape}, are time and space.{cause} "
        f"Name each axis with --dims, as in --dims {example}."
    )
