"""A field and its laws, checked and brought to one layout, and the choice of how to meet them.

The prior is conditioned on the fixed values first, which leaves those cells no variance. The other laws are
then met together: by Equation 5, within the region of any inequalities, with invariants linearised.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pdeguard.errors import InputError

from ..arrays import settled
from ..laws import Bounds, DivergenceFree, Fixed, Fractions, Invariant, Law, LinearLaw, Monotone
from ..laws.equations import Equations, Sums
from ..laws.order import OrderLaw
from ..layout import FieldLayout
from ..priors.covariance import Covariance, Diagonal, Shift
from ..priors.default import even_variance, height, in_own_units
from .conditioning import Metric, choose_metric, condition
from .dense import reciprocal
from .low_rank import confine
from .newton import FEASIBLE, Projection
from .region import Order, Region

_MASK_ADVICE = "Leave those cells out of the law with `mask=`, or give them zero weight."
_OBSTACLE_ADVICE = "If those cells are solid, give them to DivergenceFree as `obstacles=`."
_LINEARISATIONS = 200


def tolerance(dtype: torch.dtype) -> float:
    """The residual, relative to Σ|wᵢuᵢ|, beyond which a law is not met before rounding to `dtype`."""
    return 5e-13 if dtype == torch.float64 else max(5e-7, torch.finfo(dtype).eps)


class Solution(NamedTuple):
    field: Tensor
    met: Tensor
    metric: Metric


class Problem:
    """Fields are float64 of shape (..., *batch, n), with zero in the `absent` cells that held NaN."""

    def __init__(
        self, field: Tensor, laws: Sequence[Law], dtype: torch.dtype, ndim: int = 1, *, strict: bool = True
    ) -> None:
        self.laws, self.dtype = [(law, law.span(field)) for law in laws], dtype
        self.tolerance = tolerance(dtype)
        self.laws += [(part, part.span(field)) for law in laws for part in law.implied(field)]
        ndim = max([ndim, *[span for _, span in self.laws]])
        if ndim > field.ndim:
            raise InputError(
                f"The laws and the prior span {ndim} axes, but the field has shape {tuple(field.shape)}."
            )
        self.layout = layout = FieldLayout(field, ndim, strict=strict)
        self.given = layout.flatten(field, "mean")
        self.absent = layout.missing(self.given)
        self.fixed, self.values = self._fixed_cells()
        if self.fixed is not None:
            self.given, self.absent = (
                torch.where(self.absent & self.fixed, self.values, self.given),
                self.absent & ~self.fixed,
            )
        self.sizes = [law.sizes(field) for law, _ in self.laws]
        self._shift: Shift = lambda r: r

        scaled = [law.equations(layout, span) for law, span in self.laws if isinstance(law, LinearLaw)]
        parts, self.units = [part for part, _ in scaled], [unit for _, unit in scaled] or [1.0]
        self.equations = sum(parts[1:], parts[0]) if parts else self._no_equations()
        self.invariants = [
            (law, layout.finite(layout.per_row(law.total, span, "total"), "total"))
            for law, span in self.laws
            if isinstance(law, Invariant)
        ]
        self.region = self._region()
        advice = _OBSTACLE_ADVICE if self.has(DivergenceFree) else _MASK_ADVICE
        self.mean = layout.finite(self.given, "mean", self.idle, advice)

    def metric(self, covariance: Covariance | None) -> Metric:
        """That along which to correct a field with this prior covariance, or else with a plain array's."""
        if covariance is None:
            variance, region = self.even_variance(), self.region
            if (
                region is not None and self.has(Bounds) and not self.has(DivergenceFree)
            ):  # an amount, not a flow
                variance = variance * height(self.mean, region.lower, region.rising)
            return Metric(Diagonal(in_own_units(variance, self.mean, self.equations)))
        if self.fixed is not None:
            covariance, self._shift = covariance.given(self.fixed)
        mean = self.pinned(self.mean)
        return choose_metric(mean, covariance, self.tangent(mean, self.equations)[0])

    def has(self, kind: type[Law]) -> bool:
        return any(isinstance(law, kind) for law, _ in self.laws)

    def even_variance(self) -> Tensor:
        variance = even_variance(self.sizes, self.layout)
        return variance if self.fixed is None else variance * ~self.fixed

    def pinned(self, u: Tensor) -> Tensor:
        """`u` conditioned on the fixed values, under the covariance that `metric` was given."""
        if self.fixed is None:
            return u
        gap = torch.where(self.fixed & ~self.layout.missing(u), self.values - u, 0.0)
        return torch.where(self.fixed, self.values, u + self._shift(gap))

    def solve(self, centre: Tensor, metric: Metric, total: Tensor | None = None) -> Solution:
        """The field nearest to `centre` that meets every law. Certain cells move only if they have to."""
        centre = self.pinned(centre)
        equations = self.equations if total is None else self.equations.aiming_at(total)
        field, met = self._attempt(centre, metric, equations)
        if not settled(met):
            if self.invariants:  # whose level set may lie far from the span of a few correlated patterns
                metric = metric.uncorrelated(~met)
            metric = metric.widened(~met, self.even_variance())
            field, met = self._attempt(centre, metric, equations)
        return Solution(field, met, metric)

    def tangent(self, u: Tensor, equations: Equations) -> tuple[Equations, Tensor]:
        """`equations` and the invariants linearised at `u`, with the invariants' worst excess there."""
        excess = torch.zeros_like(u[..., 0])
        for law, total in self.invariants:
            linear, error = law.linearised(u, self.layout, total)
            equations, excess = equations + linear, torch.maximum(excess, error)
        return equations, excess

    def residuals(self, u: Tensor) -> list[Tensor]:
        """Value less total, for each equality law in the order given, as (..., *batch, the law's rows)."""
        lefts = self.equations.split(self.equations.apply(u) - self.equations.total)
        linear = (unit * left for unit, left in zip(self.units, lefts, strict=True))
        curved = (law.values(u, self.layout) - total for law, total in self.invariants)
        return [next(curved if isinstance(law, Invariant) else linear) for law, _ in self.equalities()]

    def equalities(self) -> list[tuple[LinearLaw | Invariant, int]]:
        return [(law, span) for law, span in self.laws if isinstance(law, LinearLaw | Invariant)]

    def restore(self, u: Tensor) -> Tensor:
        """`u` in the field's own shape and precision, with its unread NaN back in place."""
        if self.absent.any():
            u = torch.where(self.absent & self.idle(), self.given, u)
        u = self.layout.unflatten(u)
        for law, span in self.laws:
            u = law.capped(u, span) if isinstance(law, Fractions) else u
        return u.to(self.dtype)

    def idle(self) -> Tensor:
        """The cells that no law reads, and the fixed ones."""
        read = self.equations.power(1).adjoint(self.given.new_ones(self.equations.m)) != 0
        for law, _ in self.laws:
            if isinstance(law, Invariant) and law.weights is not None:
                read = read | (self.layout.flatten(law.weights, "weights") != 0)
            elif isinstance(law, Invariant | Monotone):
                read = torch.ones_like(read)
        if self.region is not None and self.region.order is not None:
            read = read | self.region.order.reads(self.absent)
        return ~read if self.fixed is None else ~read | self.fixed

    def _attempt(self, centre: Tensor, metric: Metric, equations: Equations) -> tuple[Tensor, Tensor]:
        if not self.invariants:
            return self._nearest(centre, metric, equations)
        # Each step is pulled back towards the centre, so that the limit is the nearest solution. That is
        # gradient descent along the level set, and the pull is its length, which follows the curvature seen
        # over the last step (Barzilai and Borwein). At the end it is dropped, and Newton's method finishes.
        u, pull, last = centre, torch.ones_like(centre[..., :1]), torch.zeros_like(centre)
        met = torch.zeros_like(centre[..., 0], dtype=torch.bool)
        precision = reciprocal(metric.mix(metric.prior.diagonal()).detach())
        before = pull
        for iteration in range(_LINEARISATIONS):
            value = equations.apply(u)
            aim = torch.where(equations.noise > 0, value + pull * (equations.total - value), equations.total)
            tangent, excess = self.tangent(u, equations.aiming_at(aim))
            if iteration and not pull.any() and ((excess <= 1) | ~met).all():
                break
            moved, met = self._nearest(u + pull * (centre - u), metric, tangent)
            step = (moved - u).detach()
            arrived = step.abs().amax(-1) <= 1e-11 * moved.detach().abs().amax(-1)
            slope = step * reciprocal(pull)
            left = ((slope * last * precision).sum(-1) / (last * last * precision).sum(-1))[..., None]
            length = (before / (1 - left).clamp(min=1e-3)).clamp(pull / 4, 2 * pull)
            length = torch.where(length.isnan() | arrived[..., None], pull, length)
            u, last, before, pull = moved, slope, pull, length
            if arrived.all() or iteration >= _LINEARISATIONS - 50:
                pull = torch.zeros_like(pull)
        return u, met & (self.tangent(u, equations)[1] <= 1)

    def _nearest(self, centre: Tensor, metric: Metric, equations: Equations) -> tuple[Tensor, Tensor]:
        if self.region is None:
            field, error = condition(centre, metric, equations)
        else:
            field, error = confine(centre, metric, equations, self.region)
            if (near := (error > self.tolerance) & (error < FEASIBLE)).any():
                projection = Projection(metric.mix(metric.prior.diagonal()), equations, self.region)
                field, error = projection.refined(field, error, centre, near)
        return field, error <= self.tolerance

    def _no_equations(self) -> Equations:
        """The one equation 0 = 0."""
        zero = self.given.new_zeros(*self.layout.batch, 1)
        weights = self.layout.flatten(zero.new_zeros(()), "weights")
        return Equations([Sums(weights, 1)], zero, zero, self.layout.n)

    def _fixed_cells(self) -> tuple[Tensor | None, Tensor]:
        """Which cells are fixed, if any law fixes some, and their values."""
        layout, fixed, values = self.layout, None, self.given.new_zeros(())
        for law in (law for law, _ in self.laws if isinstance(law, Fixed)):
            mask = layout.flatten(law.mask, "mask").nan_to_num() != 0
            own = layout.finite(torch.where(mask, layout.flatten(law.values, "values"), 0.0), "values")
            if fixed is not None:
                advice = 'Walls and obstacles fix the flow at 0: for an inflow, give boundary="open".'
                advice *= self.has(DivergenceFree)
                agree = ~(mask & fixed) | (own == values)
                own = layout.admit(own, agree, "values", "that are already fixed at another value", advice)
            fixed, values = mask if fixed is None else fixed | mask, torch.where(mask, own, values)
        return fixed, values

    def _region(self) -> Region | None:
        layout, bounds = self.layout, [law for law, _ in self.laws if isinstance(law, Bounds)]
        orders = [(law, span) for law, span in self.laws if isinstance(law, OrderLaw)]
        if not bounds and not orders:
            return None
        bounds = bounds or [Bounds(lower=-math.inf)]
        lower = reduce(torch.maximum, [layout.flatten(law.lower, "lower") for law in bounds])
        upper = reduce(torch.minimum, [layout.flatten(law.upper, "upper") for law in bounds])
        if self.fixed is not None:
            lower = torch.where(self.fixed & ~(lower > self.values), self.values, lower)
            upper = torch.where(self.fixed & ~(upper < self.values), self.values, upper)
        if self.absent.any():
            lower, upper = (
                torch.where(self.absent, -math.inf, lower),
                torch.where(self.absent, math.inf, upper),
            )
        return Region(lower, upper, Order(orders, layout) if orders else None, layout, self.dtype)
