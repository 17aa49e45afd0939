"""What every law provides.

A law reads some trailing axes of the field, and holds for each index of the axes before them. A linear one,
G u = b + σ_G ε, gives its `rows` of G and leaves the rest to the solvers. Constructors check shapes and
coordinates only, so that most laws can be built inside a traced function.
"""

import copy
import math
from collections.abc import Sequence
from operator import index
from typing import Any, Self

from torch import Tensor

from pdeguard.errors import InputError

from ..arrays import Array, as_real
from ..layout import FieldLayout
from ..postponed import Postponable, postponable
from .equations import Equations, Rows

_SAFE = 1e30  # entries of G within this factor of 1 leave G Σ Gᵀ far from the ends of float64


class Law(Postponable):
    """Something that a field must obey."""

    in_torch = True  # whether it is solved without NumPy, so that `torch.func` can look inside

    def span(self, field: Tensor) -> int:
        """The number of trailing axes of `field` that this law ties together."""
        return 1

    def sizes(self, field: Tensor) -> Tensor | None:
        """The sizes of the cells, where the law knows them. They broadcast to `field`."""
        return None

    def implied(self, field: Tensor) -> list["Law"]:
        """The simpler laws that are part of this one."""
        return []

    def without(self, missing: Tensor) -> Self:
        """The law on the cells of the field that are not `missing`, if it can do without the others."""
        return self

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]] | None:
        """The attributes from which a traced call rebuilds the law, or None if it cannot.

        First those that are tensors, each with the number of axes to which it broadcasts, or None if it
        cannot have a batch. Then the constants, which must also hold for `field` with more axes in front.
        """
        return None


class LinearLaw(Law):
    """G u = total + noise_std ε, with ε standard normal."""

    def __init__(self, total: Array, noise_std: Array) -> None:
        if isinstance(noise_std, float | int) and noise_std < 0:
            raise InputError(f"`noise_std` must not be negative, but is {noise_std:g}.")
        self.total = as_real(total, "total")
        self.noise_std = as_real(noise_std, "noise_std")

    @postponable
    def with_total(self, total: Array) -> Self:
        """The same law with another total, sharing its weights and any factorisation."""
        law = copy.copy(self)
        law.total = as_real(total, "total")
        return law

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the equations that take the place of the law's axes in a field of this `shape`."""
        return ()

    def rows(self, layout: FieldLayout, span: int) -> Rows:
        raise NotImplementedError

    def equations(self, layout: FieldLayout, span: int) -> tuple[Equations, float]:
        """The equations, and the unit by which they were divided: a power of two, and seldom other than 1."""
        rows, shape = self.rows(layout, span), self.row_shape(layout.shape)
        total = layout.finite(rows.where_kept(layout.per_row(self.total, span, "total", shape)), "total")
        std, unit = (
            layout.non_negative(layout.per_row(self.noise_std, span, "noise_std", shape), "noise_std"),
            1.0,
        )
        if (largest := rows.largest()) and not 1 / _SAFE < largest < _SAFE:
            unit = math.ldexp(1.0, math.frexp(largest)[1] - 1)
            rows, total, std = rows.mapped(lambda entries: entries / unit), total / unit, std / unit
        return Equations([rows], total.expand(*layout.batch, -1), std * std, layout.n), unit

    def _state_of_totals(self, field: Tensor) -> dict[str, int | None]:
        axes = field.ndim - self.span(field) + len(self.row_shape(field.shape))
        return {"total": axes, "noise_std": axes}


def axes_from(axis: int, field: Tensor, law: Law) -> int:
    """The number of axes of `field` from `axis` onwards."""
    if not -field.ndim <= axis < field.ndim:
        name = type(law).__name__
        raise InputError(f"{name}'s axis {axis} is not an axis of the field {tuple(field.shape)}.")
    return field.ndim - axis % field.ndim


def axes_holding(cells: int, field: Tensor, name: str) -> int:
    """The number of trailing axes of `field` that hold just so many cells."""
    for span in range(1, field.ndim + 1):
        if math.prod(field.shape[-span:]) == cells:
            return span
    raise InputError(
        f"`{name}` is for {cells} cells, but no trailing axes of the field {tuple(field.shape)} hold so many."
    )


def as_indices(channels: Sequence[Any]) -> tuple[int, ...]:
    try:
        return tuple(index(channel) for channel in channels)
    except TypeError:
        raise InputError(f"Channels are whole numbers, one to an argument, but got {channels!r}.") from None


def channels_among(channels: Sequence[int], count: int) -> list[int]:
    """The chosen channels of an axis of length `count`, as numbers from 0. None chosen means all."""
    chosen = [channel % count for channel in channels if -count <= channel < count]
    if len(set(chosen)) < len(channels):
        raise InputError(
            f"Channels {tuple(channels)} must be different indices of an axis of length {count}."
        )
    return chosen or list(range(count))


def for_each_axis(value: Any, count: int, name: str) -> list:
    several = isinstance(value, list | tuple) or (hasattr(value, "ndim") and value.ndim)
    values = list(value) if several else [value] * count
    if len(values) != count:
        raise InputError(f"`{name}` needs one entry, or one for each of the {count} axes.")
    return values
