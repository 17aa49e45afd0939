"""What is believed about a field, given the laws G u = b + σ_G ε and the prior N(μ, Σ):

    μ̃ = μ - Σ Gᵀ S⁻¹ (G μ - b),    Σ̃ = Σ - Σ Gᵀ S⁻¹ G Σ,    S = G Σ Gᵀ + σ_G².

A sample is a draw of the prior and of ε, corrected as μ is (Matheron's rule). All but the mean is computed
when first asked for.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from pdeguard.errors import InputError

from .arrays import Array, Kind, as_real
from .laws import Bounds, DivergenceFree, Fractions, Integral, Law, Linear, LinearLaw
from .laws.equations import Equations
from .layout import align
from .priors import Gaussian
from .priors.covariance import Covariance, log_det, log_normal, restrict, root
from .solvers.conditioning import Metric
from .solvers.dense import Cholesky
from .solvers.problem import Problem, Solution, tolerance
from .solvers.refusal import require_met
from .solvers.shortcuts import shortcut_mean, shortcut_variance
from .spread import PART, posterior_variance

__all__ = ["Posterior"]

Value = TypeVar("Value")
_EVIDENCE = 8192  # equations of one law, up to which their likelihood is found


def lazy(compute: Callable[[Any], Value]) -> cached_property[Value]:
    """A cached property that tracks gradients if the update did, in whatever mode it is first read."""

    @wraps(compute)
    def as_when_made(posterior: "Posterior") -> Value:
        if (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == (
            posterior.tracking,
            posterior.inferring,
        ):
            return compute(posterior)
        with torch.inference_mode(posterior.inferring), torch.set_grad_enabled(posterior.tracking):
            return compute(posterior)

    return cached_property(as_when_made)


class Posterior:
    """The result of `conserve` on a Gaussian or a Mixture. Arrays are of the prior's kind and precision."""

    kind: Kind
    field: Tensor  # the mean, as it is returned
    problem: Problem

    def __init__(self) -> None:
        self.tracking, self.inferring = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def __repr__(self) -> str:
        return f"<Posterior of shape {tuple(self.mean.shape)}: mean, variance, residual, sample(count)>"

    @cached_property
    def mean(self) -> Array:
        """The posterior mean. With bounds or invariants, the most probable field."""
        return self.kind.restore(self.field)

    @lazy
    def variance(self) -> Array:
        """Of each cell, in its units squared. It ignores bounds, and linearises invariants at the mean."""
        return self.kind.restore(self._variance.to(self.field.dtype, copy=True))

    @lazy
    def std(self) -> Array:
        """The square root of `variance`, in the field's shape and units."""
        return self.kind.restore(root(self._variance).to(self.field.dtype))

    @lazy
    def residuals(self) -> tuple[Array, ...]:
        """Value less total of the returned mean, for each equality law, in the shape of its totals."""
        shape, found = self.problem.layout.shape, []
        for (law, span), residual in zip(self.problem.equalities(), self._residuals, strict=True):
            found.append(
                residual.reshape(
                    (*shape[:-span], *(law.row_shape(shape) if isinstance(law, LinearLaw) else ()))
                )
            )
        return tuple(self.kind.restore(residual) for residual in found)

    @lazy
    def residual(self) -> Array:
        """`residuals` as one array: that of the only law, or those of all the laws along a last axis."""
        if len(self._residuals) == 1:
            return self.residuals[0]
        return self.kind.restore(
            torch.cat([self.field.new_zeros(*self.problem.layout.batch, 0), *self._residuals], -1)
        )

    def sample(self, count: int, *, seed: int | None = None) -> Array:
        """Draws of shape (count, *field), each a draw of the prior that is corrected to meet the laws.

        Args:
            count: The number of draws.
            seed: Makes them repeatable on one device. By default torch's global generator is used.
        """
        if not isinstance(count, numbers.Integral) or count < 1:
            raise InputError(f"The number of samples must be a whole number from 1 up, but is {count!r}.")
        generator = None if seed is None else torch.Generator(self.field.device).manual_seed(int(seed))
        return self.kind.restore(self.problem.restore(self.draw(int(count), generator)))

    def log_density(self, value: Array) -> Array:
        """The log-density of each cell on its own, for a field or a stack of fields `value`, in its shape."""
        return self._export(self._unless_absent(self.pointwise(self._flatten(value))))

    def joint_log_density(self, value: Array) -> Array:
        """The log-density of whole fields, on the plane of the exact laws. It is -inf off that plane.

        Args:
            value: Shape (..., *field), in the field's units. The result has shape (..., *batch).
        """
        others = any(not isinstance(law, Integral | Linear) for law, _ in self.problem.laws)
        if others or max(self.problem.equations.sizes) > _EVIDENCE:
            raise InputError(
                f"A joint density needs Integral and Linear laws alone, of up to {_EVIDENCE} equations. "
                "Use the per-point `log_density`."
            )
        u = torch.where(self.problem.absent, 0.0, self._flatten(value))
        return self.kind.restore(self.joint(u).to(self._summary_dtype))

    # What each kind of posterior supplies, on float64 tensors of shape (..., *batch, n).

    @lazy
    def marginal(self) -> Tensor:
        raise NotImplementedError

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        raise NotImplementedError

    def pointwise(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    def joint(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    @lazy
    def _variance(self) -> Tensor:
        return self.problem.layout.unflatten(self._unless_absent(self.marginal))

    @lazy
    def _residuals(self) -> list[Tensor]:
        returned = torch.where(self.problem.absent, 0.0, self._flatten(self.field))
        return [residual.to(self._summary_dtype) for residual in self.problem.residuals(returned)]

    @property
    def _summary_dtype(self) -> torch.dtype:
        return torch.promote_types(self.field.dtype, torch.float32)

    def _flatten(self, value: Array) -> Tensor:
        """One field or a stack of them, as (..., *batch, n)."""
        layout, u = self.problem.layout, as_real(value, "value")
        shape = (*u.shape[: -len(layout.shape)], *layout.shape)
        return align(u.to(layout.device, torch.float64), shape, "value").expand(shape).flatten(-layout.ndim)

    def _unless_absent(self, x: Tensor) -> Tensor:
        return torch.where(self.problem.absent, math.nan, x)

    def _export(self, x: Tensor) -> Array:
        return self.kind.restore(self.problem.layout.unflatten(x).to(self.field.dtype))


class GaussianPosterior(Posterior):
    """`field` is given where a shortcut has found the mean. A `looped` total has one for its samples too."""

    def __init__(self, prior: Gaussian, laws: Sequence[Law], ndim: int, field: Tensor | None = None) -> None:
        super().__init__()
        self.prior, self.laws, self.ndim, self.kind = prior, laws, ndim, prior.kind
        self.field = self.problem.restore(self.solution.field) if field is None else field
        self.shortcut = field is not None
        sums = [law for law in laws if self.shortcut and not isinstance(law, Bounds)]
        self.looped = sums[0] if len(sums) == 1 and isinstance(sums[0], Integral) else None

    @lazy
    def _variance(self) -> Tensor:
        return (
            shortcut_variance(self.field, self.prior.own, self.laws) if self.shortcut else super()._variance
        )

    @lazy
    def problem(self) -> Problem:
        return Problem(self.prior.field, self.laws, self.prior.dtype, self.ndim)

    @lazy
    def covariance(self) -> Covariance:
        """The prior's."""
        return self.prior.structure(self.problem.layout, self.problem.idle)

    @lazy
    def solution(self) -> Solution:
        problem = self.problem
        solution = problem.solve(problem.mean, problem.metric(self.covariance))
        require_met(problem, solution)
        return solution

    @lazy
    def members(self) -> Array:
        """Each member of the ensemble that made the prior, corrected to meet the laws."""
        if self.prior.members is None:
            raise InputError("Only a prior from Gaussian.from_samples has members. Use `sample`.")
        given = self._flatten(self.prior.members)
        corrected = self._correct(
            torch.where(self.problem.absent, 0.0, given), self.problem.equations.total[None]
        )
        absent = self.problem.layout.unflatten(self.problem.absent)
        return self.kind.restore(torch.where(absent, self.prior.members, self.problem.restore(corrected)))

    @lazy
    def tangent(self) -> Equations:
        problem = self.problem
        return problem.tangent(self.solution.field, problem.equations)[0]

    @lazy
    def marginal(self) -> Tensor:
        return posterior_variance(self.solution.metric, self.tangent, self.problem.layout)

    @lazy
    def observed(self) -> Equations | None:
        """The equations that count as evidence. Their S is formed whole, so local laws are not among them."""
        laws = [law for law, _ in self.problem.laws if isinstance(law, LinearLaw)]
        counted = [size <= _EVIDENCE for size in self.tangent.sizes]
        for place, law in enumerate(laws):
            counted[place] &= not isinstance(law, DivergenceFree | Fractions)
        return self.tangent.only(counted) if any(counted) else None

    @lazy
    def log_evidence(self) -> Tensor:
        """log N(b; G μ, G Σ Gᵀ + σ_G²) given any fixed values, over the equations that are not redundant."""
        equations, mean = self.observed, self.problem.pinned(self.problem.mean)
        if equations is None:
            return torch.zeros_like(mean[..., 0])
        kept = self._independent
        # A prior that is certain of a total is given the width of its rounding, so that the result is finite.
        size = equations.power(1).apply(mean.abs()) + equations.total.abs()
        gram = restrict(Metric(self.solution.metric.prior).gram(equations), kept)
        floor = (1e-15 * size).detach() ** 2 + 1e-14 * equations.m * gram.diagonal(dim1=-2, dim2=-1) + 1e-300
        lower = torch.linalg.cholesky(gram + floor.diag_embed())
        left = kept * (equations.apply(mean) - equations.total)
        white = torch.linalg.solve_triangular(lower, left[..., None], upper=False)
        return (
            -(white.square().sum((-2, -1)) + log_det(lower) + math.log(2 * math.pi) * kept.double().sum(-1))
            / 2
        )

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        layout, equations = self.problem.layout, self.problem.equations

        def noise(size: int) -> Tensor:
            shape = (count, *layout.batch, size)
            return torch.randn(
                shape, generator=generator, dtype=self._summary_dtype, device=layout.device
            ).double()

        draws = self.problem.mean + self.covariance.draw(noise)
        return self._correct(draws, equations.total + root(equations.noise) * noise(equations.m))

    def pointwise(self, u: Tensor) -> Tensor:
        return log_normal(u - self.solution.field, self.marginal)

    def joint(self, u: Tensor) -> Tensor:
        """Bayes' rule. An exact law's likelihood is 1 / sqrt(det G Gᵀ) on its plane."""
        problem, equations = self.problem, self.problem.equations
        cells = (~problem.absent).double().sum(-1)
        prior = (
            -(self.covariance.energy(u - problem.mean, problem.absent) + cells * math.log(2 * math.pi)) / 2
        )
        left, exact = equations.apply(u) - equations.total, equations.noise == 0
        noisy = torch.where(exact, 0.0, log_normal(left, equations.noise)).sum(-1)
        plane = restrict(equations.gram(torch.ones_like(problem.mean)), self._independent & exact)
        allowed = max(1e-9, tolerance(problem.dtype)) * equations.power(1).apply(u.abs() + problem.mean.abs())
        density = prior + noisy - log_det(torch.linalg.cholesky(plane)) / 2 - self.log_evidence
        return torch.where((exact & (left.abs() > allowed)).any(-1), -math.inf, density)

    @lazy
    def _independent(self) -> Tensor:
        """The equations that do not follow from those before them. A noisy one never does."""
        equations = self.observed or self.tangent
        gram = equations.gram(torch.ones_like(self.problem.mean)).detach()
        scale = Cholesky(gram).scale
        slack = 1e-14 * (equations.m + 8) + (equations.noise > 0).double()
        unit = gram * scale[..., None] * scale[..., None, :] + slack.diag_embed()
        return torch.linalg.cholesky(unit).diagonal(dim1=-2, dim2=-1) > 1e-4

    def _correct(self, fields: Tensor, totals: Tensor) -> Tensor:
        """Corrects a stack of fields in parts, since bounds take memory for each field and column of U."""
        if self.looped and (found := self._correct_in_loop(self.looped, fields, totals)) is not None:
            return found
        problem, metric = self.problem, self.solution.metric
        step = max(
            1, PART // (max(1, fields[0].numel()) * (1 if problem.region is None else self.covariance.rank))
        )
        parts = zip(
            fields.split(step), totals.expand(len(fields), *totals.shape[1:]).split(step), strict=True
        )
        return torch.cat([require_met(problem, problem.solve(part, metric, total)) for part, total in parts])

    def _correct_in_loop(self, law: Integral, fields: Tensor, totals: Tensor) -> Tensor | None:
        layout, dtype = self.problem.layout, self.prior.dtype
        aimed = law.with_total(self.problem.units[0] * totals[..., 0])
        aimed.ndim = layout.ndim
        bounds = [Bounds(*law.representable(dtype)) for law in self.laws if isinstance(law, Bounds)]
        found = shortcut_mean(layout.unflatten(fields), self.prior.own, [aimed, *bounds])
        return None if found is None else found.flatten(-layout.ndim)
