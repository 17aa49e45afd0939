"""The public Gaussian, which remembers the DataArray that its mean came from, and its posterior."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from pdeguard import conservation
from pdeguard.conservation.arrays import Array, Kind
from pdeguard.errors import InputError

from .deferred import Deferring, is_deferred, is_lazy
from .labels import Dims, Labels, arranged, as_field, labels_of, relabelled


class Gaussian(Deferring, conservation.Gaussian):
    __doc__ = conservation.Gaussian.__doc__

    like: Any = None

    def __init__(self, mean: Array, variance: Array = None, *, factor: Array = None, **options: Any) -> None:
        labels = labels_of(mean)
        if labels is None:
            super().__init__(mean, variance, factor=factor, **options)
            return
        if is_deferred(mean) and variance is not None and factor is None and not options:
            spread = arranged(variance, labels, "variance", lazily=True)
            stand_in = np.broadcast_to(
                np.zeros((), mean.dtype if mean.dtype.kind == "f" else float), mean.shape
            )
            super().__init__(stand_in, 0.0 if is_lazy(spread) else spread)
            self.like, self.kind = mean, Kind(tensor=False)
            self.defer("field", mean.data)
            if is_lazy(spread):
                self.defer("own", spread)
            return
        rank = tuple(dim for dim in (labels_of(factor) or Labels()).dims if dim not in labels.dims)
        if labels_of(factor) and len(rank) != 1:
            raise InputError(f"`factor` needs one dimension that the mean lacks, its rank, but has {rank}.")
        factor = arranged(factor, labels.along(labels.dims + rank), "factor")
        super().__init__(mean, arranged(variance, labels, "variance"), factor=factor, **options)
        self.like, self.kind = mean, Kind(tensor=False)

    @classmethod
    def from_samples(
        cls, members: Array, *, variance: Array = None, ndim: int = 1, dim: str | None = None
    ) -> conservation.Gaussian:
        """The mean and the unbiased covariance of an ensemble.

        Args:
            members: (members, *batch, *field).
            variance: Added to each value's own, in the field's unit squared. It broadcasts along a member.
            ndim: How many of the last axes the covariance ties together.
            dim: For a DataArray, the dimension of the members. By default the first.
        """
        if (labels := labels_of(members)) is None:
            return super().from_samples(members, variance=variance, ndim=ndim)
        if dim is not None and dim not in labels.dims:
            raise InputError(f"The members have no dimension {dim!r}. They have {list(labels.dims)}.")
        members = members.transpose(dim or labels.dims[0], ...)
        variance = arranged(variance, labels.along(members.dims[1:]), "variance")
        prior: Any = super().from_samples(members, variance=variance, ndim=ndim)
        prior.like, prior.kind = members.isel({members.dims[0]: 0}, drop=True), Kind(tensor=False)
        prior.ensemble = members[members.dims[0]]
        return prior

    @property
    def mean(self) -> Array:
        """μ, as the kind of array that was given."""
        if self.deferred and self.is_diagonal:
            return self.like
        return super().mean if self.like is None else as_field(super().mean, self.like.dims, self.like)

    @property
    def variance(self) -> Array:
        return (
            super().variance if self.like is None else relabelled(super().variance, self.like.dims, self.like)
        )


class LabelledPosterior(conservation.Posterior):
    """A posterior whose arrays are DataArrays. `plain` is the same one with its axes in the order `dims`."""

    def __init__(self, plain: Any, like: Any, dims: Dims) -> None:
        self.plain, self.like, self.dims = plain, like, dims

    @cached_property
    def mean(self) -> Array:
        return as_field(self.plain.mean, self.dims, self.like)

    @cached_property
    def variance(self) -> Array:
        return relabelled(self.plain.variance, self.dims, self.like)

    @cached_property
    def std(self) -> Array:
        return relabelled(self.plain.std, self.dims, self.like)

    @cached_property
    def residuals(self) -> tuple[Array, ...]:
        found = []
        for (law, span), values in zip(self.plain.problem.equalities(), self.plain.residuals, strict=True):
            if isinstance(law, conservation.DivergenceFree | conservation.Fractions):  # one for each cell
                found.append(
                    relabelled(values, tuple(d for d in self.dims if d != self.dims[-span]), self.like)
                )
            else:
                found.append(self._summary(values, span))
        return tuple(found)

    @cached_property
    def residual(self) -> Array:
        if len(self.residuals) == 1:
            return self.residuals[0]
        return self._summary(self.plain.residual, self.plain.problem.layout.ndim)

    @cached_property
    def members(self) -> Array:
        """Each member of the ensemble that made the prior, corrected to meet the laws."""
        values, ensemble = self.plain.members, self.plain.prior.ensemble
        return as_field(values, self.dims, self.like, ensemble.dims).assign_coords(ensemble.coords)

    @cached_property
    def weights(self) -> Array:
        """The probability of each component of a mixture."""
        batch = self.dims[: -self.plain.problem.layout.ndim]
        return relabelled(self.plain.weights, batch, self.like, ("component",))

    def sample(self, count: int, *, seed: int | None = None) -> Array:
        """`count` draws along a new first dimension, `draw`."""
        return as_field(self.plain.sample(count, seed=seed), self.dims, self.like, ("draw",))

    def log_density(self, value: Array) -> Array:
        tensor, leading = self._stacked(value)
        return relabelled(self.plain.log_density(tensor), self.dims, self.like, leading)

    def joint_log_density(self, value: Array) -> Array:
        tensor, leading = self._stacked(value)
        batch = self.dims[: -self.plain.problem.layout.ndim]
        return relabelled(self.plain.joint_log_density(tensor), batch, self.like, leading)

    def _stacked(self, value: Array) -> tuple[Array, Dims]:
        """One field or a stack of them in the order of `plain`, and the dimensions of the stack."""
        if labels_of(value) is None:
            raise InputError("A labelled posterior takes its `value` as a DataArray.")
        leading = tuple(dim for dim in value.dims if dim not in self.dims)
        return arranged(value, Labels(leading + self.dims, self.like.indexes), "value"), leading

    def _summary(self, values: Array, span: int) -> Array:
        """Values for each problem, and perhaps for each of its equations."""
        batch = self.dims[:-span]
        return relabelled(values, batch + ("equation",) * (values.ndim - len(batch)), self.like)


class LazyPosterior(LabelledPosterior):
    """Its moments and residuals are backed by Dask. All else is computed in memory, when it is asked for."""

    def __init__(self, lazy: Any, update: Callable[[], Any], like: Any, dims: Dims) -> None:
        self.update, self.like, self.dims = update, like, dims
        self.lazy, self.lazy_mean = lazy, lazy.mean()

    @cached_property
    def plain(self) -> Any:
        return self.update()

    @cached_property
    def mean(self) -> Array:
        return as_field(self.lazy_mean, self.dims, self.like)

    @cached_property
    def variance(self) -> Array:
        return relabelled(self.lazy.gathered("variance"), self.dims, self.like)

    @cached_property
    def std(self) -> Array:
        return self.variance**0.5

    @cached_property
    def residuals(self) -> tuple[Array, ...]:
        return tuple(
            self._summary(self.lazy.residual(number, self.lazy_mean), law.ndim or 1)
            for number, law in enumerate(self.lazy.laws)
            if isinstance(law, conservation.Integral)
        )
