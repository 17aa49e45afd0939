"""The most probable field that meets the equations within a region.

For a diagonal covariance it is nearest(μ - v Gᵀλ), with λ found by Newton's method in the m-dimensional
dual. With Σ = diag(v) + U Uᵀ, a second Newton iteration moves the centre μ + U z of that projection.
Every iterate of the outer one is feasible.

The iterations keep no graph. On the final face the problem is linear, so one more Newton step, taken with
gradients, gives the derivatives of the implicit function theorem.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .arrays import carry_gradient, loopable, needs_gradient
from .compiled.loops import MOST_SUMS, solved
from .covariance import Diagonal, columns, identity, product
from .equations import Equations
from .layout import pick
from .linear import AIM, Gauge, Metric, Solver, condition
from .region import Bounds, Face, Region
from .smoothing import Smoothed

State = TypeVar("State")
_NEWTON_STEPS = 200


class Dual(NamedTuple):
    y: Tensor  # μ - v Gᵀλ
    multiplier: Tensor  # λ
    face: Face
    left: Tensor  # G u - b - σ_G² λ, the gradient of the dual
    error: Tensor


def confine(mean: Tensor, metric: Metric, equations: Equations, region: Region) -> tuple[Tensor, Tensor]:
    """The corrected field, and the relative error with which each problem meets its equations."""
    prior = metric.prior
    if isinstance(prior, Diagonal):
        return Projection(metric.mix(prior.variance), equations, region)(mean)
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


class Projection:
    """The nearest feasible field under the covariance diag(v)."""

    def __init__(self, variance: Tensor, equations: Equations, region: Region) -> None:
        self.variance, self.equations, self.region = variance, equations, region

    def __call__(self, centre: Tensor) -> tuple[Tensor, Tensor]:
        dual = self.search(centre)
        return self.differentiable(centre, dual), dual.error

    def among(self, chosen: Tensor) -> "Projection":
        return Projection(
            pick(self.variance, chosen), self.equations.among(chosen), self.region.among(chosen)
        )

    def curvature(self, face: Face) -> Tensor:
        """G P diag(v) Gᵀ + σ_G², for the Jacobian P of the face."""
        equations = self.equations.with_rank(face.point.ndim)
        if face.pools is None:
            gram = equations.gram(self.variance * face.free)
        else:
            gram = equations.sandwich(lambda rows: face.tangent(self.variance * rows))
        return gram + equations.noise.diag_embed()

    @torch.no_grad()
    def search(self, centre: Tensor, start: Tensor | None = None) -> Dual:
        equations, v = self.equations, self.variance
        unbounded = equations.gram(v) + equations.noise.diag_embed()
        gauge = Gauge(equations, centre, unbounded.diagonal(dim1=-2, dim2=-1))
        rounding = 1e-15 * centre.abs()

        def at(y: Tensor, multiplier: Tensor) -> Dual:
            y = torch.where(y.abs() < rounding, 0.0, y)
            face = self.region.nearest(y, v)
            left = equations.apply(face.point) - equations.total - equations.noise * multiplier
            return Dual(y, multiplier, face, left, gauge.error(left, face.point, multiplier))

        def advance(dual: Dual, step: Tensor) -> Dual:
            shift = v * equations.adjoint(step)

            def trial(t: Tensor) -> tuple[Dual, Tensor]:
                moved = at(dual.y - t * shift, dual.multiplier + t * step)
                return moved, (step * moved.left).sum(-1) * (moved.error > 1e-9)

            return _line_search(trial, (step * dual.left).sum(-1))

        if loop := self.by_loop(centre):  # the search has then only to check it
            start = torch.from_numpy(loop.multipliers).reshape(*loop.batch, -1)
        start = torch.zeros_like(equations.total) if start is None else start
        dual = at(centre - v * equations.adjoint(start), start)
        stalls = torch.zeros_like(dual.error)
        for _ in range(_NEWTON_STEPS):
            working = (dual.error > AIM) & (stalls < 3)
            if not working.any():
                break
            curvature = self.curvature(dual.face)
            flat = curvature.diagonal(dim1=-2, dim2=-1) == 0  # every cell of the law is held at a bound
            step = Solver(curvature + 1e-12 * unbounded * flat.diag_embed())(dual.left)
            before, dual = dual, advance(dual, step * working[..., None])
            unmoved = ((dual.left - before.left).abs() <= 1e-9 * before.left.abs()) | (dual.left == 0)
            at_rounding = (dual.error < 1e-6) & (dual.error > 0.99 * before.error)
            stalls = torch.where(unmoved.all(-1) | at_rounding, stalls + 1, 0.0)
        rough = (dual.error > AIM) & (dual.error < 1e-6)
        if dual.face.pools is None or not rough.any():
            return dual
        # A pool's value can be the average of far larger numbers, so the last step is taken from that value.
        step = Solver(self.curvature(dual.face))(dual.left) * rough[..., None]
        last = at(dual.face.point - dual.face.tangent(v * equations.adjoint(step)), dual.multiplier + step)
        return last._replace(y=dual.y, face=Face(last.face.point, dual.face.free, dual.face.pools))

    def by_loop(self, centre: Tensor, factor: Tensor | None = None) -> Any:
        """The compiled loop once it has run, or None where it does not apply."""
        equations, region = self.equations, self.region
        if region.chains is not None or equations.m > MOST_SUMS or not loopable(centre):
            return None
        sums = equations.rows(), equations.total.unbind(-1), equations.noise.sqrt().unbind(-1)
        inputs = [centre, self.variance, *chain.from_iterable(zip(*sums, strict=True))]
        return solved(inputs, Bounds(region.lower, region.upper), 1, factor=factor)

    def needs_gradient(self, *others: Tensor) -> bool:
        if not torch.is_grad_enabled():
            return False
        equations, region = self.equations, self.region
        given = self.variance, equations.total, equations.noise, region.lower, region.upper
        return needs_gradient(*others, *given, *(part.tensor for part in equations.parts))

    def differentiable(self, centre: Tensor, dual: Dual) -> Tensor:
        """The field of `dual`, with its dependence on the centre, the variance and the laws."""
        if not self.needs_gradient(centre):
            return dual.face.point
        equations, v = self.equations, self.variance
        multiplier = torch.where(dual.error[..., None] < 1e-2, dual.multiplier, 0.0)
        face = self.region.nearest(carry_gradient(dual.y, centre - v * equations.adjoint(multiplier)), v)
        left = equations.apply(face.point) - equations.total - equations.noise * multiplier
        step = Solver(self.curvature(face).detach())(left - left.detach())
        return carry_gradient(dual.face.point, face.point - face.tangent(v * equations.adjoint(step)))


def _correlated(centre: Tensor, factor: Tensor, project: Projection) -> tuple[Tensor, Tensor]:
    """Minimises ½|z|² + ½ (distance from centre + U z to the feasible set)², which is strongly convex."""
    loop, wanted = project.by_loop(centre, factor), project.needs_gradient(centre, factor)
    if loop and not wanted:
        return loop.result(), torch.zeros_like(centre[..., 0])
    with torch.no_grad():
        z = (
            torch.from_numpy(loop.shifts).reshape(*loop.batch, -1)
            if loop
            else _best_shift(centre, factor, project)
        )
        dual = project.search(centre + product(factor, z))
    if not wanted:
        return dual.face.point, dual.error
    outer = _Outer(centre, factor, project)
    y = centre + product(factor, z)
    gradient = outer.gradient(z, y, project.differentiable(y, dual))
    z = z - outer.newton(dual.face)(gradient - gradient.detach())
    return project.differentiable(centre + product(factor, z), dual), dual.error


def _best_shift(centre: Tensor, factor: Tensor, project: Projection) -> Tensor:
    """A small v makes a stiff penalty, which Newton's method reaches best through softer ones."""
    z, variance = centre.new_zeros(*centre.shape[:-1], factor.shape[-1]), project.variance
    softness = float((factor.square().sum(-1) / variance.clamp(min=1e-300)).mean(-1).amax()) / 100
    while softness > 1:
        softer = Projection(softness * variance, project.equations, project.region)
        z, softness = _Outer(centre, factor, softer).minimise(z, 1e-3), softness / 20
    return _Outer(centre, factor, project).minimise(z, 1e-10)


