"""Equation 5: reduce the field to r = G μ - b, solve (G Σ Gᵀ + σ_G²) λ = r, and apply u = μ - Σ Gᵀ λ."""

from functools import cached_property

import torch
from torch import Tensor

from ..arrays import is_differentiated, settled
from ..laws.equations import Equations, join
from ..priors.covariance import THIN, Covariance, Dense, Diagonal, LowRank, identity
from .dense import Cholesky, Solver, reciprocal
from .system import DENSE, System, kept_solver

_PASSED_ON = 1e-2  # of the cells' level, which at the tolerance is about 20 roundings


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

    def split(self) -> tuple[Tensor, Tensor | None]:
        """v and U with M = diag(v) + U Uᵀ, for a diagonal or low-rank prior. U is None if it is zero."""
        variance = self.mix(self.prior.independent())
        if not isinstance(self.prior, LowRank) or (self.trust is not None and not self.trust.any()):
            return variance, None
        factor = self.prior.factor
        return variance, factor if self.trust is None else self.trust[..., None] * factor

    def solver(self, equations: Equations) -> Solver:
        """For G M Gᵀ + σ_G²."""
        if equations.local and isinstance(self.prior, Diagonal | LowRank) and self.prior.rank < equations.m:
            return kept_solver(equations, *self.split())
        if not equations.local or equations.m <= max(DENSE, self.prior.rank) or isinstance(self.prior, Dense):
            return Cholesky(self.gram(equations))
        return System(equations, self.mix(self.prior.diagonal())).solver(times=self.times)

    def uncorrelated(self, where: Tensor) -> "Metric":
        """Keeps only the diagonal, in the chosen problems."""
        if settled(~where):
            return self
        chosen, marginal = where[..., None], self.prior.diagonal()
        trust = torch.where(chosen, 0.0, marginal.new_ones(()) if self.trust is None else self.trust)
        return Metric(self.prior, trust, self.mix(marginal) - trust * marginal)

    def widened(self, where: Tensor, even: Tensor) -> "Metric":
        """Adds a little of `even`, the variance of an even correction, in the chosen problems."""
        level = (self.prior.diagonal() / torch.where(even > 0, even, 1.0)).amax(-1, keepdim=True)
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
    bare = prior.independent().sum(-1) <= 1e-9 * marginal.sum(-1)
    blind = bare & (
        (equations.noise == 0).sum(-1) > prior.rank
    )  # k patterns have a spread in k totals at most
    if equations.local and blind.all():
        return Metric(prior).uncorrelated(blind)
    with torch.no_grad():
        full: Solver
        apart: Solver
        if equations.m <= DENSE or isinstance(prior, Dense) or not equations.local:
            full, apart = Cholesky(Metric(prior).gram(equations)), Cholesky(equations.gram(marginal))
            unit = (full.matrix - 1e-9 * apart.matrix) * apart.scale[..., None] * apart.scale[..., None, :]
            blind = torch.linalg.cholesky_ex(unit + 1e-14 * (equations.m + 8) * identity(unit))[1] != 0
        else:
            full, apart = Metric(prior).solver(equations), Metric(Diagonal(marginal)).solver(equations)
        step = prior.times(equations.adjoint(full(equations.apply(mean) - equations.total)))
        moved = (step**2 / marginal.clamp(min=1e-300)).sum(-1)
        change = equations.apply(step)
        wild = (moved > 100 * (change * apart(change)).sum(-1)) & (moved > 9 * (marginal > 0).sum(-1))
    return Metric(prior).uncorrelated((blind | wild) & thin)


class Gauge:
    """Judges what is left of the equations, relative to Σ|wᵢuᵢ|.

    A row of few cells may have next to nothing in them, and still share the rounding of the rows around it.
    So it is also allowed their mean level. Their rounding passes on to any other law that reads their cells.
    """

    def __init__(self, equations: Equations, start: Tensor, diagonal: Tensor | None) -> None:
        """`diagonal` is that of G M Gᵀ + σ_G², where that matrix is at hand."""
        self.equations, self.start, self.diagonal = equations, start, diagonal
        self.wanted = equations.total.detach().abs()
        self.aim = 2e-13 if equations.local else 1e-14  # where refinement stops

    @torch.no_grad()
    def error(self, left: Tensor, u: Tensor, multiplier: Tensor) -> Tensor:
        equations, left = self.equations, left.detach().abs()
        if not equations.local and settled((bound := (left / self.wanted).amax(-1)) <= self.aim):
            return bound
        (absolute, before, floor, extent, reach), magnitude = self._constants, u.detach().abs()
        size = torch.maximum(absolute.apply(magnitude), self.wanted)
        # Where a law asks for zero, Σ|wᵢuᵢ| vanishes too, and only the terms that cancelled give a scale.
        moved = extent * magnitude.amax(-1, keepdim=True)
        if reach is not None:
            moved = torch.minimum(moved, reach * (reach * multiplier.abs()).sum(-1, keepdim=True))
        if any(part.shares_rounding for part in equations.parts):
            size = size + self._surroundings(size + before)
        return (left / (size + floor).add_(moved, alpha=1e-8)).amax(-1).detach()

    def _surroundings(self, size: Tensor) -> Tensor:
        parts, (absolute, _, _, extent, _) = self.equations.parts, self._constants
        shared = join(*[part.surroundings(x) for part, x in zip(parts, absolute.split(size), strict=True)])
        if all(part.shares_rounding for part in parts):
            return shared
        level = absolute.adjoint(shared) * reciprocal(absolute.adjoint(extent * (shared > 0)))
        return shared.add(absolute.apply(level), alpha=_PASSED_ON)

    @cached_property
    def _constants(self) -> tuple[Equations, Tensor, Tensor, Tensor, Tensor | None]:
        """|G|, |G| |μ| and its rounding, |G| 1, and the standard deviation of each row."""
        absolute, start = self.equations.power(1), self.start.detach()
        before, extent = (absolute.apply(x).detach() for x in (start.abs(), start.new_ones(absolute.n)))
        reach = None if self.diagonal is None else self.diagonal.detach().clamp(min=0).sqrt()
        return absolute, before, before.mul(1e-8).add_(1e-300), extent, reach


def condition(mean: Tensor, metric: Metric, equations: Equations) -> tuple[Tensor, Tensor]:
    """The corrected field, and the relative error with which each problem meets its equations."""
    solve = metric.solver(equations)
    gauge = Gauge(equations, mean, solve.diagonal if isinstance(solve, Cholesky) else None)
    u, left = mean, equations.apply(mean) - equations.total
    multiplier, error = torch.zeros_like(left), torch.full_like(left[..., 0], torch.inf)
    for taken in range(6):
        step = solve(left)
        u, multiplier = u - metric.times(equations.adjoint(step)), multiplier + step
        left = equations.residual(u, multiplier)
        error, before = gauge.error(left, u, multiplier), error
        # A solver that takes S for a constant misses its derivative, and a second step makes that good.
        if taken == 0 and equations.local and is_differentiated(u):
            continue
        if settled((error <= gauge.aim) | (error > before / 2) if equations.local else error <= gauge.aim):
            break
    return u, error
