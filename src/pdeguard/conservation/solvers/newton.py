"""The nearest field that meets the equations within a region, under a diagonal covariance diag(v).

It is u(λ) = nearest(μ - v Gᵀλ), at the λ that maximises the concave dual. The dual's gradient is
G u(λ) - b - σ_G² λ and its curvature G P diag(v) Gᵀ + σ_G², where P is the Jacobian of `nearest`. Newton's
method finds λ and keeps no graph. On the final face the problem is linear, so one more step, taken with
gradients, gives the derivatives of the implicit function theorem.

Among many local equations some always have every cell held, and there the curvature is singular. So a cell
that is held by a distance d gets P = ℓ / (ℓ + d), the slope of a secant, which allows for the cells that the
step will set free. ℓ is in proportion to a damping δ. As in the method of Levenberg and Marquardt, δ falls
after a long step, to the square of the relative error at most, and rises after a short one. Under an order, P
becomes P + δ I instead. `splitting` gives the start.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..arrays import carry_gradient, loopable, needs_gradient
from ..laws import Bounds
from ..laws.equations import Equations
from ..laws.operators import OperatorRows
from ..layout import subset
from .conditioning import Gauge
from .dense import Cholesky, Solver, reciprocal
from .iterative import ConjugateGradients, Multigrid
from .region import Face, Region
from .single_total import Inputs, Run
from .splitting import split
from .system import GAIN, System, even_solver, kept_solver

Trial = TypeVar("Trial")
NEWTON_STEPS, _LOCAL_STEPS = 200, 1000
_LEAST_DAMPING = 1e-10
_MINUTE = 100 * _LEAST_DAMPING  # of the prediction: a change that the damping may have kept from being made
FEASIBLE = 1e-2  # the error up to which a search that has stopped short is taken to be near its answer
_ENOUGH = 0.3  # of the gain that the slope promises, of which a quadratic's optimum has half
_REACH = 0.1  # ℓ / δ, relative to the size of the field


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

    def refined(self, field: Tensor, error: Tensor, centre: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The `wanted` fields projected once more, where they are all but the answer for `centre`.

        A total far below the prediction leaves the dual flat for as long as its cells are held. Seen from the
        field itself they are held by nothing, and the small amount is not lost in the prediction's rounding.
        """
        equations = self.equations
        aims = torch.where(equations.noise > 0, equations.apply(field), equations.total)
        again = Projection(self.variance, equations.aiming_at(aims), self.region).search(field, scale=centre)
        moved = (again.face.point - field).abs().amax(-1)
        taken = wanted & (moved <= _MINUTE * centre.abs().amax(-1))
        point = torch.where(taken[..., None], again.face.point, field)
        return carry_gradient(point, field), torch.where(taken, again.error, error)

    def among(self, chosen: Tensor) -> "Projection":
        return Projection(
            subset(self.variance, chosen), self.equations.among(chosen), self.region.among(chosen)
        )

    def solver(
        self, face: Face, damping: Tensor | float = _LEAST_DAMPING, gain: Tensor | float = GAIN
    ) -> Solver:
        """For the dual's curvature on `face`, which it takes for a constant."""
        equations, v = self.equations.with_rank(face.point.ndim), self.variance.detach()
        if not equations.local:
            return Cholesky(self._curvature(face))
        if face.pools is None:
            return System(equations, v * face.free.clamp(min=damping)).solver(gain)
        system = System(equations, v * (face.free * face.pools[1] + damping))
        return system.solver(gain, lambda x: face.tangent(v * x) + damping * v * x)

    @torch.no_grad()
    def search(self, centre: Tensor, guess: Tensor | None = None, scale: Tensor | None = None) -> Dual:
        """From a `guess` at λ. The error is relative to the field `scale`, which is `centre` by default."""
        if (found := self._in_loop(centre)) is not None:
            return found
        equations, v, local = self.equations, self.variance, self.equations.local
        diagonal = None if local else self._unbounded.diagonal(dim1=-2, dim2=-1)
        gauge = Gauge(equations, centre if scale is None else scale, diagonal)
        # Where a law asks for zero, so that its cells may all vanish, what is left of them is rounding.
        vanishing = any(not part.shares_rounding for part in equations.parts) and not equations.total.all()
        rounding = 1e-15 * centre.abs() if vanishing else None

        def at(y: Tensor, multiplier: Tensor) -> Dual:
            face = self.region.nearest(y := y if rounding is None else y * y.abs().ge_(rounding), v)
            left = equations.residual(face.point, multiplier)
            return Dual(y, multiplier, face, left, gauge.error(left, face.point, multiplier))

        def advance(dual: Dual, step: Tensor) -> tuple[Dual, Tensor]:
            shift = v * equations.adjoint(step)

            def trial(t: Tensor) -> tuple[Dual, Tensor]:
                moved = at(dual.y.addcmul(t, shift, value=-1), dual.multiplier.addcmul(t, step))
                return moved, vecdot(step, moved.left) * (moved.error > (gauge.aim if local else 1e-9))

            def gained(moved: Dual, t: Tensor, rate: Tensor) -> Tensor:
                a, b = moved.face.point, dual.face.point
                return t * rate + vecdot((a - b).mul_(self._precision), (a + b).sub_(dual.y, alpha=2)) / 2

            # Some local row always overshoots. Among few rows, another trial costs less than the gain.
            return line_search(trial, vecdot(step, dual.left), gained if local else None)

        start = self._first_multiplier(centre) if guess is None else guess
        dual = at(centre.addcmul(v, equations.adjoint(start), value=-1), start)
        stalls, best = torch.zeros_like(dual.error), dual.error
        patience = 8.0 if local else 3.0  # an inexact step may leave the worst row as it was
        damping = dual.error.square().clamp(_LEAST_DAMPING, 1.0)
        if local and not self._whitening[0].all():  # there are rows whose cells are all certain
            stuck = self._whitening[0] == 0
            stalls = patience * (gauge.error(dual.left * stuck, dual.face.point, start) > 1e-6)
        working = (dual.error > gauge.aim) & (stalls < patience)
        for _ in range(_LOCAL_STEPS if local else NEWTON_STEPS):
            if not working.any():
                break
            before, solve = dual, self._stepper(dual, damping, gauge.aim)
            dual, length = advance(dual, solve(dual.left * working[..., None]))
            if not (working := dual.error > gauge.aim).any():
                return dual
            stalled = (dual.error < 1e-6) & (dual.error > 0.99 * before.error)  # at the rounding
            if local:
                stalled = stalled | ((damping <= _LEAST_DAMPING) & (dual.error > 0.99 * best))
                lighter = torch.minimum(damping / 2, dual.error.square())
                long = (length > 0.5) & (dual.error != before.error)  # a solver may give no step at all
                damping = torch.where(long, lighter, damping * 4).clamp(_LEAST_DAMPING, 1.0)
                best = torch.minimum(best, dual.error)
            else:
                unmoved = (dual.left - before.left).abs() <= 1e-9 * before.left.abs()
                stalled = stalled | (unmoved | (dual.left == 0)).all(-1)
            stalls = torch.where(stalled, stalls + 1, 0.0)
            if local and (dual.error > 0.9 * before.error).any():
                stalls = torch.where(self._proves_infeasible(dual.multiplier), patience, stalls)
            working = working & (stalls < patience)
        rough = (dual.error > gauge.aim) & (dual.error < 1e-6)
        if dual.face.pools is None or not rough.any():
            return dual
        # A pool's value can be the average of far larger numbers, so the last step is taken from that value.
        step = self.solver(dual.face)(dual.left * rough[..., None])
        last = at(dual.face.point - dual.face.tangent(v * equations.adjoint(step)), dual.multiplier + step)
        return last._replace(y=dual.y, face=Face(last.face.point, dual.face.free, dual.face.pools))

    def needs_gradient(self, *others: Tensor) -> bool:
        if not torch.is_grad_enabled():
            return False
        equations, region = self.equations, self.region
        given = self.variance, equations.total, equations.noise, region.lower, region.upper
        return needs_gradient(*others, *given, *(x for part in equations.parts for x in part.tensors()))

    def differentiable(self, centre: Tensor, dual: Dual) -> Tensor:
        """The field of `dual`, with its dependence on the centre, the variance and the laws."""
        if not self.needs_gradient(centre):
            return dual.face.point
        equations, v = self.equations, self.variance
        multiplier = torch.where(dual.error[..., None] < FEASIBLE, dual.multiplier, 0.0)
        face = self.region.nearest(carry_gradient(dual.y, centre - v * equations.adjoint(multiplier)), v)
        left = equations.residual(face.point, multiplier)
        step = self.solver(face)(left - left.detach())
        return carry_gradient(dual.face.point, face.point - face.tangent(v * equations.adjoint(step)))

    def _first_multiplier(self, centre: Tensor) -> Tensor:
        """For local laws, a λ that is near enough to leave few rows with every cell held."""
        equations, v = self.equations, self.variance
        if not equations.local:
            return torch.zeros_like(equations.total)
        operators = [part.operator for part in equations.parts if isinstance(part, OperatorRows)]
        if any(operator.grid for operator in operators):
            metric, solve = even_solver(equations, v) or (v, System(equations, v).solver(0.1))
        else:
            metric, solve = v, kept_solver(equations, v)
        direct = operators and not isinstance(solve, ConjugateGradients | Multigrid)
        if direct and self.region.order is None and not equations.noise.any():
            return split(centre, v, equations, self.region, metric, solve)
        return solve(equations.apply(centre) - equations.total)

    def _proves_infeasible(self, multiplier: Tensor) -> Tensor:
        """Farkas's lemma: whether λ · (G u - b) > 0 for every u within the bounds."""
        exact = multiplier * (self.equations.noise == 0)
        pull = self.equations.adjoint(exact)
        terms = (pull * torch.where(pull > 0, self.region.lower, self.region.upper)).nan_to_num(
            0.0, 0.0, -torch.inf
        )
        aims = exact * self.equations.total
        return terms.sum(-1) - aims.sum(-1) > 1e-6 * (terms.abs().sum(-1) + aims.abs().sum(-1))

    def _stepper(self, dual: Dual, damping: Tensor, aim: float) -> Solver:
        """A solver for the next step. An iterative one need be no more exact than the face is settled."""
        if self.equations.local:
            error = dual.error[..., None].clamp(min=aim)
            gain = torch.maximum(error, 0.3 * aim / error).clamp(max=0.1)
            if dual.face.pools is not None:
                return self.solver(dual.face, damping[..., None], gain)
            rows, cells = self._whitening
            size = (dual.left * rows).abs_().amax(-1, keepdim=True) / error
            reach = (_REACH * damping[..., None] * size).clamp(min=1e-300)
            slopes = (dual.y - dual.face.point).abs_().mul_(cells).div_(reach).add_(1).reciprocal_()
            return self.solver(Face(dual.face.point, slopes), gain=gain)
        curvature = self._curvature(dual.face)
        if not (diagonal := curvature.diagonal(dim1=-2, dim2=-1)).all():  # some law has every cell held
            curvature = curvature + 1e-12 * self._unbounded * (diagonal == 0).diag_embed()
        return Cholesky(curvature)

    @cached_property
    def _precision(self) -> Tensor:
        return reciprocal(self.variance.detach())

    @cached_property
    def _whitening(self) -> tuple[Tensor, Tensor]:
        """One over the standard deviation of each row and of each cell, or 0 where that is 0."""
        return reciprocal(self.equations.gram_diagonal(self.variance)).sqrt(), self._precision.sqrt()

    @torch.no_grad()
    def _curvature(self, face: Face) -> Tensor:
        equations = self.equations.with_rank(face.point.ndim)
        if face.pools is None:
            return equations.gram(self.variance * face.free) + self._noise
        return equations.sandwich(lambda rows: face.tangent(self.variance * rows)) + self._noise

    @cached_property
    def _noise(self) -> Tensor:
        return self.equations.noise.diag_embed()

    @cached_property
    def _unbounded(self) -> Tensor:
        return self.equations.gram(self.variance) + self._noise

    @cached_property
    def _loop_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Bounds]:
        equations, bounds = self.equations, Bounds(self.region.lower, self.region.upper)
        weights, noise_std = equations.rows()[0], equations.noise[..., 0].sqrt()
        return weights, self.variance * weights, equations.total[..., 0], noise_std, bounds

    def _in_loop(self, centre: Tensor) -> Dual | None:
        """The answer of the compiled kernel, for a single total."""
        if self.equations.m > 1 or self.region.order is not None or not loopable(centre):
            return None
        weights, gain, total, noise_std, bounds = self._loop_inputs
        if (run := Run.solved(Inputs(centre, self.variance, weights, total, noise_std), bounds, 1)) is None:
            return None
        multiplier, point = torch.from_numpy(run.multipliers).reshape(*run.batch, 1), run.hand_over()
        y, zero = centre.addcmul(gain, multiplier, value=-1), torch.zeros_like(multiplier)
        return Dual(y, multiplier, self.region.face(point), zero, zero[..., 0])


