"""The commonest updates, in one compiled loop on the CPU: integrals, a diagonal prior, constant bounds.

The loop reads each array in its own precision and makes no temporaries. It only ever reports success or
declines: the general path handles, or explains, whatever it declines.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arrays import loopable, needs_gradient
from .covariance import Diagonal
from .laws import Integral, Law
from .linear import Metric
from .loops import MOST_INTEGRALS, Loop, solved
from .problem import Problem
from .region import Bounds


def fused_mean(field: Tensor, variance: Tensor | None, laws: Sequence[Law], ndim: int = 1) -> Tensor | None:
    """The corrected field, or None. With no `variance`, the prior is that of a plain array."""
    integrals = [law for law in laws if isinstance(law, Integral)]
    bounds = [law for law in laws if isinstance(law, Bounds)]
    most = 1 if variance is None else MOST_INTEGRALS
    if not 1 <= len(integrals) <= most or len(bounds) > 1 or len(laws) != len(integrals) + len(bounds):
        return None
    inputs = [field, field if variance is None else variance]
    for law in integrals:
        inputs += law.weights, law.total, law.noise_std
    sides = [side for box in bounds for side in (box.lower, box.upper)]
    if not loopable(*inputs, *sides) or needs_gradient(*sides):
        return None
    span, *others = {law.span(field) for law in integrals}
    if others or not ndim <= span <= field.ndim:
        return None
    if (loop := solved(inputs, variance is None, bounds, span)) is None:
        return None
    return _WithGradient.apply(loop, *inputs) if needs_gradient(*inputs) else loop.result()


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
    laws = [
        Integral(weights=weights, total=total, noise_std=noise, ndim=len(loop.event))
        for weights, total, noise in zip(rest[::3], rest[1::3], rest[2::3], strict=True)
    ]
    problem = Problem(field, [*laws, *loop.bounds], field.dtype)
    own = problem.layout.flatten(variance, "variance").nan_to_num()
    metric = Metric(problem.default_prior() if loop.plain else Diagonal(own))
    u = problem.restore(problem.solve(problem.mean, metric).field)
    chosen = [x for x, needed in zip(apart, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(u, chosen, upstream, create_graph=True, allow_unused=True))
    return [next(found) if needed else None for needed in wanted]
