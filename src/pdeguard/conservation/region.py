"""Inequality laws, and the nearest point of the region that they allow."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError, unknown

from .arrays import Array, as_real, broadcast, carry_gradient, needs_gradient, settled, summary
from .laws import Law
from .layout import Layout, subset

__all__ = ["Bounds", "Monotone"]


class Bounds(Law):
    """lower ≤ u ≤ upper in every cell. Each is a number, or an array that broadcasts to the field."""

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

    def representable(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The bounds in float64, moved inwards so that rounding a result to `dtype` cannot cross them."""
        lower, upper = self.lower.double(), self.upper.double()
        if not (lower.is_cpu and upper.is_cpu):
            device = upper.device if lower.is_cpu else lower.device
            lower, upper = lower.to(device), upper.to(device)
        if dtype == torch.float64:
            return lower, upper
        low, high = _round_up(lower, dtype), -_round_up(-upper, dtype)
        return torch.where(low > high, lower, low), torch.where(low > high, upper, high)


class Monotone(Law):
    """The field never rises (`"decreasing"`) or never falls (`"increasing"`) as the index of `axis` grows."""

    def __init__(self, direction: str = "decreasing", *, axis: int = -1) -> None:
        if direction not in ("decreasing", "increasing"):
            raise unknown("direction", str(direction), ["decreasing", "increasing"])
        self.direction, self.axis = direction, axis

    def __repr__(self) -> str:
        return f"Monotone({self.direction!r}, axis={self.axis})"

    def span(self, field: Tensor) -> int:
        if not -field.ndim <= self.axis < field.ndim:
            raise InputError(f"Monotone's axis {self.axis} is not an axis of the field {tuple(field.shape)}.")
        return field.ndim - self.axis % field.ndim

    def chains(self, layout: Layout, span: int) -> Tensor:
        """The cells of each profile, from its low end to its high end."""
        cells = torch.arange(layout.n, device=layout.device).reshape(layout.event).movedim(-span, -1)
        cells = cells.reshape(-1, layout.event[-span])
        return cells.flip(-1) if self.direction == "decreasing" else cells.contiguous()


class Face:
    """A projection onto the region: its `point`, and the face of the region on which that lies."""

    def __init__(self, point: Tensor, free: Tensor, pools: tuple[Tensor, Tensor] | None = None) -> None:
        self.point, self.free = point, free
        self.pools = pools  # for each cell: the label of its run of equal values, and its share of that run

    def tangent(self, x: Tensor) -> Tensor:
        """P x, where P is the Jacobian of the projection."""
        if self.pools is not None:
            labels, terms = torch.broadcast_tensors(self.pools[0], self.pools[1] * x)
            x = _pool(terms, labels, "sum")
        return torch.where(self.free, x, 0.0)


class Region:
    """The fields within all the bounds, and monotone along `chains` if there are any."""

    def __init__(
        self,
        bounds: Sequence[Bounds],
        chains: Tensor | None,
        layout: Layout,
        dtype: torch.dtype,
        absent: Tensor,
    ) -> None:
        lower = layout.flatten(torch.full((), -math.inf, device=layout.device), "lower")
        upper = -lower
        for law in bounds:
            low, high = law.representable(dtype)
            lower = torch.maximum(lower, layout.flatten(low, "lower"))
            upper = torch.minimum(upper, layout.flatten(high, "upper"))
        self.chains = chains
        if not settled(~absent):
            lower, upper = torch.where(absent, -math.inf, lower), torch.where(absent, math.inf, upper)
        lower, upper = torch.broadcast_tensors(self.rising(lower), -self.rising(-upper, backwards=True))
        room = (lower <= upper) & (lower < math.inf) & (upper > -math.inf)
        if layout.strict and not room.all():
            raise InputError(
                f"The bounds leave no room in {int((~room).sum())} of {room.numel()} cells: the first must "
                f"be at least {lower[~room][0]:g} and at most {upper[~room][0]:g}."
            )
        self.lower, self.upper = (layout.admit(side, room, "bounds", "crossed") for side in (lower, upper))

    def among(self, chosen: Tensor) -> "Region":
        """The region of the chosen problems, along one axis."""
        region = copy.copy(self)
        region.lower, region.upper = subset(self.lower, chosen), subset(self.upper, chosen)
        return region

    def rising(self, x: Tensor, *, backwards: bool = False) -> Tensor:
        """The running maximum of `x` along the chains."""
        if self.chains is None:
            return x
        chains = self.chains.flip(-1) if backwards else self.chains
        return x.index_copy(-1, chains.flatten(), x[..., chains].cummax(-1).values.flatten(-2))

    def nearest(self, y: Tensor, variance: Tensor) -> Face:
        """Minimises Σ (uᵢ - yᵢ)² / varianceᵢ over the region."""
        if self.chains is None:
            below, above = y <= self.lower, y >= self.upper  # a cell on its bound is held, with no gradient
            return Face(torch.where(below, self.lower, torch.where(above, self.upper, y)), ~(below | above))
        from .compiled.pooling import pool_adjacent

        relative = variance / variance.detach().amax(-1, keepdim=True).clamp(min=1e-300)
        y, weight, lower, upper = torch.broadcast_tensors(
            y, 1 / relative.clamp(min=1e-100), self.lower, self.upper
        )
        y_, weight_, lower_, upper_ = (_matrix(x) for x in (y, weight, lower, upper))
        found = pool_adjacent(y_, weight_, lower_, upper_, self.chains.cpu().numpy())
        point, labels, free = (torch.from_numpy(x).reshape(y.shape).to(y.device) for x in found)
        face = Face(point, free, (labels, weight / _pool(weight, labels, "sum")))
        if needs_gradient(y, weight, lower, upper):
            floor, ceiling = _pool(lower, labels, "amax"), _pool(upper, labels, "amin")
            held = torch.where(free, 0.0, torch.where(point == floor, floor, ceiling))
            face.point = carry_gradient(point, face.tangent(y) + held)
        return face


def _matrix(x: Tensor) -> np.ndarray:
    return x.reshape(-1, x.shape[-1]).contiguous().numpy(force=True)


def _pool(x: Tensor, labels: Tensor, reduction: str) -> Tensor:
    """Gives each cell the reduction of `x` over the cells that share its label."""
    return torch.zeros_like(x).scatter_reduce(-1, labels, x, reduction, include_self=False).gather(-1, labels)


def _round_up(bound: Tensor, dtype: torch.dtype) -> Tensor:
    near = bound.detach().to(dtype)
    if settled(near == bound):
        return bound
    above = torch.where(near < bound, near.nextafter(torch.full_like(near, math.inf)), near).double()
    return carry_gradient(above, bound.nan_to_num()) if needs_gradient(bound) else above
