"""The two ways in: `conserve` for any array or prior, and `project` for tensors inside a model."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pdeguard.errors import InputError

from .arrays import Array, Kind, as_tensor, carry_gradient, settled
from .fused import fused_mean
from .invariant import Invariant
from .laws import Law, on_present_cells
from .linear import Metric, choose_metric
from .mixture import MixturePosterior
from .posterior import GaussianPosterior
from .priors import Gaussian, Mixture, as_field, diagonal_plus_low_rank
from .problem import Problem
from .refusal import require_met

__all__ = ["Projected", "conserve", "project"]


def conserve(prior: Array, *laws: Law) -> Array:
    """Corrects a prediction so that it meets all the laws together.

    Args:
        prior: A `Gaussian` or a `Mixture`, which gives a `Posterior`; or a plain array, which gives an array
            of the same kind. A plain array is shifted evenly or, above a lower bound, in proportion to its
            height above that bound.
        laws: Any of `Integral`, `Linear`, `Bounds`, `Monotone` and `Invariant`.

    Raises:
        InputError: If the laws cannot be met, or the input cannot be used.
    """
    for law in laws:
        if not isinstance(law, Law):
            raise InputError(f"Expected a law, such as Integral(x, total=b), but got {type(law).__name__}.")
    if isinstance(prior, Mixture):
        first = prior.components[0]
        return MixturePosterior(prior, on_present_cells(laws, first.field, masked=first.kind.masked))
    if isinstance(prior, Gaussian):
        simple = prior.matrix is None and prior.rho is None and prior.field.dtype == prior.dtype
        known = fused_mean(prior.field, prior.own, laws, prior.ndim, prior.factor) if simple else None
        kept = laws if known is not None else on_present_cells(laws, prior.field, masked=prior.kind.masked)
        return GaussianPosterior(prior, kept, prior.ndim, known)
    if not laws:
        raise InputError("`conserve` needs a law, such as Integral(x, total=b).")
    kind = Kind.of(prior[0] if isinstance(prior, list | tuple) and prior else prior)
    return kind.restore(_plain(as_tensor(prior, "prediction"), laws, kind.masked))


class Projected(NamedTuple):
    field: Tensor
    met: Tensor  # for each problem of the batch: whether its input was usable and its laws hold


def project(
    field: Tensor, *laws: Law, variance: Tensor | None = None, factor: Tensor | None = None, ndim: int = 1
) -> Projected:
    """The mean that `conserve` gives, with a flag for each problem in place of an error about its values.

    A problem that is not met gets a finite best effort, and passes its gradient straight to `field`.
    The other arguments are as for `Gaussian`. With no `variance` or `factor`, the prior is a plain array's.
    """
    usable = factor is None if variance is None else settled(variance >= 0)
    if usable and (known := fused_mean(as_field(field, "field"), variance, laws, ndim, factor)) is not None:
        span = max(law.span(field) for law in laws)
        return Projected(known, torch.ones(field.shape[:-span], dtype=torch.bool))
    problem = Problem(field, laws, field.dtype, ndim, strict=False)
    if variance is None and factor is None:
        prior = problem.default_prior()
        metric = Metric(prior)
    else:
        own = field.new_zeros(()) if variance is None else variance
        covariance = diagonal_plus_low_rank(own, factor, problem.layout, problem.idle)
        metric = choose_metric(problem.mean, covariance, problem.tangent(problem.mean, problem.equations)[0])
    u, met, _ = problem.solve(problem.mean, metric)
    largest = torch.finfo(field.dtype).max
    met = met & problem.layout.usable & (u.abs().amax(-1) <= largest)
    if not settled(met):
        effort = u.nan_to_num(0.0).clamp(-largest, largest)
        u = torch.where(met[..., None], u, carry_gradient(effort, problem.mean))
    return Projected(problem.restore(u), met)


def _plain(field: Tensor, laws: Sequence[Law], masked: bool = False) -> Tensor:
    if field.is_complex():
        paired = [law.on_real_pairs() for law in laws if isinstance(law, Invariant)]
        if len(paired) < len(laws):
            raise InputError("A complex field takes Invariant laws only. Correct its two parts separately.")
        return torch.complex(*_plain(torch.stack([field.real, field.imag], -1), paired).unbind(-1))
    known = fused_mean(as_field(field, "prediction"), None, laws)
    if known is not None:
        return known
    if (fewer := on_present_cells(laws, field, masked=masked)) is not laws:
        return _plain(field, fewer)
    problem = Problem(field, laws, field.dtype)
    return problem.restore(require_met(problem, problem.solve(problem.mean, Metric(problem.default_prior()))))
