"""The most probable field that meets the equations within a region, under any prior.

A diagonal one needs a single projection. With Σ = diag(v) + U Uᵀ, an outer Newton iteration moves the centre
μ + U z of that projection, and is differentiated as the projection is. Every one of its iterates is feasible.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..laws.equations import Equations
from ..layout import subset
from ..priors.covariance import Diagonal, columns, identity, product
from ..priors.smoothing import Smoothed
from .conditioning import Metric, condition
from .dense import Cholesky
from .newton import FEASIBLE, NEWTON_STEPS, Dual, Projection, line_search
from .region import Face, Region

_STIFF = 100  # shared over own variance, at which Newton's method starts
_STIFFENING, _ROUGH = 20, 1e-3  # its growth from stage to stage, and the tolerance of all but the last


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
    factor = factor if metric.trust is None else metric.trust[..., None] * factor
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
    gradient = outer.gradient(z, y - projection.differentiable(y, dual))
    z = z - outer.newton(dual.face)(gradient - gradient.detach())
    return projection.differentiable(centre + product(factor, z), dual), dual.error


def _best_shift(centre: Tensor, factor: Tensor, projection: Projection) -> Tensor:
    """A small v makes a stiff penalty, which Newton's method reaches best through softer ones."""
    z, variance = centre.new_zeros(*centre.shape[:-1], factor.shape[-1]), projection.variance
    softness = float((factor.square().sum(-1) / variance.clamp(min=1e-300)).mean(-1).amax()) / _STIFF
    while softness > 1:
        softer = Projection(softness * variance, projection.equations, projection.region)
        z, softness = _Outer(centre, factor, softer).minimise(z, _ROUGH), softness / _STIFFENING
    return _Outer(centre, factor, projection).minimise(z, 1e-10)


class _Iterate(NamedTuple):
    z: Tensor
    shift: Tensor  # U z
    dual: Dual
    gap: Tensor  # from the projection to centre + U z
    gradient: Tensor


class _Outer:
    def __init__(self, centre: Tensor, factor: Tensor, projection: Projection) -> None:
        self.centre, self.projection = centre, projection
        self.factor = factor.mT.contiguous().mT  # each pattern in one piece, which halves a product's time
        self.precision = 1 / torch.where(projection.variance > 0, projection.variance, 1.0)

    def gradient(self, z: Tensor, gap: Tensor) -> Tensor:
        return z + product(self.factor.mT, self.precision * gap)

    @torch.no_grad()
    def newton(self, face: Face) -> Cholesky:
        """The Hessian I + Uᵀ diag(v)⁻¹ (I - J) U, where J is the Jacobian of the projection."""
        directions = columns(self.factor, face.point.ndim)
        along = face.tangent(directions)
        seen = self.projection.equations.apply(along)
        through_laws = seen.movedim(0, -2) @ self.projection.solver(face)(seen).movedim(0, -1)
        through_bounds = along.sub_(directions).mul_(self.precision).movedim(0, -2) @ self.factor
        return Cholesky(identity(self.factor) - through_bounds + through_laws)

    def at(self, z: Tensor, shift: Tensor, guess: Tensor | None = None) -> _Iterate:
        dual = self.projection.search(y := self.centre + shift, guess)
        return _Iterate(z, shift, dual, gap := y - dual.face.point, self.gradient(z, gap))

    def advance(self, now: _Iterate, step: Tensor, move: Tensor) -> _Iterate:
        """Down the `step` in z, which is the `move` in the field."""
        equations = self.projection.equations

        def trial(t: Tensor) -> tuple[_Iterate, Tensor]:
            z, shift = now.z.addcmul(t, step, value=-1), now.shift.addcmul(t, move, value=-1)
            moved = self.at(z, shift, now.dual.multiplier if equations.local else None)
            return moved, vecdot(step, moved.gradient)

        def gained(moved: _Iterate, *_: Tensor) -> Tensor:
            def fall(a: Tensor, b: Tensor, weight: Tensor | float) -> Tensor:
                return vecdot((a - b) * weight, a + b) / 2

            noise = fall(now.dual.multiplier, moved.dual.multiplier, equations.noise)
            return fall(now.z, moved.z, 1) + fall(now.gap, moved.gap, self.precision) + noise

        return line_search(trial, vecdot(step, now.gradient), gained)[0]

    def minimise(self, z: Tensor, tolerance: float, steps: int = NEWTON_STEPS) -> Tensor:
        now, rounding = self.at(z, product(self.factor, z)), 1e-14 * self.centre.abs().amax(-1)
        working = now.dual.error < FEASIBLE  # feasibility does not depend on z
        for taken in range(steps):
            # The Hessian is at least I, so the gradient bounds the error of z.
            working = working & (now.gradient.abs().amax(-1) > tolerance * now.z.abs().amax(-1))
            if not working.any():
                break
            if working.numel() >= 16 and working.sum() <= working.numel() / 2:  # the rest go on alone
                rest = _Outer(
                    subset(self.centre, working),
                    subset(self.factor.mT, working, 2).mT,
                    self.projection.among(working),
                )
                return now.z.index_put((working,), rest.minimise(now.z[working], tolerance, steps - taken))
            step = self.newton(now.dual.face)(now.gradient) * working[..., None]
            # In terms of the field, since a stiff gradient has too much rounding to tell.
            move = product(self.factor, step)
            size, reach = move.abs().amax(-1), now.shift.abs().amax(-1)
            if not (working := size > tolerance * reach + rounding).any():
                break
            before, now = now, self.advance(now, step * working[..., None], move * working[..., None])
            if (small := size < 1e-6 * reach).any():
                working = working & ~(small & _same(before.dual.face, now.dual.face))
        return now.z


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
        if not (moving & (dual.error < FEASIBLE)).any():
            break
        ahead = u + momentum * (u - before)
    return u, dual.error
