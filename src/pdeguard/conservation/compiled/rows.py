"""Tensors as the loops read them: matrices with a row for each problem, or a single row for them all."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..region import Bounds

Limits = tuple[Any, Any]  # two arrays, or None twice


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


def from_rows(rows: np.ndarray, like: Tensor, batch: tuple[int, ...], event: tuple[int, ...]) -> Tensor:
    """The gradient for `like`, summed over whatever was broadcast to make its rows."""
    if rows.size == like.numel():
        return torch.from_numpy(rows.reshape(like.shape))
    cells = (*event, *rows.shape[2:]) if rows.ndim > 1 else ()
    shape = (batch if len(rows) > 1 else (1,) * len(batch)) + cells
    return torch.from_numpy(rows.reshape(shape)).sum_to_size(like.shape)


def columns(tensors: Sequence[Tensor], batch: tuple[int, ...]) -> np.ndarray:
    """A column for each tensor, which holds one number for each problem."""
    numbers = [x.item() for x in tensors if not x.ndim]
    if len(numbers) == len(tensors):
        return np.array([numbers])
    return stacked([as_rows(x, batch, ())[:, 0] for x in tensors])


def stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The rows of each law along a new second axis, in float64."""
    if sum(map(len, parts)) == len(parts):
        return np.concatenate(parts, dtype=np.float64)[None]
    stack = np.empty((max(map(len, parts)), len(parts), *parts[0].shape[1:]))
    for j, part in enumerate(parts):
        stack[:, j] = part
    return stack


def limits(bounds: Bounds, dtype: torch.dtype, batch: tuple[int, ...], event: tuple[int, ...]) -> Limits:
    """Each bound as a matrix or, where it is constant within each problem, as a vector."""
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
