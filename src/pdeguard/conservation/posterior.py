"""What is believed about a field, given the laws. All but the mean is computed when first asked for."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from pdeguard.errors import InputError

from .arrays import Array, Kind, as_real
from .covariance import Covariance, log_det, log_normal, restrict, root
from .equations import Equations
from .fused import fused_mean, fused_variance
from .laws import Integral, Law, LinearLaw
from .layout import align
from .linear import Metric, Solver, choose_metric
from .priors import Gaussian
from .problem import Problem, Solution, tolerance
from .refusal import require_met
from .region import Bounds

__all__ = ["Posterior"]

Value = TypeVar("Value")
_PART = 1 << 20  # values


def lazy(compute: Callable[[Any], Value]) -> cached_property[Value]:
    """A cached property that tracks gradients if the update did, in whatever mode it is first read."""

    @wraps(compute)
    def as_when_made(posterior: "Posterior") -> Value:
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
        """The variance of each cell. It ignores bounds, and linearises invariants at the mean."""
        return self.kind.restore(self._variance.to(self.field.dtype, copy=True))

    @lazy
    def std(self) -> Array:
        return self.kind.restore(root(self._variance).to(self.field.dtype))

    @lazy
    def residuals(self) -> tuple[Array, ...]:
        """Value less total of the returned mean, for each equality law, in the shape of its totals."""
        shape, found = self.problem.layout.shape, []
        for (law, span), residual in zip(self.problem.equalities(), self._residuals, strict=True):
            found.append(
                residual.reshape((*shape[:-span], *(law.row_shape if isinstance(law, LinearLaw) else ())))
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
        """`count` draws along a new first axis. Each is a draw of the prior, corrected to meet the laws."""
        if not isinstance(count, numbers.Integral) or count < 1:
            raise InputError(f"The number of samples must be a whole number from 1 up, but is {count!r}.")
        generator = None if seed is None else torch.Generator(self.field.device).manual_seed(int(seed))
        return self.kind.restore(self.problem.restore(self.draw(int(count), generator)))

    def log_density(self, value: Array) -> Array:
        """The log-density of each cell of `value` on its own."""
        return self._export(self._unless_absent(self.pointwise(self._flatten(value))))

    def joint_log_density(self, value: Array) -> Array:
        """The log-density of whole fields, on the plane of the exact laws. It is -inf off that plane."""
        if self.problem.region is not None or self.problem.invariants:
            raise InputError("A joint density needs linear laws alone. Use the per-point `log_density`.")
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
    """`field` is given where a compiled loop has found the mean. It draws samples for `looped` laws too."""

    def __init__(self, prior: Gaussian, laws: Sequence[Law], ndim: int, field: Tensor | None = None) -> None:
        super().__init__()
        self.prior, self.laws, self.ndim, self.kind = prior, laws, ndim, prior.kind
        self.field = self.problem.restore(self.solution.field) if field is None else field
        diagonal = field is not None and prior.is_diagonal
        self.looped = [law for law in laws if isinstance(law, LinearLaw)] if diagonal else []

    @lazy
    def _variance(self) -> Tensor:
        if len(self.looped) != 1 or not isinstance(law := self.looped[0], Integral):
            return super()._variance
        return fused_variance(self.field, self.prior.own, law)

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
        metric = choose_metric(
            problem.mean, self.covariance, problem.tangent(problem.mean, problem.equations)[0]
        )
        solution = problem.solve(problem.mean, metric)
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
        kept = torch.where(self.problem.absent, given, corrected)
        return self._export(kept)

    @lazy
    def tangent(self) -> Equations:
        return self.problem.tangent(self.solution.field, self.problem.equations)[0]

    @lazy
    def marginal(self) -> Tensor:
        """The diagonal of (I - K G) Σ (I - K G)ᵀ + K σ_G² Kᵀ: Equation 5, if K is the prior's own gain."""
        equations, metric = self.tangent, self.solution.metric
        rows = equations.rows()
        reach = self.covariance.times(rows)
        solve = Solver(metric.gram(equations))
        if metric.extra is None:
            gain = solve(reach.movedim((-1, 0), (0, -1))).movedim((0, -1), (-1, 0))
            return (self.covariance.diagonal() - (gain * reach).sum(0)).clamp(min=0)
        gain = solve(metric.times(rows).movedim((-1, 0), (0, -1))).movedim((0, -1), (-1, 0))
        spread = torch.einsum("...ij,j...n->i...n", Metric(self.covariance).gram(equations), gain)
        return (self.covariance.diagonal() - (gain * (2 * reach - spread)).sum(0)).clamp(min=0)

    @lazy
    def log_evidence(self) -> Tensor:
        """log N(b; G μ, G Σ Gᵀ + σ_G²), over the equations that are not redundant."""
        equations, mean = self.tangent, self.problem.mean
        kept = self._independent
        # A prior that is certain of a total is given the width of its rounding, so that the result is finite.
        size = equations.absolute().apply(mean.abs()) + equations.total.abs()
        gram = restrict(Metric(self.covariance).gram(equations), kept)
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
        allowed = max(1e-9, tolerance(problem.dtype)) * equations.absolute().apply(
            u.abs() + problem.mean.abs()
        )
        density = prior + noisy - log_det(torch.linalg.cholesky(plane)) / 2 - self.log_evidence
        return torch.where((exact & (left.abs() > allowed)).any(-1), -math.inf, density)

    @lazy
    def _independent(self) -> Tensor:
        """The equations that do not follow from those before them. A noisy one never does."""
        gram = self.tangent.gram(torch.ones_like(self.problem.mean)).detach()
        scale = Solver(gram).scale
        slack = 1e-14 * (self.tangent.m + 8) + (self.tangent.noise > 0).double()
        unit = gram * scale[..., None] * scale[..., None, :] + slack.diag_embed()
        return torch.linalg.cholesky(unit).diagonal(dim1=-2, dim2=-1) > 1e-4

    def _correct(self, fields: Tensor, totals: Tensor) -> Tensor:
        """Corrects a stack of fields in parts, since bounds take memory for each field and column of U."""
        if self.looped and (found := self._correct_in_loop(fields, totals)) is not None:
            return found
        problem, metric = self.problem, self.solution.metric
        step = max(1, _PART // (fields[0].numel() * (1 if problem.region is None else self.covariance.rank)))
        parts = zip(
            fields.split(step), totals.expand(len(fields), *totals.shape[1:]).split(step), strict=True
        )
        return torch.cat([require_met(problem, problem.solve(part, metric, total)) for part, total in parts])

    def _correct_in_loop(self, fields: Tensor, totals: Tensor) -> Tensor | None:
        layout, dtype = self.problem.layout, self.prior.dtype
        laws: list[Law] = [Bounds(*law.representable(dtype)) for law in self.laws if isinstance(law, Bounds)]
        for law, total in zip(self.looped, totals.split(self.problem.equations.sizes, -1), strict=True):
            laws.append(aimed := law.with_total(total))
            if isinstance(aimed, Integral):
                aimed.total, aimed.ndim = total[..., 0], layout.ndim
        found = fused_mean(layout.unflatten(fields), self.prior.own, laws)
        return None if found is None else found.flatten(-layout.ndim)
