"""A run of the compiled kernel on tensors: one total within bounds, under a diagonal or default prior.

The kernel reads matrices with a row for each problem, or a single row for them all. It only ever succeeds or
declines: the general path handles, or explains, whatever it declines.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiled.threads import SEGMENT, by_rows
from ..laws import Bounds

Limits = tuple[Any, Any]  # two arrays, or None twice


class Inputs(NamedTuple):
    mean: Tensor
    variance: Tensor  # not read for a plain array
    weights: Tensor
    total: Tensor
    noise_std: Tensor


@cache
def kernel() -> ModuleType:
    """Numba is slow to import, so the kernel is loaded when it is first run."""
    from ..compiled import single

    return single


class Run:
    """It gives the corrected field, and keeps what the gradient needs."""

    def __init__(self, inputs: Inputs, bounds: Bounds | None, span: int, plain: bool) -> None:
        shape, self.bounds, self.plain = tuple(inputs.mean.shape), bounds, plain
        self.batch, self.event = batch, event = shape[:-span], shape[-span:]
        self.mean, self.v, self.weights = (as_rows(x, batch, event) for x in inputs[:3])
        self.total, self.noise = _column(inputs.total, batch), _column(inputs.noise_std, batch)
        sides = limits(bounds, inputs.mean.dtype, batch, event)
        self.prior = self.mean, self.v, plain or None, self.weights, *sides
        self.out, self.multipliers = np.empty(shape, self.mean.dtype), np.empty(len(self.mean))

    @classmethod
    def solved(cls, inputs: Inputs, bounds: Bounds | None, span: int, *, plain: bool = False) -> "Run | None":
        """The finished run for these inputs, or None if the kernel declines them."""
        try:
            run = cls(inputs, bounds, span, plain)
        except (ValueError, RuntimeError):  # shapes that do not fit, or tensors that hold no data
            return None
        given = *run.prior, run.total, run.noise, run.out.reshape(run.mean.shape), run.multipliers
        if run.mean.shape[1] > 2 * SEGMENT:
            return run if kernel().correct_long_rows(*given) else None
        return run if by_rows(kernel().correct_rows, *given) else None

    def hand_over(self) -> Tensor:
        """The corrected field, which the run then no longer keeps in memory."""
        return torch.from_numpy(vars(self).pop("out"))

    def gradients(self, upstream: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list:
        """Those of Σ upstream · u, for each of the `Inputs` that is wanted."""
        d_mean, d_total = np.empty_like(self.mean), np.empty(len(self.mean))
        d_v = np.zeros(self.v.shape) if wanted[1] and not self.plain else None
        d_weights = np.zeros(self.weights.shape) if wanted[2] else None
        c = as_rows(upstream, self.batch, self.event)
        kernel().pull_back_rows(self.prior, self.noise, self.multipliers, c, d_mean, d_v, d_weights, d_total)
        d_noise = 2 * self.noise[:, 0] * self.multipliers * d_total if wanted[4] else None
        return [
            _from_rows(rows, like, self.batch, self.event) if needed and rows is not None else None
            for rows, like, needed in zip(
                (d_mean, d_v, d_weights, d_total, d_noise), inputs, wanted, strict=True
            )
        ]


def as_rows(tensor: Tensor, batch: tuple[int, ...], event: tuple[int, ...]) -> np.ndarray:
    """A contiguous matrix. Raises a ValueError if the tensor does not broadcast."""
    array = tensor.numpy(force=True)
    if array.shape != event and array.shape != batch + event:
        extra = array.ndim - len(event)
        shared = extra <= 0 or math.prod(array.shape[:extra]) == 1
        shape = ((1,) * len(batch) if shared else batch) + event
        if array.shape != shape[len(shape) - array.ndim :] or array.size != math.prod(shape):
            array = np.broadcast_to(array, shape).copy()
    return np.ascontiguousarray(array).reshape(-1, math.prod(event))


def _from_rows(rows: np.ndarray, like: Tensor, batch: tuple[int, ...], event: tuple[int, ...]) -> Tensor:
    """The gradient for `like`, summed over whatever was broadcast to make its rows."""
    if rows.size == like.numel():
        return torch.from_numpy(rows.reshape(like.shape))
    cells = event if rows.ndim > 1 else ()
    shape = (batch if len(rows) > 1 else (1,) * len(batch)) + cells
    return torch.from_numpy(rows.reshape(shape)).sum_to_size(like.shape)


def _column(tensor: Tensor, batch: tuple[int, ...]) -> np.ndarray:
    return as_rows(tensor.double(), batch, ()) if tensor.ndim else np.array([[tensor.item()]])


def limits(
    bounds: Bounds | None, dtype: torch.dtype, batch: tuple[int, ...], event: tuple[int, ...]
) -> Limits:
    """Each bound as a matrix or, where it is constant within each problem, as a vector."""
    if bounds is None:
        return None, None
    if bounds.lower.ndim == bounds.upper.ndim == 0:
        return _constant_limits(bounds.lower.item(), bounds.upper.item(), dtype)
    lower, upper = bounds.representable(dtype)
    return _limit(lower, batch, event), _limit(upper, batch, event)


def _limit(side: Tensor, batch: tuple[int, ...], event: tuple[int, ...]) -> np.ndarray:
    if not side.ndim:
        return np.array([side.item()])
    constant = math.prod(side.shape[-len(event) :]) == 1
    return as_rows(side, batch, (1,) * len(event))[:, 0] if constant else as_rows(side, batch, event)


@lru_cache(64)
def _constant_limits(lower: float, upper: float, dtype: torch.dtype) -> Limits:
    low, high = (np.array([side.item()]) for side in Bounds(lower, upper).representable(dtype))
    return low, high
