"""The nearest field that meets the equations within a region, under a diagonal covariance.

It is nearest(μ - v Gᵀλ), with λ found by Newton's method in the m-dimensional dual. The iteration keeps no
graph. On the final face the problem is linear, so one more Newton step, taken with gradients, gives the
derivatives of the implicit function theorem.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .arrays import carry_gradient, loopable, needs_gradient
from .compiled.runs import MOST_SUMS, Inputs, Run, solved
from .equations import Equations
from .layout import subset
from .linear import AIM, Gauge, Solver
from .region import Bounds, Face, Region

State = TypeVar("State")
NEWTON_STEPS = 200
_SPELT_OUT = 1 << 22  # values, past which a law with many rows is better kept in its own structure


class Dual(NamedTuple):
    y: Tensor  # μ - v Gᵀλ
    multiplier: Tensor  # λ
    face: Face
    left: Tensor  # G u - b - σ_G² λ, the gradient of the dual
    error: Tensor


class Projection:
    """The nearest feasible field under the covariance diag(v)."""

    def __init__(self, variance: Tensor, equations: Equations, region: Region) -> None:
        self.variance, self.equations, self.region = variance, equations, region

    def __call__(self, centre: Tensor) -> tuple[Tensor, Tensor]:
        dual = self.search(centre)
        return self.differentiable(centre, dual), dual.error

    def among(self, chosen: Tensor) -> "Projection":
        return Projection(
            subset(self.variance, chosen), self.equations.among(chosen), self.region.among(chosen)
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
    def search(self, centre: Tensor, guess: Tensor | None = None) -> Dual:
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

            return line_search(trial, (step * dual.left).sum(-1))

        if run := self.compiled(centre):  # the search has then only to check it
            start = run.by_problem(run.multipliers)
        else:
            start = torch.zeros_like(equations.total) if guess is None else guess
        dual = at(centre - v * equations.adjoint(start), start)
        stalls = torch.zeros_like(dual.error)
        for _ in range(NEWTON_STEPS):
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

    def compiled(self, centre: Tensor, factor: Tensor | None = None) -> Run | None:
        """The finished run of a compiled loop, where one applies."""
        equations, region = self.equations, self.region
        if region.chains is not None or equations.m > MOST_SUMS or not loopable(centre):
            return None
        if equations.m > len(equations.parts) and equations.m * centre.numel() > _SPELT_OUT:
            return None
        sums = equations.rows().unbind(), equations.total.unbind(-1), equations.noise.sqrt().unbind(-1)
        return solved(Inputs(centre, self.variance, factor, *sums), Bounds(region.lower, region.upper), 1)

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


def line_search(trial: Callable[[Tensor], tuple[State, Tensor]], slope: Tensor) -> State:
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
