"""The update of a labelled field: put the integrated dimensions last, conserve, and label the result."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pdeguard import conservation
from pdeguard.conservation import Bounds, Gaussian, Integral, Law, Mixture, Monotone
from pdeguard.conservation.arrays import Array, as_tensor
from pdeguard.conservation.layout import align
from pdeguard.errors import InputError
from pdeguard.io.gridded.roles import HORIZONTAL, role_of_name

from .labels import Dims, Labels, as_field, labels_of, place
from .priors import LabelledPosterior


def conserve_labelled(prior: Array, like: Any, laws: Sequence[Law]) -> Array:
    """`conserve` for the DataArray `like`, or for a prior that was built on it."""
    labels, field = labels_of(like), as_tensor(like, "prediction")
    assert labels is not None
    spans = {id(law): _integrated(law, labels, field) for law in laws if isinstance(law, Integral)}
    tied = [
        *spans.values(),
        *([labels.dims[-prior.ndim :]] if isinstance(prior, Gaussian) and prior.ndim > 1 else []),
    ]
    target = labels.along(sorted(labels.dims, key=lambda dim: sum(dim in dims for dims in tied)))
    if any(set(dims) != set(target.dims[-len(dims) :]) for dims in tied):
        raise InputError(
            f"Of any two integrals, one must cover the other's dimensions, but these cover {tied}."
        )

    axes = [labels.dims.index(dim) for dim in target.dims]
    field = field.permute(axes)
    placed = [_placed(law, spans.get(id(law), ()), labels, target, field) for law in laws]
    if prior is like:
        return as_field(conservation.conserve(field, *placed).numpy(force=True), target.dims, like)
    return LabelledPosterior(conservation.conserve(_permuted(prior, axes), *placed), like, target.dims)


def _integrated(law: Integral, field: Labels, values: Tensor) -> Dims:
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


def _placed(law: Law, over: Dims, given: Labels, target: Labels, field: Tensor) -> Law:
    """The same law, for the field with its axes in the order of `target`."""
    placed: Any = copy.copy(law)

    def move(name: str, to: Labels, order: Sequence[Hashable]) -> Tensor:
        labels = getattr(law, "labels", {}).get(name) or Labels()
        return place(getattr(law, name), labels, to, name, tuple(order))

    if isinstance(law, Integral):
        batch = target.along(target.dims[: -len(over)])
        others = [dim for dim in given.dims if dim not in over]
        placed.ndim, placed.weights = len(over), move("weights", target, [*others, *over])
        placed.total, placed.noise_std = move("total", batch, others), move("noise_std", batch, others)
        _leave_out_missing(placed, field.isnan())
    elif isinstance(law, Bounds):
        placed.lower, placed.upper = move("lower", target, given.dims), move("upper", target, given.dims)
    elif isinstance(law, Monotone):
        law.span(field)  # which refuses an axis that is not there
        placed.axis = target.dims.index(given.dims[law.axis])
    elif isinstance(law, Law) and target.dims != given.dims:
        raise InputError(
            f"{type(law).__name__} reads axes by position. Transpose the field to {target.dims}."
        )
    return placed


def _leave_out_missing(law: Integral, missing: Tensor) -> None:
    """A cell with no value gets no weight, and a slice with none has nothing to conserve."""
    if missing.any():
        assert law.ndim is not None
        weights = align(law.weights, missing.shape, "weights")
        total = align(law.total, missing.shape[: -law.ndim], "total", "the shape of the other dimensions,")
        law.weights = torch.where(missing, 0.0, weights)
        law.total = torch.where(missing.flatten(-law.ndim).all(-1), 0.0, total)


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
