"""What a model believes about a field: u ~ N(μ, diag(v) + U Uᵀ + C), or a mixture of those."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pdeguard.errors import InputError, unknown

from ..arrays import Array, Kind, as_real, least, require, traced
from ..laws.base import axes_holding
from ..layout import FieldLayout, Idle, align
from ..postponed import Postponable, postponable
from .covariance import Covariance, Dense, Diagonal, LowRank, identity
from .smoothing import Smoothed


class Gaussian(Postponable):
    """A normal distribution over fields, with covariance diag(variance) + factor factorᵀ + covariance.

    Args:
        mean: The field. The axes in front of those that the laws read are a batch of independent problems.
        variance: Of each cell on its own, in the field's units squared. It broadcasts to `mean`.
        factor: Shape (*mean.shape, k), or broadcasting to it: k patterns of shared error, in its units.
        covariance: Shape (..., n, n), over the trailing axes of `mean` that hold n cells.
        ndim: The least number of trailing axes to correct as one problem, so that `factor` carries a
            correction across axes that no law reads.
    """

    def __init__(
        self,
        mean: Array,
        variance: Array = None,
        *,
        factor: Array = None,
        covariance: Array = None,
        ndim: int = 1,
    ) -> None:
        if variance is None and factor is None and covariance is None:
            raise InputError("A Gaussian needs `variance`, `factor` or `covariance`.")
        self.kind = Kind.of(mean, variance, factor, covariance)
        self.field = as_field(mean, "mean")
        self.dtype, self.ndim = self.field.dtype, ndim
        self.own = as_real(0.0 if variance is None else variance, "variance")
        if self.own.shape != self.field.shape:
            align(self.own, self.field.shape, "variance")
        if self.own.numel() and not traced(self.own) and not least(self.own) >= 0:
            require(~(self.own < 0), "variance", "negative")
        self.factor = None if factor is None else _as_factor(factor, self.field)
        self.matrix = None if covariance is None else _as_covariance(covariance)
        if self.matrix is not None:
            self.ndim = max(ndim, axes_holding(self.matrix.shape[-1], self.field, "covariance"))
        self.members: Tensor | None = None
        self.rho: float | None = None

    def __repr__(self) -> str:
        kind = "diagonal" if self.is_diagonal else "correlated"
        return f"<Gaussian of shape {tuple(self.field.shape)}, {kind}>"

    @classmethod
    @postponable
    def from_samples(cls, members: Array, *, variance: Array = None, ndim: int = 1) -> "Gaussian":
        """The mean and the unbiased covariance of an ensemble.

        Args:
            members: Shape (members, *field), with two or more members.
            variance: Added to each cell's, in the field's units squared. It broadcasts to the field.
            ndim: As for `Gaussian`.
        """
        stack = as_real(members, "members")
        if stack.ndim < 2 or len(stack) < 2:
            raise InputError(
                f"An ensemble needs 2 or more fields on its first axis, but has shape {tuple(stack.shape)}."
            )
        offsets = stack.double() - stack[0]  # exactly zero wherever the members agree
        shift = offsets.mean(0)
        factor = (offsets - shift).movedim(0, -1) / math.sqrt(len(stack) - 1)
        prior = cls(stack[0] + shift, variance, factor=factor, ndim=ndim)
        prior.kind = Kind.of(members, variance)
        prior.dtype, prior.members = stack.dtype, stack
        return prior

    @property
    def mean(self) -> Array:
        """μ, as the kind of array that was given."""
        return self.kind.restore(self.field.to(self.dtype))

    @property
    def variance(self) -> Array:
        """The variance of each cell, from all parts of the covariance."""
        layout = FieldLayout(self.field, self.ndim)
        absent = layout.cells(~self.field.isfinite(), "mean")
        marginal = torch.where(absent, math.nan, self.structure(layout, lambda: absent).diagonal())
        return self.kind.restore(layout.unflatten(marginal).to(self.dtype))

    @property
    def is_diagonal(self) -> bool:
        return self.factor is None and self.matrix is None and self.rho is None

    def structure(self, layout: FieldLayout, idle: Idle | None) -> Covariance:
        """The covariance within each problem of `layout`."""
        covariance = diagonal_plus_low_rank(self.own, self.factor, layout, idle)
        if self.rho is not None:
            return Smoothed(covariance.diagonal(), layout.shape[-1], self.rho)
        if self.matrix is None:
            return covariance
        if self.matrix.shape[-1] != layout.n:
            raise InputError(
                f"`covariance` is over {self.matrix.shape[-1]} cells, but the laws tie {layout.n} together. "
                "Give it for all of those, or give a `factor`."
            )
        matrix = align(self.matrix.to(layout.device), (*layout.batch, layout.n, layout.n), "covariance")
        pairs = idle and (lambda: idle()[..., None] | idle()[..., None, :])
        matrix = layout.finite(matrix, "covariance", pairs) + covariance.independent().diag_embed()
        if isinstance(covariance, LowRank):
            matrix = matrix + covariance.factor @ covariance.factor.mT
        return Dense(matrix)


class Mixture(Postponable):
    """A field that is drawn, whole, from one of several Gaussians.

    Args:
        components: Gaussians of one shape, with any covariances.
        weights: Shape (components,) or (components, *batch). They are normalised, and equal by default.
        pooling: `"evidence"` reweights each component by how likely it makes the totals. `"equal"` is the
            ProbConserv paper's pooling of latent draws: equal weights, and the spread of means over K - 1.
    """

    def __init__(
        self, components: Sequence[Gaussian], weights: Array = None, *, pooling: str = "evidence"
    ) -> None:
        self.components = list(components) if isinstance(components, Sequence) else []
        if not self.components or not all(isinstance(one, Gaussian) for one in self.components):
            raise InputError("A Mixture needs a list of one or more Gaussians.")
        if len(shapes := {tuple(one.field.shape) for one in self.components}) > 1:
            raise InputError(f"A Mixture's components must have one shape, but have {sorted(shapes)}.")
        if pooling not in ("evidence", "equal"):
            raise unknown("pooling", pooling, ["evidence", "equal"])
        if pooling == "equal" and weights is not None:
            raise InputError("Equal pooling takes no `weights`.")
        self.pooling, count = pooling, len(self.components)
        self.weights = torch.ones(count).double() if weights is None else as_real(weights, "weights").double()
        if self.weights.shape[:1] != (count,):
            raise InputError(
                f"{count} components need `weights` of shape ({count}, ...), not {tuple(self.weights.shape)}."
            )
        require(self.weights.isfinite() & (self.weights >= 0), "weights", "negative, NaN or infinite")
        require(self.weights.sum(0) > 0, "weights.sum(0)", "zero")

    def __repr__(self) -> str:
        return (
            f"<Mixture of {len(self.components)} Gaussians of shape {tuple(self.components[0].field.shape)}>"
        )


@postponable
def smooth(prior: Array, rho: float = 0.9) -> Array:
    """A diagonal Gaussian, or a mixture of them, after observing small second differences on the last axis.

    Time and memory are linear in the size of the field.

    Args:
        prior: A `Gaussian` with a `variance` alone and 3 or more points on its last axis, or a `Mixture`.
        rho: In [0, 1). Each difference is observed as zero, with the variance that it would have if
            neighbours had this correlation.
    """
    if isinstance(prior, Mixture):
        mixture = copy.copy(prior)
        mixture.components = [smooth(component, rho) for component in prior.components]
        return mixture
    if not isinstance(prior, Gaussian) or not prior.is_diagonal:
        raise InputError("`smooth` needs a Gaussian with a `variance` alone, or a Mixture of those.")
    if not 0 <= rho < 1 or prior.field.shape[-1] < 3:
        raise InputError(
            f"`smooth` needs 0 ≤ rho < 1 and 3 or more points, not {rho} and {prior.field.shape[-1]}."
        )
    layout = FieldLayout(prior.field, 1)
    mean = layout.finite(layout.flatten(prior.field, "mean"), "mean")
    smoothed = copy.copy(prior)
    smoothed.rho = rho
    smoothed.field = Smoothed(prior.structure(layout, None).diagonal(), layout.n, rho).smooth(mean)
    return smoothed


def as_field(array: Array, name: str) -> Tensor:
    field = as_real(array, name)
    if field.ndim == 0 or field.shape[-1] == 0:
        raise InputError(f"`{name}` must be an array with some values, but has shape {tuple(field.shape)}.")
    return field


def diagonal_plus_low_rank(
    variance: Tensor, factor: Tensor | None, layout: FieldLayout, idle: Idle | None
) -> Diagonal | LowRank:
    own = layout.non_negative(layout.flatten(variance, "variance"), "variance", idle)
    if factor is None:
        return Diagonal(own)
    factor = align(factor.to(layout.device, torch.float64), (*layout.shape, factor.shape[-1]), "factor")
    batch = factor.shape[: len(layout.batch)]
    factor = factor.expand(*batch, *layout.event, -1).reshape(*batch, layout.n, factor.shape[-1])
    return LowRank(own, layout.finite(factor, "factor", idle and (lambda: idle()[..., None])))


def _as_factor(array: Array, field: Tensor) -> Tensor | None:
    factor = as_real(array, "factor")
    if factor.ndim < 2:
        raise InputError(f"`factor` needs a last axis for its rank, but has shape {tuple(factor.shape)}.")
    align(factor, (*field.shape, factor.shape[-1]), "factor", "the field's shape and a rank,")
    return factor if factor.shape[-1] else None


def _as_covariance(array: Array) -> Tensor:
    given = as_real(array, "covariance")
    if given.ndim < 2 or given.shape[-1] != given.shape[-2]:
        raise InputError(f"`covariance` must have shape (..., n, n), but has {tuple(given.shape)}.")
    matrix = given.double()
    if traced(matrix):
        return (matrix + matrix.mT) / 2
    values = matrix.detach().nan_to_num(0.0, 0.0, 0.0)
    diagonal = values.diagonal(dim1=-2, dim2=-1)
    slack = max(1e-5, 4 * torch.finfo(given.dtype).eps)
    scale = (diagonal + slack * diagonal.amax(-1, keepdim=True)).clamp(min=1e-300).sqrt()
    unit = values / scale[..., None] / scale[..., None, :]
    require((unit - unit.mT).abs() <= 100 * slack, "covariance", "asymmetric")
    if torch.linalg.cholesky_ex(unit + 100 * slack * identity(unit))[1].any():
        lowest = torch.linalg.eigvalsh(values).min()
        raise InputError(f"`covariance` must be positive semi-definite, but has the eigenvalue {lowest:g}.")
    return (matrix + matrix.mT) / 2
