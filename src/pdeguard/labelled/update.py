"""The update of a labelled field: put the integrated dimensions last, conserve, and label the result."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pdeguard import conservation
from pdeguard.conservation import Bounds, DivergenceFree, Gaussian, Integral, Law, Mixture, Monotone
from pdeguard.conservation.arrays import Array, as_tensor
from pdeguard.conservation.layout import align
from pdeguard.errors import InputError
from pdeguard.io.gridded.names import TEMPORAL

from .deferred import held, is_lazy
from .labels import Labels, as_field, place, relabelled
from .missing import check_values, first_gaps, on_present_values
from .placing import BY_NAME, integrated, lay_out, role
from .priors import LabelledPosterior, LazyPosterior


def conserve_labelled(prior: Array, like: Any, laws: Sequence[Law]) -> Array:
    """`conserve` for the DataArray `like`, or for a prior that was built on it."""
    target, axes, placed = lay_out(prior, like, laws)
    integral: Any = next((law for law in placed if isinstance(law, Integral)), None)
    batch = () if integral is None else target.dims[: -integral.ndim]
    times = [axis for axis, dim in enumerate(batch) if like.sizes[dim] > 1 and role(like, dim) in TEMPORAL]

    def update() -> Array:
        moved = as_tensor(like, "prediction").permute(axes) if prior is like else _permuted(prior, axes)
        first: Any = moved.components[0] if isinstance(moved, Mixture) else moved
        field = getattr(first, "field", first)
        if integral is not None and not field.is_complex():
            values, weights = field.numpy(force=True), integral.weights.numpy(force=True)
            gaps = partial(first_gaps, values, weights, times) if times else None
            if not check_values(values, weights, integral.ndim, gaps):
                return conservation.conserve(moved, *placed)
        return conservation.conserve(moved, *on_present_values(placed, field))

    if _stays_lazy(prior, like, placed):
        from .lazy.dask_graph import LazyUpdate

        span = max(law.span(like.data.transpose(axes)) for law in placed)
        variance = (
            None if prior is like else place(held(prior, "own"), Labels(), target, "variance", like.dims)
        )
        lazy = LazyUpdate.under(like.data.transpose(axes), variance, placed, target.dims, span, times)
        if prior is like:
            return as_field(lazy.mean(), target.dims, like)
        return LazyPosterior(lazy, update, like, target.dims)
    if prior is like:
        return as_field(update().numpy(force=True), target.dims, like)
    return LabelledPosterior(update(), like, target.dims)


def integrate_labelled(law: Integral, field: Any) -> Any:
    """The totals of a DataArray, on its other dimensions."""
    unaimed: Any = copy.copy(law)
    unaimed.over = integrated(law, Labels(field.dims), field)
    target, axes, (placed,) = lay_out(field, field, [unaimed.with_total(0.0)])
    weights, span = held(placed, "weights"), len(unaimed.over)
    weights = weights.numpy(force=True) if isinstance(weights, Tensor) else weights
    terms = field.data.transpose(axes) * weights.astype(np.float64)
    return relabelled(np.nansum(terms, tuple(range(-span, 0))), target.dims[:-span], field)


def divergence_labelled(law: DivergenceFree, field: Any) -> Any:
    """The divergence of a DataArray, on its dimensions but that of the components."""
    target, axes, (placed,) = lay_out(field, field, [law])
    assert isinstance(placed, DivergenceFree)
    values, dims = placed.divergence(field.values.transpose(axes)), list(target.dims)
    del dims[-1 - len(law.shape)]
    return relabelled(values, tuple(dims), field)


def _stays_lazy(prior: Array, like: Any, laws: Sequence[Law]) -> bool:
    simple = prior is like or (isinstance(prior, Gaussian) and prior.is_diagonal and prior.ndim == 1)
    kinds = BY_NAME if prior is like else Integral | Bounds | Monotone
    by_name = bool(laws) and all(isinstance(law, kinds) for law in laws)
    return is_lazy(like) and simple and by_name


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
