"""Which axes of a field are integrated, and which one is time. Each place on the others has its own total."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, permutations

from pdeguard.errors import InputError, unknown
from pdeguard.io.gridded.roles import HORIZONTAL, TEMPORAL, Role, mesh, role_of, roles
from pdeguard.io.gridded.variable import Variable, Variables


def axis_named(field: Variable, name: str) -> str:
    """The field's axis of this name, in any letter case."""
    for dim in sorted(field.axes, key=lambda dim: dim != name):
        if dim.lower() == name.lower():
            return dim
    raise unknown(f"axis of `{field.name}`,", name, field.axes)


def space_axes(
    variables: Variables, field: Variable, weights: Variable | None, time: str | None
) -> list[str]:
    """The axes to integrate over.

    These are the horizontal axes, and any other that the weights vary along. Without weights, a vertical
    axis counts in a box but not on the globe, where each level is taken alone.
    """
    role = roles(variables, field)
    free = [dim for dim in field.axes if dim != time and role[dim] not in (*TEMPORAL, "batch")]
    chosen = {dim for dim in free if role[dim] in HORIZONTAL}
    pair = mesh(variables, field)
    globe = "latitude" in (*role.values(), role_of(pair[0]) if pair else None)
    if weights:
        chosen |= set(weights.axes) & set(free)
    elif not globe:
        chosen |= {dim for dim in free if role[dim] == "vertical"}
    if not (weights and chosen) and _in_doubt(field, role, free, chosen, time):
        raise InputError(
            f"Cannot tell which of the axes of `{field.name}` ({', '.join(field.axes)}) are space. "
            "Name them with --over, and the time axis with --time."
        )
    if not (space := [dim for dim in free if dim in chosen] or free):
        raise InputError(
            f"`{field.name}` has no axis in space: its axes are ({', '.join(field.axes)}). "
            "Choose another variable with --var, or name the axes to integrate with --over."
        )
    return space


def _in_doubt(
    field: Variable, role: Mapping[str, Role | None], free: list[str], chosen: set[str], time: str | None
) -> bool:
    """Whether an axis of unknown name could be space or not."""
    others = [dim for dim in free if role[dim] is None and dim not in chosen and field.sizes[dim] > 1]
    time = time or next((dim for dim in field.axes if role[dim] in TEMPORAL), None)
    if chosen:  # beside `z` alone, it may be a radius or a list of stations
        return bool(time and others) and all(role[dim] == "vertical" for dim in chosen)
    if time is None:  # it may be time
        return len(free) > 1
    return len({field.axes.index(dim) < field.axes.index(time) for dim in others}) > 1  # or a batch


def time_axis(variables: Variables, field: Variable, space: Sequence[str], *, needed: bool) -> str | None:
    """The axis along which the total drifts. In a set of forecasts that is the lead time."""
    role = {dim: kind for dim, kind in roles(variables, field).items() if dim not in space}
    temporal = [dim for dim in role if role[dim] in TEMPORAL]
    long = [dim for dim in temporal if field.sizes[dim] > 1]
    leads = [dim for dim in long if role[dim] == "lead"]
    found = leads or long or temporal[:1] or [dim for dim in role if role[dim] is None]
    if needed and len(found) != 1:
        raise InputError(
            f"--total first needs a time axis, and {'several' if found else 'none'} of the axes of "
            f"`{field.name}` ({', '.join(field.axes)}) could be it. Name it with --time, or give a number."
        )
    return found[0] if len(found) == 1 else None


def laid_on(other: Variable, field: Variable, dims: Sequence[str], option: str) -> Variable:
    """`other` with axes named after those of the field, among `dims`. Unnamed axes are matched by length."""
    sizes = {dim: field.sizes[dim] for dim in dims}
    if other.dims is not None and set(other.dims) <= set(field.axes):
        fits = [other.dims] if _fits(other.shape, other.dims, sizes) else []
    else:
        in_order = [
            names for names in combinations(dims, len(other.shape)) if _fits(other.shape, names, sizes)
        ]
        exact = [names for names in in_order if other.shape == tuple(map(sizes.get, names))]
        fits = exact or in_order[:1]
        fits = fits or [
            names for names in permutations(dims, len(other.shape)) if _fits(other.shape, names, sizes)
        ]
    if len(fits) != 1:
        offered = ", ".join(f"{dim}: {size}" for dim, size in sizes.items())
        raise InputError(
            f"{option} `{other.name}` has shape {other.sizes or other.shape}, which fits the axes "
            f"({offered}) of `{field.name}` in {len(fits) or 'no'} ways. Store it with all of those axes, "
            "or check --over."
        )
    return replace(other, dims=fits[0])


def _fits(shape: tuple[int, ...], names: tuple[str, ...], sizes: dict[str, int]) -> bool:
    return all(size == 1 or size == sizes.get(name) for size, name in zip(shape, names, strict=True))
