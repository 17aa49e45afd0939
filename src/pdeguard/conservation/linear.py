"""Equation 5: reduce the field to r = G μ - b, solve (G Σ Gᵀ + σ_G²) λ = r, and apply u = μ - Σ Gᵀ λ.

While torch compiles, nothing here branches on data.
"""

import torch
from torch import Tensor

from .arrays import settled
from .covariance import THIN, Covariance, Diagonal, identity
from .equations import Equations
from .iterative import ConjugateGradients

AIM = 1e-14  # the residual at which refinement stops, relative to Σ|wᵢuᵢ|
_FACTORED = 1024  # past so many equations, iteration is faster


class Solver:
    """Solves S λ = r for a positive semi-definite S, whatever the units of each row.

    Redundant rows need a jitter. Solving again for what is left removes its effect.
    """

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, m = matrix, matrix.shape[-1]
        self.diagonal = diagonal = matrix.diagonal(dim1=-2, dim2=-1)
        alive = diagonal > 1e-290
        self.scale = torch.where(alive, torch.where(alive, diagonal, 1.0).rsqrt(), 0.0)
        self.lower = None
        if m > 1:
            unit = matrix * self.scale[..., None] * self.scale[..., None, :]
            lower, failed = torch.linalg.cholesky_ex(unit + (1e-14 * (m + 8) + ~alive).diag_embed().double())
            self.lower = torch.where((failed == 0)[..., None, None], lower, identity(lower))

    def __call__(self, r: Tensor) -> Tensor:
        r = r * self.scale
        if self.lower is not None:
            if self.lower.shape[:-2].numel() == 1:  # one factor for all, which a batched solve would copy
                columns = torch.cholesky_solve(r.reshape(-1, r.shape[-1]).T, self.lower.flatten(0, -2))
                r = columns.T.reshape(r.shape)
            else:
                r = torch.cholesky_solve(r[..., None], self.lower)[..., 0]
        return r * self.scale


class Metric:
    """M = trust · Σ + diag(extra), the covariance along which corrections are made.

    It is the prior's own (trust 1, extra 0) except in problems where that cannot meet the laws sensibly.
    """

    def __init__(self, prior: Covariance, trust: Tensor | None = None, extra: Tensor | None = None) -> None:
        self.prior, self.trust, self.extra = prior, trust, extra

    def mix(self, of_prior: Tensor) -> Tensor:
        """A diagonal of M, from the same diagonal of Σ."""
        kept = of_prior if self.trust is None else self.trust * of_prior
        return kept if self.extra is None else kept + self.extra

    def times(self, x: Tensor) -> Tensor:
        kept = self.prior.times(x) if self.trust is None else self.trust * self.prior.times(x)
        return kept if self.extra is None else kept + self.extra * x

    def gram(self, equations: Equations) -> Tensor:
        """G M Gᵀ + σ_G²."""
        gram = self.prior.gram(equations)
        if self.trust is not None:
            gram = self.trust[..., None] * gram
        if self.extra is not None:
            gram = gram + equations.gram(self.extra)
        return gram + equations.noise.diag_embed()

    def uncorrelated(self, where: Tensor) -> "Metric":
        """Keeps only the diagonal, in the chosen problems."""
        if settled(~where):
            return self
        chosen, marginal = where[..., None], self.prior.diagonal()
        trust = torch.where(chosen, 0.0, marginal.new_ones(()) if self.trust is None else self.trust)
        return Metric(self.prior, trust, self.mix(marginal) - trust * marginal)

    def widened(self, where: Tensor, even: Tensor) -> "Metric":
        """Frees every cell a little, in the chosen problems. `even` is the variance of an even correction."""
        level = (self.prior.diagonal() / even).amax(-1, keepdim=True)
        extra = where[..., None] * torch.where(level > 1e-280, 1e-6 * level, 1.0) * even
        return Metric(self.prior, self.trust, extra if self.extra is None else self.extra + extra)


def choose_metric(mean: Tensor, prior: Covariance, equations: Equations) -> Metric:
    """The prior's covariance, but only its diagonal where the correlations all but rule the totals out.

    That is so when the prior has next to no spread in some total, or when Equation 5 would move the
    field by over 3 standard deviations and 10 times further than the totals need.
    """
    if isinstance(prior, Diagonal):
        return Metric(prior)
    marginal = prior.diagonal()
    thin = prior.independent().sum(-1) <= THIN * marginal.sum(-1)
    if settled(~thin):
        return Metric(prior)
    with torch.no_grad():
        full, apart = Metric(prior).gram(equations), Solver(equations.gram(marginal))
        unit = (full - 1e-9 * apart.matrix) * apart.scale[..., None] * apart.scale[..., None, :]
        blind = torch.linalg.cholesky_ex(unit + 1e-14 * (equations.m + 8) * identity(unit))[1] != 0
        step = prior.times(equations.adjoint(Solver(full)(equations.apply(mean) - equations.total)))
        moved = (step**2 / marginal.clamp(min=1e-300)).sum(-1)
        change = equations.apply(step)
        wild = (moved > 100 * (change * apart(change)).sum(-1)) & (moved > 9 * (marginal > 0).sum(-1))
    return Metric(prior).uncorrelated((blind | wild) & thin)


class Gauge:
    """Judges what is left of the equations, relative to Σ|wᵢuᵢ|."""

    def __init__(self, equations: Equations, start: Tensor, diagonal: Tensor) -> None:
        """`diagonal` is that of G M Gᵀ + σ_G²."""
        self.absolute, self.reach = equations.absolute(), diagonal.detach().clamp(min=0).sqrt()
        self.start = self.absolute.apply(start.detach().abs())
        self.extent = self.absolute.apply(start.new_ones(equations.n))

    def error(self, left: Tensor, u: Tensor, multiplier: Tensor) -> Tensor:
        magnitude = u.detach().abs()
        size = torch.maximum(self.absolute.apply(magnitude), self.absolute.total.abs())
        # Where a law asks for zero, Σ|wᵢuᵢ| vanishes too, and only the terms that cancelled give a scale.
        moved = self.reach * (self.reach * multiplier.abs()).sum(-1, keepdim=True)
        cancelled = self.start + torch.minimum(moved, self.extent * magnitude.amax(-1, keepdim=True))
        return (left.abs() / (size + 1e-8 * cancelled).clamp(min=1e-300)).amax(-1).detach()


def condition(mean: Tensor, metric: Metric, equations: Equations) -> tuple[Tensor, Tensor]:
    """The corrected field, and the relative error with which each problem meets its equations."""
    solve: Solver | ConjugateGradients
    if equations.m > _FACTORED and isinstance(metric.prior, Diagonal) and not torch.compiler.is_compiling():
        solve = ConjugateGradients(equations, metric.mix(metric.prior.variance))
    else:
        solve = Solver(metric.gram(equations))
    gauge = Gauge(equations, mean, solve.diagonal)
    u, left = mean, equations.apply(mean) - equations.total
    multiplier = torch.zeros_like(left)
    for _ in range(2 if torch.compiler.is_compiling() else 6):
        step = solve(left)
        u, multiplier = u - metric.times(equations.adjoint(step)), multiplier + step
        left = equations.apply(u) - equations.total - equations.noise * multiplier
        error = gauge.error(left, u, multiplier)
        if settled(error <= AIM):
            break
    return u, error