class _Outer:
    def __init__(self, centre: Tensor, factor: Tensor, project: Projection) -> None:
        self.centre, self.factor, self.project = centre, factor, project
        self.scaled = factor / torch.where(project.variance > 0, project.variance, 1.0)[..., None]

    def gradient(self, z: Tensor, y: Tensor, u: Tensor) -> Tensor:
        return z + product(self.scaled.mT, y - u)

    @torch.no_grad()
    def newton(self, face: Face) -> Solver:
        """The Hessian I + Uᵀ diag(v)⁻¹ (I - J) U, where J is the Jacobian of the projection."""
        directions = columns(self.factor, face.point.ndim)
        along = face.tangent(directions)
        seen = self.project.equations.apply(along)
        through_laws = torch.einsum("i...m,j...m->...ij", seen, Solver(self.project.curvature(face))(seen))
        through_bounds = self.scaled.mT @ (directions - along).movedim(0, -1)
        return Solver(identity(self.factor) + through_bounds + through_laws)

    def minimise(self, z: Tensor, tolerance: float, steps: int = _NEWTON_STEPS) -> Tensor:
        def at(z: Tensor) -> tuple[Tensor, Dual, Tensor]:
            y = self.centre + product(self.factor, z)
            dual = self.project.search(y)
            return z, dual, self.gradient(z, y, dual.face.point)

        def advance(z: Tensor, step: Tensor, slope: Tensor) -> tuple[Tensor, Dual, Tensor]:
            def trial(t: Tensor) -> tuple[tuple[Tensor, Dual, Tensor], Tensor]:
                moved = at(z - t * step)
                return moved, (step * moved[2]).sum(-1)

            return _line_search(trial, slope)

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
                    pick(self.centre, working), pick(self.factor, working, 2), self.project.among(working)
                )
                return z.index_put((working,), rest.minimise(z[working], tolerance, steps - taken))
            step, before = step * working[..., None], dual.face
            z, dual, gradient = advance(z, step, (step * gradient).sum(-1))
            working = working & ~(_same(before, dual.face) & (size < 1e-6 * reach))
        return z


