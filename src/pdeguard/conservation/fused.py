"""The commonest update, in one compiled loop on the CPU: one integral, a diagonal prior, constant bounds.

The loop reads each array in its own precision and makes no temporaries. It only ever reports success or
declines: the general path handles, or explains, whatever it declines.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .arrays import needs_gradient
from .laws import Integral, Law
from .region import Bounds


def fused_mean(field: Tensor, variance: Tensor | None, laws: Sequence[Law]) -> Tensor | None:
    """The corrected field, or None. With no `variance`, the prior is that of a plain array."""
    integrals = [law for law in laws if isinstance(law, Integral)]
    bounds = [law for law in laws if isinstance(law, Bounds)]
    if (
        len(integrals) != 1
        or len(bounds) > 1
        or len(laws) != 1 + len(bounds)
        or torch.compiler.is_compiling()
    ):
        return None
    law, sides = integrals[0], [side for box in bounds for side in (box.lower, box.upper)]
    per_cell = [field, law.weights, field if variance is None else variance]
    tensors = [*per_cell, law.total, law.noise_std, *sides]
    if needs_gradient(*tensors) or not all(
        x.is_cpu and x.dtype in (torch.float32, torch.float64) for x in tensors
    ):
        return None
    span = law.span(field)
    if span > field.ndim or any(side.ndim for side in sides):
        return None
    batch, event = tuple(field.shape[:-span]), tuple(field.shape[-span:])
    try:
        mean, weights, v = (_rows(x, batch, event) for x in per_cell)
        total, noise = (_rows(x.double(), batch, ())[:, 0] for x in (law.total, law.noise_std))
    except ValueError:
        return None
    limits = tuple(side.item() for side in bounds[0].representable(field.dtype)) if bounds else None

    from .kernels import correct_rows

    out = np.empty_like(mean)
    if not correct_rows(mean, v, True if variance is None else None, weights, total, noise, limits, out):
        return None
    return torch.from_numpy(out.reshape(field.shape))


def _rows(tensor: Tensor, batch: tuple[int, ...], event: tuple[int, ...]) -> np.ndarray:
    """A contiguous matrix with a row for each problem, or a single row for them all."""
    array = tensor.numpy(force=True)
    shared = array.ndim <= len(event) or math.prod(array.shape[: array.ndim - len(event)]) == 1
    shape = (1,) * min(len(batch), array.ndim - len(event)) + event if shared else batch + event
    if array.shape != shape:
        array = np.broadcast_to(array, shape).copy()
    return np.ascontiguousarray(array).reshape(-1, math.prod(event))
