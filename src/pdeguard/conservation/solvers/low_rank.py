"""The most probable field that meets the equations within a region, under any prior.

A diagonal one needs a single projection. With Σ = diag(v) + U Uᵀ, an outer Newton iteration moves the centre
μ + U z of that projection, and is differentiated as the projection is. Every one of its iterates is feasible.
"""

import torch
from torch import Tensor

from ..laws.equations import Equations
from ..layout import subset
from ..priors.covariance import Diagonal, columns, identity, product
from ..priors.smoothing import Smoothed
from .conditioning import Metric, condition
from .dense import Cholesky
from .newton import NEWTON_STEPS, Dual, Projection, line_search
from .region import Face, Region

_STIFF, _STIFFENING = (
    100,
    20,
)  # shared over own variance at which Newton's method starts, and its growth by stages


def confine(mean: Tensor, metric: Metric, equations: Equations, region: Region) -> tuple[Tensor, Tensor]:
    """The corrected field, and the relative error with which each problem meets its equations."""
    prior = metric.prior
    if isinstance(prior, Diagonal) or (metric.trust is not None and not metric.trust.any()):
        return Projection(metric.mix(prior.diagonal()), equations, region)(mean)
    # Measured from the unbounded optimum, the objective is the same but for a constant.
    centre = condition(mean, metric, equations)[0]
    equations = equations.aiming_at(
        torch.where(equations.noise > 0, equations.apply(centre), equations.total)
    )
    if isinstance(prior, Smoothed):
        return _descend(centre, prior, Projection(metric.mix(prior.step_variance()), equations, region))
    variance, factor = prior.split()
    if metric.trust is not None:
        factor = metric.trust[..., None] * factor
    return _correlated(centre, factor, Projection(metric.mix(variance), equations, region))


def _correlated(centre: Tensor, factor: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
    """Minimises ½|z|² + ½ (distance from centre + U z to the feasible set)², which is strongly convex."""
    with torch.no_grad():
        z = _best_shift(centre, factor, projection)
        dual = projection.search(centre + product(factor, z))
    if not projection.needs_gradient(centre, factor):
        return dual.face.point, dual.error
    outer = _Outer(centre, factor, projection)
    y = centre + product(factor, z)
    gradient = outer.gradient(z, y, projection.differentiable(y, dual))
    z = z - outer.newton(dual.face)(gradient - gradient.detach())
    return projection.differentiable(centre + product(factor, z), dual), dual.error


def _best_shift(centre: Tensor, factor: Tensor, projection: Projection) -> Tensor:
    """A small v makes a stiff penalty, which Newton's method reaches best through softer ones."""
    z, variance = centre.new_zeros(*centre.shape[:-1], factor.shape[-1]), projection.variance
    softness = float((factor.square().sum(-1) / variance.clamp(min=1e-300)).mean(-1).amax()) / _STIFF
    while softness > 1:
        softer = Projection(softness * variance, projection.equations, projection.region)
        z, softness = _Outer(centre, factor, softer).minimise(z, 1e-3), softness / _STIFFENING
    return _Outer(centre, factor, projection).minimise(z, 1e-10)


class _Outer:
    def __init__(self, centre: Tensor, factor: Tensor, projection: Projection) -> None:
        self.centre, self.factor, self.projection = centre, factor, projection
        self.scaled = factor / torch.where(projection.variance > 0, projection.variance, 1.0)[..., None]

    def gradient(self, z: Tensor, y: Tensor, u: Tensor) -> Tensor:
        return z + product(self.scaled.mT, y - u)

    @torch.no_grad()
    def newton(self, face: Face) -> Cholesky:
        """The Hessian I + Uᵀ diag(v)⁻¹ (I - J) U, where J is the Jacobian of the projection."""
        directions = columns(self.factor, face.point.ndim)
        along = face.tangent(directions)
        seen = self.projection.equations.apply(along)
        through_laws = torch.einsum("i...m,j...m->...ij", seen, self.projection.solver(face)(seen))
        through_bounds = self.scaled.mT @ (directions - along).movedim(0, -1)
        return Cholesky(identity(self.factor) + through_bounds + through_laws)

    def minimise(self, z: Tensor, tolerance: float, steps: int = NEWTON_STEPS) -> Tensor:
        def at(z: Tensor, guess: Tensor | None = None) -> tuple[Tensor, Dual, Tensor]:
            y = self.centre + product(self.factor, z)
            dual = self.projection.search(y, guess)
            return z, dual, self.gradient(z, y, dual.face.point)

        def advance(z: Tensor, step: Tensor, slope: Tensor) -> tuple[Tensor, Dual, Tensor]:
            def trial(t: Tensor) -> tuple[tuple[Tensor, Dual, Tensor], Tensor]:
                moved = at(z - t * step, dual.multiplier if self.projection.equations.local else None)
                return moved, (step * moved[2]).sum(-1)

            return line_search(trial, slope)[0]

        z, dual, gradient = at(z)
        working = dual.error < 1e-2  # feasibility does not depend on z
        for taken in range(steps):
            step = self.newton(dual.face)(gradient)
            # In terms of the field, since z itself is only known to the rounding of a stiff gradient.
            size = product(self.factor, step).abs().amax(-1)
            reach = product(self.factor, z).abs().amax(-1)
            working = working & (size > tolerance * reach + 1e-14 * self.centre.abs().amax(-1))
            if not working.any():
                break
            if working.numel() >= 16 and working.sum() <= working.numel() / 2:  # the rest go on alone
                rest = _Outer(
                    subset(self.centre, working),
                    subset(self.factor, working, 2),
                    self.projection.among(working),
                )
                return z.index_put((working,), rest.minimise(z[working], tolerance, steps - taken))
            step, before = step * working[..., None], dual.face
            z, dual, gradient = advance(z, step, (step * gradient).sum(-1))
            working = working & ~(_same(before, dual.face) & (size < 1e-6 * reach))
        return z


def _same(a: Face, b: Face) -> Tensor:
    same = a.free == b.free
    return (same if a.pools is None or b.pools is None else same & (a.pools[0] == b.pools[0])).all(-1)


def _descend(centre: Tensor, prior: Smoothed, projection: Projection) -> tuple[Tensor, Tensor]:
    """Accelerated projected gradients, whose rate under a smoothed prior does not depend on n."""
    rate = prior.condition_number().sqrt()
    momentum = (rate - 1) / (rate + 1)
    u = ahead = centre
    multiplier = None
    for _ in range(int(30 * rate.max()) + 1):
        target = ahead - prior.descent(ahead - centre)
        dual = projection.search(target, multiplier)
        u, before, multiplier = projection.differentiable(target, dual), u, dual.multiplier
        moving = (u - ahead).abs().amax(-1) > 1e-13 * u.abs().amax(-1)
        if not (moving & (dual.error < 1e-2)).any():
            break
        ahead = u + momentum * (u - before)
    return u, dual.error
