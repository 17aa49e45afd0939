"""The commonest updates, in one compiled loop on the CPU: a few sums, and bounds.

A loop only ever reports success or declines: the general path handles, or explains, whatever it declines.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage

from .arrays import loopable, needs_gradient
from .compiled.rows import as_rows
from .compiled.runs import MOST_SUMS, Inputs, Run, solved
from .covariance import THIN, Covariance
from .default import even_variance, height
from .laws import Integral, Law, Linear
from .layout import Layout
from .linear import Metric
from .priors import diagonal_plus_low_rank
from .problem import Problem
from .region import Bounds


def fused_mean(
    field: Tensor, variance: Tensor | None, laws: Sequence[Law], ndim: int = 1, factor: Tensor | None = None
) -> Tensor | None:
    """The corrected field, or None. With no `variance`, the prior is that of a plain array."""
    weights: list[Tensor] = []
    totals: list[Tensor] = []
    noises: list[Tensor] = []
    bounds, spans = None, set()
    for law in laws:
        if isinstance(law, Integral):
            weights.append(law.weights)
            totals.append(law.total)
            noises.append(law.noise_std)
        elif isinstance(law, Bounds) and bounds is None:
            bounds = law
            continue
        elif isinstance(law, Linear) and (rows := law.as_sums(field, MOST_SUMS)):
            weights, totals, noises = weights + rows[0], totals + rows[1], noises + rows[2]
        else:
            return None
        spans.add(law.span(field))
    if len(spans) != 1 or len(weights) > MOST_SUMS or not ndim <= (span := spans.pop()) <= field.ndim:
        return None
    sides = () if bounds is None else (bounds.lower, bounds.upper)
    given = [x for x in (field, variance, factor) if x is not None] + weights + totals + noises
    if not loopable(*given, *sides) or needs_gradient(*sides):
        return None
    plain = variance is None and len(weights) == 1 and _loop_knows_default(laws, bounds)
    if variance is None and not plain:
        if any(noise.any() for noise in noises):  # which would make the scale of the default matter
            return None
        variance = _default_variance(field, laws, bounds, span)
    tracked = needs_gradient(*given)
    if tracked and bounds is not None and bounds.lower.ndim + bounds.upper.ndim:
        bounds = Bounds(bounds.lower.clone(), bounds.upper.clone())  # which the caller may refill
    inputs = Inputs(field, field if plain else variance, factor, weights, totals, noises)
    if (run := solved(inputs, bounds, span, plain=plain, thin=THIN)) is None:
        return None
    if not tracked:
        return run.hand_over()
    return _WithGradient.apply(run, *inputs.flat()) if run.has_gradient() else None


def _loop_knows_default(laws: Sequence[Law], bounds: Bounds | None) -> bool:
    """It does for one integral, where every cell has a lower bound or none has."""
    if any(isinstance(law, Linear) for law in laws):
        return False
    return bounds is None or bounds.lower.ndim == 0 or bool(bounds.lower.isfinite().all())


def _default_variance(field: Tensor, laws: Sequence[Law], bounds: Bounds | None, span: int) -> Tensor:
    layout = Layout(field, span)
    variance = even_variance(laws, layout)
    if bounds is not None:
        lower = layout.flatten(bounds.representable(field.dtype)[0], "lower")
        variance = variance * height(layout.flatten(field.nan_to_num(-math.inf), "mean"), lower)
    return layout.unflatten(variance)


def fused_variance(field: Tensor, variance: Tensor, law: Integral) -> Tensor:
    """v - (v w)² / (Σ v w² + σ_G²), for a `field` that one integral has corrected."""
    span, missing = law.span(field), field.isnan()
    v, weights = variance.double().masked_fill(missing, 0.0), law.weights.double()
    gain = v * weights
    spread = (gain * weights).flatten(-span).sum(-1) + law.noise_std.double() ** 2
    spread = torch.where(spread > 0, spread, 1.0)[(..., *[None] * span)]
    return (v - gain / spread * gain).clamp(min=0).masked_fill(missing, math.nan).reshape(field.shape)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Run, *inputs: Tensor) -> Tensor:
        context.run = run
        context.save_for_backward(*inputs)
        return run.hand_over()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple:
        run, inputs, wanted = context.run, context.saved_tensors, context.needs_input_grad[1:]
        if torch.is_grad_enabled() or not _has_storage(upstream):  # as in a vectorised Jacobian
            return None, *_general_gradients(run, upstream, inputs, wanted)
        return None, *run.gradients(
            as_rows(upstream, run.batch, run.event), Inputs.of(inputs), Inputs.of(wanted)
        )


def _general_gradients(run: Run, upstream: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list:
    """The gradients through the general path, which can be differentiated again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        apart = [None if x is None else x.view_as(x) for x in inputs]  # one may be computed from another
        given = Inputs.of(apart)
        laws: list[Law] = [
            Integral(weights=weights, total=total, noise_std=noise, ndim=len(run.event))
            for weights, total, noise in zip(given.weights, given.totals, given.noises, strict=True)
        ]
        problem = Problem(given.mean, laws if run.bounds is None else [*laws, run.bounds], given.mean.dtype)
        if run.plain:
            prior: Covariance = problem.default_prior()
        else:
            prior = diagonal_plus_low_rank(given.variance, given.factor, problem.layout, problem.idle)
        u = problem.restore(problem.solve(problem.mean, Metric(prior)).field)
    chosen = [x for x, needed in zip(apart, wanted, strict=True) if needed and x is not None]
    found = iter(torch.autograd.grad(u, chosen, upstream, create_graph=again, allow_unused=True))
    return [next(found) if needed else None for needed in wanted]
