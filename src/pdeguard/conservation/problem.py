"""A field and its laws, checked and brought to one layout, and the choice of how to meet them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pdeguard.errors import InputError

from .arrays import settled
from .bounded import confine
from .covariance import Diagonal
from .default import even_variance, height, in_own_units
from .equations import Equations, Sums
from .invariant import Invariant
from .laws import Law, LinearLaw
from .layout import Layout
from .linear import Metric, condition
from .region import Bounds, Monotone, Region

_MASK_ADVICE = "Leave those cells out of the law with `mask=`, or give them zero weight."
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
        ndim = max([ndim, *[span for _, span in self.laws]])
        if ndim > field.ndim:
            raise InputError(
                f"The laws and the prior span {ndim} axes, but the field has shape {tuple(field.shape)}."
            )
        self.layout = layout = Layout(field, ndim, strict=strict)
        self.given = layout.flatten(field, "mean")
        self.absent = layout.missing(self.given)

        parts = [law.equations(layout, span) for law, span in self.laws if isinstance(law, LinearLaw)]
        self.equations = sum(parts[1:], parts[0]) if parts else self._no_equations()
        self.invariants = [
            (law, layout.finite(layout.per_row(law.total, span, "total"), "total"))
            for law, span in self.laws
            if isinstance(law, Invariant)
        ]
        self.region = self._region()
        self.idle = self._idle()
        self.mean = layout.finite(self.given, "mean", self.idle, _MASK_ADVICE)

    def even_variance(self) -> Tensor:
        return even_variance((law for law, _ in self.laws), self.layout)

    def default_prior(self) -> Diagonal:
        """An even correction or, above a lower bound, one in proportion to the height above it."""
        variance, region = self.even_variance(), self.region
        if region is not None:
            variance = variance * height(self.mean, region.lower, region.rising)
        return Diagonal(in_own_units(variance, self.mean, self.equations))

    def solve(self, centre: Tensor, metric: Metric, total: Tensor | None = None) -> Solution:
        """The field nearest to `centre` that meets every law. Certain cells move only if they have to."""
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
        linear = iter((self.equations.apply(u) - self.equations.total).split(self.equations.sizes, -1))
        curved = (law.values(u, self.layout) - total for law, total in self.invariants)
        return [next(curved if isinstance(law, Invariant) else linear) for law, _ in self.equalities()]

    def equalities(self) -> list[tuple[LinearLaw | Invariant, int]]:
        return [(law, span) for law, span in self.laws if isinstance(law, LinearLaw | Invariant)]

    def restore(self, u: Tensor) -> Tensor:
        """`u` in the field's own shape and precision, with its unread NaN back in place."""
        if self.idle is not None:
            u = torch.where(self.absent & self.idle, self.given, u)
        return self.layout.unflatten(u).to(self.dtype)

    def _attempt(self, centre: Tensor, metric: Metric, equations: Equations) -> tuple[Tensor, Tensor]:
        if not self.invariants:
            return self._nearest(centre, metric, equations)
        # Each step is pulled back towards the centre, so that the limit is the nearest solution. The pull
        # is halved whenever the steps grow, and dropped at the end, when Newton's method finishes the job.
        u, pull, last = centre, torch.ones_like(centre[..., :1]), torch.full_like(centre[..., :1], math.inf)
        met = torch.zeros_like(centre[..., 0], dtype=torch.bool)
        for iteration in range(_LINEARISATIONS):
            value = equations.apply(u)
            aim = torch.where(equations.noise > 0, value + pull * (equations.total - value), equations.total)
            tangent, excess = self.tangent(u, equations.aiming_at(aim))
            if iteration and not pull.any() and ((excess <= 1) | ~met).all():
                break
            moved, met = self._nearest(u + pull * (centre - u), metric, tangent)
            step = (moved - u).detach().abs().amax(-1, keepdim=True)
            arrived = step <= 1e-11 * moved.detach().abs().amax(-1, keepdim=True)
            u, pull, last = moved, torch.where(step > 0.9 * last, pull / 2, pull), step
            if arrived.all() or iteration >= _LINEARISATIONS - 50:
                pull = torch.zeros_like(pull)
        return u, met & (self.tangent(u, equations)[1] <= 1)

    def _nearest(self, centre: Tensor, metric: Metric, equations: Equations) -> tuple[Tensor, Tensor]:
        if self.region is None:
            field, error = condition(centre, metric, equations)
        else:
            field, error = confine(centre, metric, equations, self.region)
        return field, error <= tolerance(self.dtype)

    def _no_equations(self) -> Equations:
        """The one equation 0 = 0."""
        zero = self.given.new_zeros(*self.layout.batch, 1)
        weights = self.layout.flatten(zero.new_zeros(()), "weights")
        return Equations([Sums(weights, 1)], zero, zero, self.layout.n)

    def _region(self) -> Region | None:
        bounds = [law for law, _ in self.laws if isinstance(law, Bounds)]
        chains = [law.chains(self.layout, span) for law, span in self.laws if isinstance(law, Monotone)]
        if len(chains) > 1:
            raise InputError(f"A field can take one Monotone law, but has {len(chains)}.")
        if not bounds and not chains:
            return None
        return Region(bounds, chains[0] if chains else None, self.layout, self.dtype, self.absent)

    def _idle(self) -> Tensor | None:
        """The cells that no law reads, or None where there are known to be none."""
        read = self.equations.absolute().adjoint(self.given.new_ones(self.equations.m)) != 0
        for law, _ in self.laws:
            if isinstance(law, Invariant) and law.weights is not None:
                read = read | (self.layout.flatten(law.weights, "weights") != 0)
            elif isinstance(law, Invariant | Monotone):
                return None
        return None if settled(read) else ~read
