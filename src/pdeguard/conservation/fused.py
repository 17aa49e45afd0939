"""The commonest update, in one compiled loop on the CPU: one integral, a diagonal prior, constant bounds.

The loop reads each array in its own precision and makes no temporaries. It only ever reports success or
declines: the general path handles, or explains, whatever it declines.
"""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arrays import loopable, needs_gradient
from .covariance import Diagonal
from .laws import Integral, Law
from .linear import Metric
from .problem import Problem
from .region import Bounds


def fused_mean(field: Tensor, variance: Tensor | None, laws: Sequence[Law], ndim: int = 1) -> Tensor | None:
    """The corrected field, or None. With no `variance`, the prior is that of a plain array."""
    integrals = [law for law in laws if isinstance(law, Integral)]
    bounds = [law for law in laws if isinstance(law, Bounds)]
    if len(integrals) != 1 or len(bounds) > 1 or len(laws) != 1 + len(bounds):
        return None
    law, sides = integrals[0], [side for box in bounds for side in (box.lower, box.upper)]
    inputs = (field, field if variance is None else variance, law.weights, law.total, law.noise_std)
    if not loopable(*inputs, *sides) or needs_gradient(*sides):
        return None
    span = law.span(field)
    if not ndim <= span <= field.ndim:
        return None
    try:
        loop = _Loop(inputs, variance is None, law, bounds, span)
    except (ValueError, RuntimeError):  # shapes that do not fit, or the tensors of `torch.func`
        return None
    if not loop.run():
        return None
    return _WithGradient.apply(loop, *inputs) if needs_gradient(*inputs) else loop.result()


class _Loop:
    """The field, variance, weights, total and noise as matrices with a row for each problem."""

    def __init__(
        self, inputs: Sequence[Tensor], plain: bool, law: Integral, bounds: list[Bounds], span: int
    ) -> None:
        self.shape, self.default, self.law, self.bounds = tuple(inputs[0].shape), plain or None, law, bounds
        self.batch, self.event = batch, event = self.shape[:-span], self.shape[-span:]
        self.mean, self.v, self.weights = (_rows(x, batch, event) for x in inputs[:3])
        self.total, self.noise = (_rows(x.double(), batch, ())[:, 0] for x in inputs[3:])
        self.limits = _limits(bounds[0], inputs[0].dtype, batch, span) if bounds else None

    def run(self) -> bool:
        from . import kernels

        self.out, self.multipliers = np.empty(self.shape, self.mean.dtype), np.empty(len(self.mean))
        return kernels.correct_rows(
            *(self.mean, self.v, self.default, self.weights, self.total, self.noise, self.limits),
            *(self.out.reshape(self.mean.shape), self.multipliers),
        )

    def result(self) -> Tensor:
        return torch.from_numpy(vars(self).pop("out"))

    def gradients(self, upstream: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
        from . import kernels

        d_mean, d_total = np.empty_like(self.mean), np.empty(len(self.mean))
        d_v = np.zeros(self.v.shape) if wanted[1] and not self.default else None
        d_weights = np.zeros(self.weights.shape) if wanted[2] else None
        kernels.pull_back_rows(
            *(self.mean, self.v, self.default, self.weights, self.noise, self.limits, self.multipliers),
            *(_rows(upstream, self.batch, self.event), d_mean, d_v, d_weights, d_total),
        )
        d_noise = 2 * self.noise * self.multipliers * d_total if wanted[4] else None
        found, events = (d_mean, d_v, d_weights, d_total, d_noise), [self.event] * 3 + [()] * 2
        return [
            self._summed(rows, event, like) if rows is not None and needed else None
            for rows, event, like, needed in zip(found, events, inputs, wanted, strict=True)
        ]

    def graph_gradients(self, upstream: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list:
        """The same through the general path, so that they can be differentiated again."""
        apart = [x.view_as(x) for x in inputs]  # one input may have been computed from another
        law = copy.copy(self.law)
        field, variance, law.weights, law.total, law.noise_std = apart
        problem = Problem(field, [law, *self.bounds], field.dtype)
        prior = problem.default_prior() if self.default else Diagonal(problem.layout.flatten(variance, "v"))
        prior = Diagonal(prior.variance.nan_to_num())
        u = problem.restore(problem.solve(problem.mean, Metric(prior)).field)
        chosen = [x for x, needed in zip(apart, wanted, strict=True) if needed]
        found = iter(torch.autograd.grad(u, chosen, upstream, create_graph=True, allow_unused=True))
        return [next(found) if needed else None for needed in wanted]

    def _summed(self, rows: np.ndarray, event: tuple[int, ...], like: Tensor) -> Tensor:
        """Undoes `_rows`, by summing over what it broadcast."""
        if rows.size == like.numel():
            return torch.from_numpy(rows.reshape(like.shape))
        batch = self.batch if len(rows) > 1 else (1,) * len(self.batch)
        return torch.from_numpy(rows.reshape(batch + event)).sum_to_size(like.shape)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loop: _Loop, *inputs: Tensor) -> Tensor:
        context.loop = loop
        context.save_for_backward(*inputs)
        return loop.result()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple:  # type: ignore[override]
        loop = context.loop
        gradients = loop.graph_gradients if torch.is_grad_enabled() else loop.gradients
        return None, *gradients(upstream, context.saved_tensors, context.needs_input_grad[1:])


def _rows(tensor: Tensor, batch: tuple[int, ...], event: tuple[int, ...]) -> np.ndarray:
    """A contiguous matrix with a row for each problem, or a single row for them all."""
    array = tensor.numpy(force=True)
    if array.shape != event and array.shape != batch + event:
        extra = array.ndim - len(event)
        shared = extra <= 0 or math.prod(array.shape[:extra]) == 1
        shape = ((1,) * len(batch) if shared else batch) + event
        if array.shape != shape[len(shape) - array.ndim :] or array.size != math.prod(shape):
            array = np.broadcast_to(array, shape).copy()
    return np.ascontiguousarray(array).reshape(-1, math.prod(event))


def _limits(bounds: Bounds, dtype: torch.dtype, batch: tuple[int, ...], span: int) -> np.ndarray:
    """The lower and upper bound of each problem. Raises a ValueError if they vary within one."""
    if bounds.lower.ndim == bounds.upper.ndim == 0:
        return _constant_limits(bounds.lower.item(), bounds.upper.item(), dtype)
    sides = [_rows(side, batch, (1,) * span) for side in bounds.representable(dtype)]
    return np.concatenate(np.broadcast_arrays(*sides), -1)


@lru_cache(64)
def _constant_limits(lower: float, upper: float, dtype: torch.dtype) -> np.ndarray:
    return np.array([[side.item() for side in Bounds(lower, upper).representable(dtype)]])
