"""Brings tensors to the compiled loops as matrices with a row for each problem, and their gradients back."""

import math
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..region import Bounds
from .threads import SEGMENT, by_rows

Gradients = list[Any]  # an array for each input, or None where it is not wanted
Limits = tuple[Any, Any]  # two arrays, or None twice

MOST_SUMS = 16
MOST_RANK = 64  # past which torch's matrix products are faster


def solved(
    inputs: Sequence[Tensor],
    bounds: Bounds | None,
    span: int,
    *,
    plain: bool = False,
    factor: Tensor | None = None,
    thin: float = 0.0,
) -> "Loop | None":
    """The loop for these inputs once it has run, or None if it declines them."""
    loop: Loop
    try:
        if factor is None:
            loop = (
                SingleLoop(inputs, bounds, span, plain)
                if len(inputs) == 5
                else JointLoop(inputs, bounds, span)
            )
        elif bounds is not None and factor.shape[-1] <= MOST_RANK:
            loop = LowRankLoop(inputs, bounds, span, factor, thin)
        else:
            return None
    except (ValueError, RuntimeError):  # shapes that do not fit, or tensors that hold no data
        return None
    return loop if loop.run() else None


class Loop:
    """`inputs` are the field and its variance, then the weights, total and noise of each sum."""

    multipliers: np.ndarray
    plain = False

    def __init__(self, inputs: Sequence[Tensor], bounds: Bounds | None, span: int) -> None:
        self.shape, self.bounds = tuple(inputs[0].shape), bounds
        self.batch, self.event = batch, event = self.shape[:-span], self.shape[-span:]
        self.mean, self.v, *self.weights = [_rows(x, batch, event) for x in (*inputs[:2], *inputs[2::3])]
        self.total, self.noise = _columns(inputs[3::3], batch), _columns(inputs[4::3], batch)
        self.limits: Limits = (
            (None, None) if bounds is None else _limits(bounds, inputs[0].dtype, batch, event)
        )
        self.out = np.empty(self.shape, self.mean.dtype)

    def run(self) -> bool:
        """Fills `out`, or declines."""
        raise NotImplementedError

    def pull_back(self, c: np.ndarray, wanted: Sequence[bool]) -> Gradients:
        """The gradient of Σ c u for each input, by rows."""
        raise NotImplementedError

    def result(self) -> Tensor:
        return torch.from_numpy(vars(self).pop("out"))

    def gradients(self, upstream: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list:
        found = self.pull_back(_rows(upstream, self.batch, self.event), wanted)
        return [
            self._summed(rows, like) if rows is not None and needed else None
            for rows, like, needed in zip(found, inputs, wanted, strict=True)
        ]

    def _summed(self, rows: np.ndarray, like: Tensor) -> Tensor:
        """Undoes `_rows`, by summing over what it broadcast."""
        if rows.size == like.numel():
            return torch.from_numpy(rows.reshape(like.shape))
        cells = (*self.event, *rows.shape[2:]) if rows.ndim > 1 else ()
        shape = (self.batch if len(rows) > 1 else (1,) * len(self.batch)) + cells
        return torch.from_numpy(rows.reshape(shape)).sum_to_size(like.shape)


class SingleLoop(Loop):
    def __init__(self, inputs: Sequence[Tensor], bounds: Bounds | None, span: int, plain: bool) -> None:
        super().__init__(inputs, bounds, span)
        self.plain = plain

    def run(self) -> bool:
        self.multipliers = np.empty(len(self.mean))
        single, out = _module("single"), self.out.reshape(self.mean.shape)
        given = self.mean, self.v, self.plain or None, *self.weights, self.total, self.noise, *self.limits
        if math.prod(self.event) > 2 * SEGMENT:
            return single.correct_long_rows(*given, out, self.multipliers)
        return by_rows(single.correct_rows, 1, *given, out, self.multipliers)

    def pull_back(self, c: np.ndarray, wanted: Sequence[bool]) -> Gradients:
        d_mean, d_total = np.empty_like(self.mean), np.empty(len(self.mean))
        d_v = np.zeros(self.v.shape) if wanted[1] and not self.plain else None
        d_weights = np.zeros(self.weights[0].shape) if wanted[2] else None
        _module("single").pull_back_rows(
            *(self.mean, self.v, self.plain or None, *self.weights, self.noise, *self.limits),
            *(self.multipliers, c, d_mean, d_v, d_weights, d_total),
        )
        d_noise = 2 * self.noise[:, 0] * self.multipliers * d_total if wanted[4] else None
        return [d_mean, d_v, d_weights, d_total, d_noise]


class JointLoop(Loop):
    def run(self) -> bool:
        rows, m = len(self.mean), len(self.weights)
        self.matrix = _stacked(self.weights)
        self.multipliers, self.curvatures = np.zeros((rows, m)), np.empty((rows, m, m))
        return by_rows(
            *(_module("joint").correct_rows_jointly, 2 * m),
            *(self.mean, self.v, self.matrix, self.total, self.noise, *self.limits),
            *(self.out.reshape(self.mean.shape), self.multipliers, self.curvatures),
        )

    def pull_back(self, c: np.ndarray, wanted: Sequence[bool]) -> Gradients:
        return self._through_projection(self.mean, c, wanted)

    def _through_projection(self, centre: np.ndarray, c: np.ndarray, wanted: Sequence[bool]) -> Gradients:
        """The formulas of `pull_back_rows`, with a vector ν."""
        lower, upper = (
            otherwise if side is None else side.reshape(len(side), -1)
            for side, otherwise in zip(self.limits, (-np.inf, np.inf), strict=True)
        )
        pull = (self.multipliers[:, None] @ self.matrix)[:, 0]
        y = centre - self.v * pull
        free = (lower < y) & (y < upper)
        nu = np.linalg.solve(self.curvatures, self.matrix @ (c * free * self.v)[..., None])[..., 0]
        r = free * (c - (nu[:, None] @ self.matrix)[:, 0])
        found: Gradients = [r, -pull * r if wanted[1] else None]
        if not any(wanted[2:]):
            return found + [None] * len(wanted[2:])
        for j, (own, noise) in enumerate(zip(self.multipliers.T, self.noise.T, strict=True)):
            d_weights = d_noise = None
            if wanted[2 + 3 * j]:
                d_weights = -own[:, None] * self.v * r - nu[:, j, None] * y.clip(lower, upper)
            if wanted[4 + 3 * j]:
                d_noise = 2 * noise * own * nu[:, j]
            found += d_weights, nu[:, j], d_noise
        return found


class LowRankLoop(JointLoop):
    """Projects μ + U z, at the best z. All is float64, since each signature takes seconds to compile."""

    def __init__(
        self, inputs: Sequence[Tensor], bounds: Bounds, span: int, factor: Tensor, thin: float
    ) -> None:
        super().__init__(inputs, bounds, span)
        self.thin, (n, k) = thin, (self.mean.shape[1], factor.shape[-1])
        self.mean, self.v = self.mean.astype(float, copy=False), self.v.astype(float, copy=False)
        self.factor = _rows(factor, self.batch, (*self.event, k)).astype(float, copy=False).reshape(-1, n, k)

    def run(self) -> bool:
        rows, m, (n, k) = len(self.mean), len(self.weights), self.factor.shape[1:]
        sides = [side if side.ndim == 2 else side[:, None].repeat(n, 1) for side in self.limits]
        self.matrix, self.u = _stacked(self.weights), np.empty((rows, n))
        self.multipliers, self.curvatures = np.empty((rows, m)), np.empty((rows, m, m))
        self.shifts, self.hessians = np.zeros((rows, k)), np.empty((rows, k, k))
        if not by_rows(
            *(_module("low_rank").correct_correlated_rows, 10 * k),
            *(self.mean, self.v, self.factor, self.matrix, self.total, self.noise, *sides, self.thin),
            *(self.u, self.multipliers, self.curvatures, self.shifts, self.hessians),
        ):
            return False
        with np.errstate(over="ignore"):
            self.out[...] = self.u.reshape(self.shape)
        return self.out.itemsize == 8 or bool(np.isfinite(self.out).all())

    def pull_back(self, c: np.ndarray, wanted: Sequence[bool]) -> Gradients:
        """z solves z + Uᵀ p = 0, with p = (μ + U z - u) / v. ζ is the adjoint of that equation.

        The last gradient is that of U.
        """
        centre = self.mean + (self.factor @ self.shifts[..., None])[..., 0]
        through_z = self._through_projection(centre, c, [True, False])[0][:, None] @ self.factor
        zeta = np.linalg.solve(self.hessians, through_z.swapaxes(1, 2))
        inverse = 1 / np.where(self.v > 0, self.v, np.inf)
        p, q = (centre - self.u) * inverse, (self.factor @ zeta)[..., 0] * inverse
        r, d_v, *rest = self._through_projection(centre, c + q, wanted[:-1])
        d_factor = (
            (r - q)[..., None] * self.shifts[:, None] - p[..., None] * zeta.swapaxes(1, 2)
            if wanted[-1]
            else None
        )
        return [r - q, d_v + p * q if wanted[1] else None, *rest, d_factor]


@lru_cache
def _module(name: str) -> ModuleType:
    """Numba is slow to import, so a module of loops is loaded when it is first run."""
    return import_module(f"{__package__}.{name}")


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


def _columns(tensors: Sequence[Tensor], batch: tuple[int, ...]) -> np.ndarray:
    """A column for each tensor, with a row for each problem or a single row for them all."""
    numbers = [x.item() for x in tensors if not x.ndim]
    if len(numbers) == len(tensors):
        return np.array([numbers])
    return _stacked([_rows(x, batch, ())[:, 0] for x in tensors])


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The rows of each law along a new second axis, in float64."""
    if sum(map(len, parts)) == len(parts):
        return np.concatenate(parts, dtype=np.float64)[None]
    stack = np.empty((max(map(len, parts)), len(parts), *parts[0].shape[1:]))
    for j, part in enumerate(parts):
        stack[:, j] = part
    return stack


def _limits(bounds: Bounds, dtype: torch.dtype, batch: tuple[int, ...], event: tuple[int, ...]) -> Limits:
    """Each bound as a matrix or, where it is constant within each problem, as a vector."""
    if bounds.lower.ndim == bounds.upper.ndim == 0:
        return _constant_limits(bounds.lower.item(), bounds.upper.item(), dtype)
    lower, upper = (
        _rows(side, batch, (1,) * len(event))[:, 0]
        if math.prod(side.shape[-len(event) :]) == 1
        else _rows(side, batch, event)
        for side in bounds.representable(dtype)
    )
    return lower, upper


@lru_cache(64)
def _constant_limits(lower: float, upper: float, dtype: torch.dtype) -> Limits:
    low, high = (np.array([side.item()]) for side in Bounds(lower, upper).representable(dtype))
    return low, high
