"""Laws of one cell at a time: lower ≤ u ≤ upper, and u = value."""

import math
from typing import Any

import torch
from torch import Tensor

from pdeguard.errors import InputError

from ..arrays import Array, as_real, broadcast, carry_gradient, needs_gradient, settled, summary
from .base import Law


class Bounds(Law):
    """lower ≤ u ≤ upper in every cell.

    Args:
        lower, upper: In the field's units. Each is a number, an array that broadcasts to the field, or None.
            An infinite value leaves its cell unbounded on that side.
    """

    def __init__(self, lower: Array = None, upper: Array = None) -> None:
        if lower is None and upper is None:
            raise InputError("Bounds needs `lower`, `upper` or both.")
        self.lower = as_real(-math.inf if lower is None else lower, "lower")
        self.upper = as_real(math.inf if upper is None else upper, "upper")
        broadcast(lower=self.lower.shape, upper=self.upper.shape)
        if isinstance(lower, float | int) and isinstance(upper, float | int) and lower > upper:
            raise InputError(f"No value is at least {lower:g} and at most {upper:g}.")

    def __repr__(self) -> str:
        return f"Bounds(lower={summary(self.lower)}, upper={summary(self.upper)})"

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        return {"lower": field.ndim, "upper": field.ndim}, {}

    def representable(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return representable(self.lower, self.upper, dtype)


class Fixed(Law):
    """u = values wherever `mask` is true, such as on a boundary. Other laws are met by the other cells.

    Args:
        values: A number, or an array that broadcasts to the field. It may be NaN outside the mask.
        mask: Broadcasts to the field. The prediction may be NaN within it.
    """

    def __init__(self, values: Array, mask: Array) -> None:
        if mask is None:
            raise InputError("Fixed needs a `mask`, which is true for the cells that take the values.")
        self.values, self.mask = as_real(values, "values"), as_real(mask, "mask")
        broadcast(values=self.values.shape, mask=self.mask.shape)

    def __repr__(self) -> str:
        return f"Fixed(values={summary(self.values)}, mask={summary(self.mask)})"

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        return {"values": field.ndim, "mask": field.ndim}, {}


def representable(lower: Tensor, upper: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The bounds in float64, moved inwards so that rounding a result to `dtype` cannot cross them."""
    lower, upper = lower.double(), upper.double()
    if not (lower.is_cpu and upper.is_cpu):
        device = upper.device if lower.is_cpu else lower.device
        lower, upper = lower.to(device), upper.to(device)
    if dtype == torch.float64:
        return lower, upper
    low, high = _inwards(lower, 1, dtype), _inwards(upper, -1, dtype)
    if low is lower and high is upper:
        return lower, upper
    return torch.where(low > high, lower, low), torch.where(low > high, upper, high)


def _inwards(bound: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    """A lower bound (`side` 1) rounded up to `dtype`, or an upper one (-1) rounded down."""
    near = bound.detach().to(dtype)
    if settled(near == bound):
        return bound
    further = near.nextafter(torch.full_like(near, side * math.inf))
    inner = torch.where(side * near < side * bound, further, near).double()
    return carry_gradient(inner, bound.nan_to_num()) if needs_gradient(bound) else inner