def line_search(
    trial: Callable[[Tensor], tuple[Trial, Tensor]],
    slope: Tensor,
    gained: Callable[[Trial, Tensor, Tensor], Tensor] | None,
) -> tuple[Trial, Tensor]:
    """The state after a step t ≤ 1 for each problem, and t. It stops short of the optimum, or gains enough.

    `trial(t)` gives the state there and the rate of improvement, which falls from `slope` at t = 0.
    `gained(state, t, rate)` is the improvement itself, which rounding hides from the last steps.
    """
    t, low = torch.ones_like(slope), torch.zeros_like(slope)
    high, low_rate, high_rate = t, slope, slope
    for attempt in range(70):
        state, rate = trial(t[..., None])
        past = rate < -1e-12 * slope
        if gained is not None and past.any():
            past = past & ~(gained(state, t, rate) > _ENOUGH * t * slope)
        if attempt == 0 and not past.any():
            break
        done = (~past & ((rate <= 0.9 * slope) | (t == 1))) | (slope <= 0)
        if done.all():
            break
        low, low_rate = torch.where(past, low, t), torch.where(past, low_rate, rate)
        high, high_rate = torch.where(past, t, high), torch.where(past, rate, high_rate)
        aim = torch.minimum(-high_rate, 0.3 * slope)
        secant = low + (high - low) * (low_rate - aim) / (low_rate - high_rate)
        halved = torch.where(low > 0, (low * high).sqrt(), high / 2.0**attempt)
        t = torch.where(done, t, halved if attempt % 2 or attempt > 8 else secant)
    return state, t
