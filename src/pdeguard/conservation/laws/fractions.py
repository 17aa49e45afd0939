"""Fractions: Σ_c u_c = 1 and u_c ≥ 0 in every cell, over some channels c."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..arrays import Array, as_real
from ..layout import FieldLayout, align
from .base import Law, LinearLaw, as_indices, axes_from, channels_among
from .bounds import Bounds
from .equations import ChannelSums


class Fractions(LinearLaw):
    """In every cell, the channels lie between 0 and 1 and sum to 1. A plain array is clipped and rescaled.

    Args:
        channels: Indices along `axis`. All of them by default.
        axis: The field's axis of channels.
        mask: True for the cells that count. It broadcasts to the field without `axis`. The others may be NaN.
    """

    def __init__(self, *channels: int, axis: int, mask: Array = None) -> None:
        super().__init__(1.0, 0.0)
        self.channels, self.axis = as_indices(channels), axis
        self.mask = as_real(1.0 if mask is None else mask, "mask")

    def __repr__(self) -> str:
        return f"Fractions({''.join(f'{channel}, ' for channel in self.channels)}axis={self.axis})"

    def span(self, field: Tensor) -> int:
        return axes_from(self.axis, field, self)

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[self.axis % len(shape) + 1 :])

    def implied(self, field: Tensor) -> list[Law]:
        return [Bounds(torch.where(self._counted(field.shape, field.device), 0.0, -math.inf))]

    def without(self, missing: Tensor) -> Self:
        law, counted = copy.copy(self), self._counted(missing.shape, missing.device)
        law.mask = (counted & ~missing).any(self.axis).double()
        return law

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        tensors = {"mask": field.ndim - 1, **self._state_of_totals(field)}
        return tensors, {"channels": self.channels, "axis": -self.span(field)}

    def rows(self, layout: FieldLayout, span: int) -> ChannelSums:
        weights = layout.flatten(self._counted(layout.shape, layout.device), "mask")
        return ChannelSums(
            weights, *(math.prod(x) for x in (layout.event[:-span], self.row_shape(layout.shape)))
        )

    def capped(self, fields: Tensor, span: int) -> Tensor:
        """A field or a stack of them, where rounding has left no fraction above 1."""
        excess = (fields.detach() - 1).nan_to_num(0.0).relu()
        return fields - excess * ((excess < 1e-9) & self._counted(fields.shape, fields.device, -span))

    def _counted(self, shape: Sequence[int], device: torch.device, axis: int | None = None) -> Tensor:
        axis = (self.axis if axis is None else axis) % len(shape)
        chosen = torch.zeros(shape[axis], dtype=torch.bool)
        chosen[channels_among(self.channels, shape[axis])] = True
        cells = (*shape[:axis], *shape[axis + 1 :])
        mask = align(self.mask.to(device), cells, "mask", "the field's shape without its channels,")
        return (mask.nan_to_num() != 0).unsqueeze(axis) & chosen.to(device).reshape(
            -1, *[1] * len(shape[axis + 1 :])
        )
