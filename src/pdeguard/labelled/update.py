"""The update of a labelled field: put the integrated dimensions last, conserve, and label the result."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pdeguard import conservation
from pdeguard.conservation import Bounds, Gaussian, Integral, Law, Mixture, Monotone
from pdeguard.conservation.arrays import Array, as_tensor
from pdeguard.conservation.layout import align
from pdeguard.errors import InputError
from pdeguard.io.gridded.roles import HORIZONTAL, role_of_name

from .deferred import held, is_lazy
from .labels import Dims, Labels, as_field, labels_of, on_present_values, place, relabelled
from .priors import LabelledPosterior, LazyPosterior


def conserve_labelled(prior: Array, like: Any, laws: Sequence[Law]) -> Array:
    """`conserve` for the DataArray `like`, or for a prior that was built on it."""
    target, axes, placed = _lay_out(prior, like, laws)

    def update() -> Array:
        moved = as_tensor(like, "prediction").permute(axes) if prior is like else _permuted(prior, axes)
        first: Any = moved.components[0] if isinstance(moved, Mixture) else moved
        return conservation.conserve(moved, *on_present_values(placed, getattr(first, "field", first)))

    if _stays_lazy(prior, like, placed):
        from .lazy import LazyUpdate

        span = max(law.span(like) for law in placed)
        variance = (
            None if prior is like else place(held(prior, "own"), Labels(), target, "variance", like.dims)
        )
        lazy = LazyUpdate(like.data.transpose(axes), variance, placed, span)
        if prior is like:
            return as_field(lazy.mean(), target.dims, like)
        return LazyPosterior(lazy, update, like, target.dims)
    if prior is like:
        return as_field(update().numpy(force=True), target.dims, like)
    return LabelledPosterior(update(), like, target.dims)


def integrate_labelled(law: Integral, field: Any) -> Any:
    """The totals of a DataArray, on its other dimensions."""
    unaimed: Any = copy.copy(law)
    unaimed.over = _integrated(law, Labels(field.dims), field)
    target, axes, (placed,) = _lay_out(field, field, [unaimed.with_total(0.0)])
    weights, span = held(placed, "weights"), len(unaimed.over)
    weights = weights.numpy(force=True) if isinstance(weights, Tensor) else weights
    terms = field.data.transpose(axes) * weights.astype(np.float64)
    return relabelled(np.nansum(terms, tuple(range(-span, 0))), target.dims[:-span], field)


def _stays_lazy(prior: Array, like: Any, laws: Sequence[Law]) -> bool:
    simple = prior is like or (isinstance(prior, Gaussian) and prior.is_diagonal and prior.ndim == 1)
    by_name = bool(laws) and all(isinstance(law, Integral | Bounds | Monotone) for law in laws)
    return is_lazy(like) and simple and by_name


def _lay_out(prior: Array, like: Any, laws: Sequence[Law]) -> tuple[Labels, list[int], list[Law]]:
    """The dimensions with the integrated ones last, where each of them is now, and the laws along them."""
    labels = labels_of(like)
    assert labels is not None
    spans = {id(law): _integrated(law, labels, like) for law in laws if isinstance(law, Integral)}
    tied = [
        *spans.values(),
        *([labels.dims[-prior.ndim :]] if isinstance(prior, Gaussian) and prior.ndim > 1 else []),
    ]
    target = labels.along(sorted(labels.dims, key=lambda dim: sum(dim in dims for dims in tied)))
    if any(set(dims) != set(target.dims[-len(dims) :]) for dims in tied):
        raise InputError(
            f"Of any two integrals, one must cover the other's dimensions, but these cover {tied}."
        )

    placed = [_placed(law, spans.get(id(law), ()), labels, target, like) for law in laws]
    return target, [labels.dims.index(dim) for dim in target.dims], placed


def _integrated(law: Integral, field: Labels, values: Any) -> Dims:
    """The dimensions that an integral runs over."""
    own = getattr(law, "labels", {})
    weights, total = own.get("weights"), own.get("total")
    free = tuple(dim for dim in field.dims if not total or dim not in total.dims)
    if over := getattr(law, "over", ()):
        dims = over
    elif weights:  # such as cos(latitude), which is meant for every longitude too
        dims = tuple(dim for dim in free if dim in weights.dims or role_of_name(str(dim)) in HORIZONTAL)
    else:
        dims = free[-(law.ndim or max(law.weights.ndim, 1) if total else law.span(values)) :]
    if not dims or not set(dims) <= set(field.dims):
        raise InputError(f"Cannot integrate a field with dimensions {field.dims} over {dims}. Set `over`.")
    return dims


def _placed(law: Law, over: Dims, given: Labels, target: Labels, field: Any) -> Law:
    """The same law, for the field with its axes in the order of `target`."""
    placed: Any = copy.copy(law)

    def move(name: str, to: Labels, order: Sequence[Hashable]) -> None:
        labels = getattr(law, "labels", {}).get(name) or Labels()
        array = place(held(law, name), labels, to, name, tuple(order))
        if isinstance(array, Tensor):
            setattr(placed, name, array)
        else:
            placed.defer(name, array)

    if isinstance(law, Integral):
        others = [dim for dim in given.dims if dim not in over]
        placed.ndim = len(over)
        move("weights", target, [*others, *over])
        for name in ("total", "noise_std"):
            move(name, target.along(target.dims[: -len(over)]), others)
    elif isinstance(law, Bounds):
        for name in ("lower", "upper"):
            move(name, target, given.dims)
    elif isinstance(law, Monotone):
        law.span(field)  # which refuses an axis that is not there
        placed.axis = target.dims.index(given.dims[law.axis])
    elif isinstance(law, Law) and target.dims != given.dims:
        raise InputError(
            f"{type(law).__name__} reads axes by position. Transpose the field to {target.dims}."
        )
    return placed


def _permuted(prior: Any, axes: list[int]) -> Any:
    """The same prior with its axes in another order."""
    if axes == sorted(axes):
        return prior
    moved = copy.copy(prior)
    if isinstance(prior, Mixture):
        moved.components = [_permuted(component, axes) for component in prior.components]
        return moved
    if prior.matrix is not None or prior.rho is not None:
        raise InputError(
            "A dense or smoothed prior needs the integrated dimensions last. Transpose the mean."
        )
    shape = prior.field.shape
    moved.field, moved.own = prior.field.permute(axes), align(prior.own, shape, "variance").permute(axes)
    if prior.factor is not None:
        moved.factor = align(prior.factor, (*shape, prior.factor.shape[-1]), "factor").permute(*axes, -1)
    if prior.members is not None:
        moved.members = prior.members.permute(0, *(axis + 1 for axis in axes))
    return moved