def _same(a: Face, b: Face) -> Tensor:
    same = a.free == b.free
    return (same if a.pools is None or b.pools is None else same & (a.pools[0] == b.pools[0])).all(-1)


def _descend(centre: Tensor, prior: Smoothed, project: Projection) -> tuple[Tensor, Tensor]:
    """Accelerated projected gradients, whose rate under a smoothed prior does not depend on n."""
    rate = prior.condition_number().sqrt()
    momentum = (rate - 1) / (rate + 1)
    u = ahead = centre
    multiplier = None
    for _ in range(int(30 * rate.max()) + 1):
        target = ahead - prior.descent(ahead - centre)
        dual = project.search(target, multiplier)
        u, before, multiplier = project.differentiable(target, dual), u, dual.multiplier
        moving = (u - ahead).abs().amax(-1) > 1e-13 * u.abs().amax(-1)
        if not (moving & (dual.error < 1e-2)).any():
            break
        ahead = u + momentum * (u - before)
    return u, dual.error


def _line_search(trial: Callable[[Tensor], tuple[State, Tensor]], slope: Tensor) -> State:
    """A step t ≤ 1 for each problem that makes progress and stops short of the optimum along the line.

    `trial(t)` gives the state there and the rate of improvement, which falls from `slope` at t = 0.
    """
    t, low = torch.ones_like(slope), torch.zeros_like(slope)
    high, low_rate, high_rate = t, slope, slope
    for attempt in range(70):
        state, rate = trial(t[..., None])
        past = rate < -1e-12 * slope
        done = (~past & ((rate <= 0.9 * slope) | (t == 1))) | (slope <= 0)
        if done.all():
            break
        low, low_rate = torch.where(past, low, t), torch.where(past, low_rate, rate)
        high, high_rate = torch.where(past, t, high), torch.where(past, rate, high_rate)
        aim = torch.minimum(-high_rate, 0.3 * slope)
        secant = low + (high - low) * (low_rate - aim) / (low_rate - high_rate)
        halved = torch.where(low > 0, (low * high).sqrt(), high / 2.0**attempt)
        t = torch.where(done, t, halved if attempt % 2 or attempt > 8 else secant)
    return state
