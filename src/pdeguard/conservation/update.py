"""The two ways in: `conserve` for any array or prior, and `project` for tensors inside a model.

Both find the u that minimises (u - μ)ᵀ Σ⁻¹ (u - μ) under the laws. For equations G u = b alone that is
Equation 5, u = μ - Σ Gᵀ (G Σ Gᵀ)⁻¹ (G μ - b). A call takes a shortcut if there is one, or else becomes a
`Problem`. Within a trace it is recorded as one operator, which makes the same call when the graph runs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdeguard.errors import InputError

from .arrays import Array, Kind, as_tensor, carry_gradient
from .laws import Invariant, Law
from .laws.integral import on_present_cells
from .mixture import MixturePosterior
from .posterior import GaussianPosterior
from .priors.covariance import root
from .priors.gaussian import Gaussian, Mixture, as_field, diagonal_plus_low_rank
from .solvers.problem import Problem, tolerance
from .solvers.refusal import require_met
from .solvers.shortcuts import shortcut_mean
from .tracing import must_record, outside_graphs, record, recordable

__all__ = ["Projected", "conserve", "project"]


def conserve(prior: Array, *laws: Law) -> Array:
    """Corrects a prediction so that it meets all the laws together.

    Args:
        prior: A `Gaussian` or a `Mixture`, which gives a `Posterior`; or a plain array, which gives an array
            of the same kind. A plain array is shifted evenly or, above a lower bound, in proportion to its
            height above that bound.
        laws: Any number, of any kinds. The axes in front of all that they read are a batch.

    Raises:
        InputError: If the laws cannot be met, or the input cannot be used.
    """
    _require_laws(laws)
    if isinstance(prior, Mixture):
        first = prior.components[0]
        if must_record([], *[x for one in prior.components for x in (one.field, one.own, one.factor)]):
            return outside_graphs("A Mixture", conserve, prior, *laws)
        return MixturePosterior(prior, on_present_cells(laws, first.field, masked=first.kind.masked))
    if isinstance(prior, Gaussian):
        if must_record(laws, prior.field, prior.own, prior.factor, prior.matrix):
            return (
                TracedPosterior(prior, laws)
                if _has_recipe(prior.field, laws)
                else _without_recipe(prior, *laws)
            )
        simple = prior.is_diagonal and prior.field.dtype == prior.dtype
        known = shortcut_mean(prior.field, prior.own, laws, prior.ndim) if simple else None
        kept = laws if known is not None else on_present_cells(laws, prior.field, masked=prior.kind.masked)
        return GaussianPosterior(prior, kept, prior.ndim, known)
    if not laws:
        raise InputError("`conserve` needs a law, such as Integral(x, total=b).")
    field = as_tensor(prior, "prediction")
    if not must_record(laws, field):
        kind = Kind.of(prior)
        return kind.restore(_plain(field, laws, kind.masked))
    if not _has_recipe(field, laws):
        return _without_recipe(prior, *laws)
    return record("_conserved", laws, {"field": (field, field.ndim)}, ndim=1)[0]


class Projected(NamedTuple):
    field: Tensor
    met: Tensor  # for each problem of the batch: whether its input was usable and its laws hold


def project(
    field: Tensor,
    *laws: Law,
    variance: Tensor | None = None,
    factor: Tensor | None = None,
    ndim: int = 1,
    precision: torch.dtype | None = None,
) -> Projected:
    """The mean that `conserve` gives, with a flag for each problem in place of an error about its values.

    `met` has the shape of the batch: the axes in front of the last `ndim` and of all that a law reads. A
    problem whose laws cannot hold, or with NaN in a cell, weight or total that counts, gets a finite best
    effort, passes its gradient straight to `field`, and leaves the others alone. Only wrong shapes raise.

    The laws need agree only to the `precision` of their data, which is that of `field` by default. The other
    arguments are as for `Gaussian`. With no `variance` or `factor`, the prior is a plain array's.
    """
    _require_laws(laws)
    settings: dict[str, Any] = {"ndim": ndim, "precision": _name_of(precision or field.dtype)}
    if not must_record(laws, field, variance, factor):
        return Projected(*_projected(*laws, field=field, variance=variance, factor=factor, **settings))
    if not _has_recipe(field, laws):
        return outside_graphs(
            "An Invariant's own function",
            lambda: project(field, *laws, variance=variance, factor=factor, ndim=ndim, precision=precision),
        )
    tensors = {
        "field": (field, field.ndim),
        "variance": (variance, field.ndim),
        "factor": (factor, field.ndim + 1),
    }
    return Projected(*record("_projected", laws, tensors, **settings))


class TracedPosterior:
    """A posterior within a trace. Its `mean`, `variance` and `std` are each an operator of the graph."""

    def __init__(self, prior: Gaussian, laws: Sequence[Law]) -> None:
        self.prior, self.laws, self.mean = prior, laws, _record_moment("mean", prior, laws)

    @property
    def variance(self) -> Tensor:
        return _record_moment("variance", self.prior, self.laws)

    @property
    def std(self) -> Tensor:
        return root(self.variance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(GaussianPosterior, name):
            raise AttributeError(name)
        return outside_graphs(f"A posterior's `{name}`", _attribute, name, self.prior, self.laws)


def _attribute(name: str, prior: Gaussian, laws: Sequence[Law]) -> Any:
    found = getattr(conserve(prior, *laws), name)
    return torch.compiler.disable(found) if callable(found) else found


def _record_moment(name: str, prior: Gaussian, laws: Sequence[Law]) -> Tensor:
    axes = prior.field.ndim
    tensors = {"field": (prior.field, axes), "own": (prior.own, axes), "factor": (prior.factor, axes + 1)}
    tensors["matrix"] = prior.matrix, axes - prior.ndim + 2
    dtype = _name_of(prior.dtype)
    return record("_moment", laws, tensors, name=name, ndim=prior.ndim, rho=prior.rho, dtype=dtype)[0]


def _name_of(dtype: torch.dtype) -> str:
    """What a recipe can hold."""
    return f"{dtype}".removeprefix("torch.")


def _require_laws(laws: Sequence[Law]) -> None:
    for law in laws:
        if not isinstance(law, Law):
            raise InputError(f"Expected a law, such as Integral(x, total=b), but got {type(law).__name__}.")


def _has_recipe(field: Tensor, laws: Sequence[Law]) -> bool:
    return all(law.state(field) is not None for law in laws)


def _without_recipe(prior: Array, *laws: Law) -> Array:
    return outside_graphs("An Invariant's own function", conserve, prior, *laws)


@recordable
def _conserved(*laws: Law, field: Tensor, ndim: int) -> tuple[Tensor, Tensor]:
    return _plain(field, laws), field.new_ones((), dtype=torch.bool)


@recordable
def _moment(
    *laws: Law,
    name: str,
    field: Tensor,
    own: Tensor,
    ndim: int,
    rho: float | None,
    dtype: str,
    factor: Tensor | None = None,
    matrix: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    prior = Gaussian(field, own, factor=factor, covariance=matrix, ndim=ndim)
    prior.rho, prior.dtype = rho, getattr(torch, dtype)
    return getattr(conserve(prior, *laws), name), field.new_ones((), dtype=torch.bool)


@recordable
def _projected(
    *laws: Law,
    field: Tensor,
    ndim: int,
    precision: str,
    variance: Tensor | None = None,
    factor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    usable = factor is None and (variance is None or bool((variance >= 0).all()))
    if usable and (known := shortcut_mean(as_field(field, "field"), variance, laws, ndim)) is not None:
        span = max(ndim, *(law.span(field) for law in laws))
        return known, field.new_ones(field.shape[:-span], dtype=torch.bool)
    problem, covariance = Problem(field, laws, field.dtype, ndim, strict=False), None
    problem.tolerance = tolerance(getattr(torch, precision))
    if variance is not None or factor is not None:
        own = field.new_zeros(()) if variance is None else variance
        covariance = diagonal_plus_low_rank(own, factor, problem.layout, problem.idle)
    u, met, _ = problem.solve(problem.mean, problem.metric(covariance))
    largest = torch.finfo(field.dtype).max
    met = met & problem.layout.usable & (u.abs().amax(-1) <= largest)
    if not met.all():
        effort = u.nan_to_num(0.0).clamp(-largest, largest)
        u = torch.where(met[..., None], u, carry_gradient(effort, problem.mean))
    return problem.restore(u), met


def _plain(field: Tensor, laws: Sequence[Law], masked: bool = False) -> Tensor:
    if field.is_complex():
        paired = [law.on_real_pairs() for law in laws if isinstance(law, Invariant)]
        if len(paired) < len(laws):
            raise InputError("A complex field takes Invariant laws only. Correct its two parts separately.")
        return torch.complex(*_plain(torch.stack([field.real, field.imag], -1), paired).unbind(-1))
    known = shortcut_mean(as_field(field, "prediction"), None, laws)
    if known is not None:
        return known
    if (fewer := on_present_cells(laws, field, masked=masked)) is not laws:
        return _plain(field, fewer)
    problem = Problem(field, laws, field.dtype)
    return problem.restore(require_met(problem, problem.solve(problem.mean, problem.metric(None))))
