"""Laws uᵢ ≤ uⱼ between indices of one axis: monotone profiles, and channels that bound one another."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pdeguard.errors import InputError, unknown

from .base import Law, as_indices, axes_from, channels_among


class OrderLaw(Law):
    in_torch = False
    axis: int

    def span(self, field: Tensor) -> int:
        return axes_from(self.axis, field, self)

    def chain(self, count: int) -> Sequence[int]:
        """The indices that it orders along an axis of length `count`, from the least value up."""
        raise NotImplementedError


class Monotone(OrderLaw):
    """The field never rises, or never falls, as an index grows.

    Args:
        direction: `"decreasing"` or `"increasing"`. Neighbours may be equal.
        axis: The axis of the field along which that holds.
    """

    def __init__(self, direction: str = "decreasing", *, axis: int = -1) -> None:
        if direction not in ("decreasing", "increasing"):
            raise unknown("direction", str(direction), ["decreasing", "increasing"])
        self.direction, self.axis = direction, axis

    def __repr__(self) -> str:
        return f"Monotone({self.direction!r}, axis={self.axis})"

    def chain(self, count: int) -> Sequence[int]:
        return range(count)[:: 1 if self.direction == "increasing" else -1]

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        return {}, {"direction": self.direction, "axis": -self.span(field)}


class Ordered(OrderLaw):
    """In every cell, each of the channels is at most the next: `Ordered(frozen, all_rain, axis=1)`.

    Args:
        channels: Two or more indices along `axis`, from the least to the greatest.
        axis: The field's axis of channels.
    """

    def __init__(self, *channels: int, axis: int) -> None:
        self.channels, self.axis = as_indices(channels), axis
        if len(channels) < 2:
            raise InputError("Ordered needs two or more channels, as in Ordered(0, 1, axis=1) for u₀ ≤ u₁.")

    def __repr__(self) -> str:
        return f"Ordered({', '.join(map(str, self.channels))}, axis={self.axis})"

    def chain(self, count: int) -> Sequence[int]:
        return channels_among(self.channels, count)

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        return {}, {"channels": self.channels, "axis": -self.span(field)}
