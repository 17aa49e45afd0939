"""The commonest updates, in one compiled loop on the CPU: a few sums, and bounds.

Under a diagonal prior the loop reads each array in its own precision and makes no temporaries. It only ever
reports success or declines: the general path handles, or explains, whatever it declines.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arrays import loopable, needs_gradient
from .compiled.loops import MOST_SUMS, Loop, solved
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
    inputs, bounds, spans = [field, field if variance is None else variance], None, set()
    for law in laws:
        if isinstance(law, Integral):
            inputs += law.weights, law.total, law.noise_std
        elif isinstance(law, Bounds) and bounds is None:
            bounds = law
            continue
        elif isinstance(law, Linear) and (sums := law.as_sums(field, MOST_SUMS)):
            inputs += sums
        else:
            return None
        spans.add(law.span(field))
    sides = () if bounds is None else (bounds.lower, bounds.upper)
    if len(spans) != 1 or len(inputs) > 2 + 3 * MOST_SUMS or not ndim <= (span := spans.pop()) <= field.ndim:
        return None
    patterns = () if factor is None else (factor,)
    if not loopable(*inputs, *patterns, *sides) or needs_gradient(*sides):
        return None
    plain = variance is None and len(inputs) == 5 and _loop_knows_default(laws, bounds)
    if variance is None and not plain:
        if any(noise.any() for noise in inputs[4::3]):  # which would make the scale of the default matter
            return None
        inputs[1] = _default_variance(field, laws, bounds, span)
    if (loop := solved(inputs, bounds, span, plain=plain, factor=factor, thin=THIN)) is None:
        return None
    inputs += patterns
    return _WithGradient.apply(loop, *inputs) if needs_gradient(*inputs) else loop.result()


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
    def forward(context: Any, loop: Loop, *inputs: Tensor) -> Tensor:
        context.loop = loop
        context.save_for_backward(*inputs)
        return loop.result()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple:
        loop, inputs, wanted = context.loop, context.saved_tensors, context.needs_input_grad[1:]
        if torch.is_grad_enabled():
            return None, *_graph_gradients(loop, upstream, inputs, wanted)
        return None, *loop.gradients(upstream, inputs, wanted)


def _graph_gradients(loop: Loop, upstream: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list:
    """The gradients through the general path, so that they can be differentiated again."""
    field, variance, *rest = apart = [x.view_as(x) for x in inputs]  # one may be computed from another
    factor = rest.pop() if len(rest) % 3 else None
    laws: list[Law] = [
        Integral(weights=weights, total=total, noise_std=noise, ndim=len(loop.event))
        for weights, total, noise in zip(rest[::3], rest[1::3], rest[2::3], strict=True)
    ]
    problem = Problem(field, laws if loop.bounds is None else [*laws, loop.bounds], field.dtype)
    if loop.plain:
        prior: Covariance = problem.default_prior()
    else:
        prior = diagonal_plus_low_rank(variance, factor, problem.layout, problem.idle)
    u = problem.restore(problem.solve(problem.mean, Metric(prior)).field)
    chosen = [x for x, needed in zip(apart, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(u, chosen, upstream, create_graph=True, allow_unused=True))
    return [next(found) if needed else None for needed in wanted]
