"""Laws laid along a labelled field: the dimensions that they tie go last, and their arrays follow by name."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from pdeguard.conservation import (
    Bounds,
    DivergenceFree,
    Fixed,
    Fractions,
    Gaussian,
    Integral,
    Law,
    Monotone,
    Ordered,
)
from pdeguard.conservation.arrays import Array
from pdeguard.errors import InputError, unknown
from pdeguard.io.gridded.names import HORIZONTAL, TEMPORAL, role_of_name

from .deferred import held
from .labels import Dims, Labels, labels_of, place

BY_NAME = Integral | Bounds | Fixed | Monotone | Ordered | Fractions | DivergenceFree


def arrays_of(law: Any) -> dict[str, tuple[int, ...]]:
    """The attributes of a placed law that go with the field, each with the field's axes that it lacks."""
    if isinstance(law, Integral):
        return {"weights": (), **dict.fromkeys(("total", "noise_std"), tuple(range(-(law.ndim or 1), 0)))}
    if isinstance(law, DivergenceFree):
        names = [name for name in ("obstacles", "density", "total") if held(law, name) is not None]
        return dict.fromkeys(names, (-1 - len(law.shape),))
    if isinstance(law, Fractions):
        return {"mask": (law.axis,)}
    if isinstance(law, Fixed):
        return {"values": (), "mask": ()}
    return {"lower": (), "upper": ()} if isinstance(law, Bounds) else {}


def lay_out(prior: Array, like: Any, laws: Sequence[Law]) -> tuple[Labels, list[int], list[Law]]:
    """The dimensions with the tied ones last, where each of them is now, and the laws along them."""
    labels = labels_of(like)
    assert labels is not None
    spans = {id(law): integrated(law, labels, like) for law in laws if isinstance(law, Integral)}
    tied = [*spans.values()]
    tied += [labels.dims[-prior.ndim :]] if isinstance(prior, Gaussian) and prior.ndim > 1 else []
    channels = [named[0] for law in laws if (named := getattr(law, "named", None))]
    order = sorted(labels.dims, key=lambda dim: (sum(dim in dims for dims in tied), dim in channels))
    for law in laws:
        if isinstance(law, DivergenceFree) and (last := _of_flow(law, labels, like)):
            order = [*(dim for dim in order if dim not in last), *last]
    if any(set(dims) != set(order[-len(dims) :]) for dims in tied):
        raise InputError(
            f"Of any two laws, one must cover the other's dimensions, but the integrals cover {tied}."
        )
    target = labels.along(order)
    placed = [_placed(law, spans.get(id(law), ()), labels, target, like) for law in laws]
    return target, [labels.dims.index(dim) for dim in target.dims], placed


def integrated(law: Any, field: Labels, values: Any) -> Dims:
    """The dimensions that an integral runs over."""
    own = getattr(law, "labels", {})
    weights, total = own.get("weights"), own.get("total")
    free = tuple(dim for dim in field.dims if not total or dim not in total.dims)
    if over := getattr(law, "over", ()):
        dims = over
    elif weights:  # such as cos(latitude), which is meant for every longitude too
        apart = (
            *law.each,
            *(dim for dim in law.masked_along if dim in values.dims and role(values, dim) in TEMPORAL),
        )
        dims = tuple(
            d for d in free if d not in apart and (d in weights.dims or role(values, d) in HORIZONTAL)
        )
    else:
        dims = free[-(law.ndim or max(law.weights.ndim, 1) if total else law.span(values)) :]
    if not dims or not set(dims) <= set(field.dims):
        raise InputError(f"Cannot integrate a field with dimensions {field.dims} over {dims}. Set `over`.")
    return dims


def role(field: Any, dim: Hashable) -> str | None:
    """What a dimension of a DataArray stands for."""
    from .grid.coordinates import role_of

    return role_of(dim, field.coords.variables[dim]) if dim in field.coords else role_of_name(str(dim))


def _of_flow(law: Any, field: Labels, values: Any) -> Dims:
    """The dimension of components and those of the grid, or nothing if the law goes by position."""
    if (grid := getattr(law, "on", None)) is None:
        return ()
    for dim in grid.dims:
        if dim not in field.dims or (
            dim in grid.indexes and not grid.indexes[dim].equals(field.indexes.get(dim))
        ):
            raise InputError(
                f"The field is not on DivergenceFree's coordinate {dim!r}. Give it the field's own."
            )
    others = [dim for dim in field.dims if dim not in grid.dims and values.sizes[dim] == len(grid.dims)]
    if len(found := [dim for dim in others if law.component in (None, dim)]) != 1:
        raise InputError(
            f"Cannot tell which of {list(field.dims)} holds the {len(grid.dims)} components. Set `component`."
        )
    return (*found, *grid.dims)


def _placed(law: Any, over: Dims, given: Labels, target: Labels, field: Any) -> Law:
    """The same law, for the field with its axes in the order of `target`."""
    placed: Any = copy.copy(law)
    by_position = not isinstance(law, BY_NAME) or (
        isinstance(law, DivergenceFree) and not getattr(law, "on", None)
    )
    if isinstance(law, Law) and by_position and target.dims != given.dims:
        raise InputError(
            f"{type(law).__name__} reads axes by position. Transpose the field to {target.dims}."
        )
    if isinstance(law, Integral):
        placed.ndim = len(over)
    elif named := getattr(law, "named", None):
        if named[0] not in given.dims:
            raise unknown("dimension", str(named[0]), map(str, given.dims))
        placed.named, placed.axis = None, target.dims.index(named[0]) - len(target.dims)
        placed.channels = tuple(_channel(label, given.indexes.get(named[0])) for label in named[1])
    elif isinstance(law, Monotone | Ordered | Fractions):
        law.span(field)  # which refuses an axis that is not there
        placed.axis = target.dims.index(given.dims[law.axis]) - len(target.dims)

    order = [*(dim for dim in given.dims if dim not in over), *over]
    for name, lacking in arrays_of(placed).items():
        to = target.along(dim for dim in target.dims if dim not in [target.dims[axis] for axis in lacking])
        array = place(
            held(law, name), getattr(law, "labels", {}).get(name) or Labels(), to, name, tuple(order)
        )
        if isinstance(array, Tensor):
            setattr(placed, name, array)
        else:
            placed.defer(name, array)
    return placed


def _channel(label: Any, index: Any) -> int:
    """The position of a label, or with no labels the number itself."""
    labels = [] if index is None else [*index]
    if label not in labels and (labels or not isinstance(label, int)):
        raise unknown("channel", str(label), map(str, labels))
    return labels.index(label) if labels else label
