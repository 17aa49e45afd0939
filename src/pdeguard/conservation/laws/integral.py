"""Integrals and budgets: Σ wᵢ uᵢ = b, where w holds the sizes of the cells."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pdeguard.errors import InputError, unknown

from .. import grids
from ..arrays import Array, Kind, as_real, broadcast, summary, surely_finite
from ..layout import FieldLayout, align
from ..postponed import postponable
from .base import Law, LinearLaw, for_each_axis
from .equations import Sums

_RULES = {"trapezoid": grids.trapezoid, "cells": grids.cells, "edges": grids.widths}


class Integral(LinearLaw):
    """Σ wᵢ uᵢ = total, over the trailing axes of the field.

    Args:
        coordinates: One array for each integrated axis, in the field's order, ascending or descending.
        total: The integral, in the units of w u. It broadcasts over the axes that are left.
        weights: Cell sizes. With coordinates, a density that multiplies their cell sizes.
        noise_std: σ_G, the standard deviation of `total`, in its units. Zero makes the law exact.
        mask: True for the cells that count. The others may hold NaN.
        rule: What the coordinates are: nodes (`"trapezoid"`), cell centres (`"cells"`) or `"edges"`.
        period: The length of a periodic axis, or one entry for each axis with None where it is not periodic.
        ndim: How many axes are integrated. By default one for each coordinate array, or else
            all the axes of `weights` that `total` does not claim as a batch.
    """

    def __init__(
        self,
        *coordinates: Array,
        total: Array,
        weights: Array = None,
        noise_std: Array = 0.0,
        mask: Array = None,
        rule: str | Sequence[str] = "trapezoid",
        period: float | Sequence[float | None] | None = None,
        ndim: int | None = None,
    ) -> None:
        super().__init__(total, noise_std)
        if not coordinates and weights is None:
            raise InputError("An Integral needs coordinates, as in Integral(x, total=b), or `weights=`.")
        if ndim is not None and ndim < max(1, len(coordinates)):
            raise InputError(f"`ndim` must be at least {max(1, len(coordinates))}, but is {ndim}.")
        self.ndim = ndim or len(coordinates) or None
        factors = _axis_weights(coordinates, rule, period)
        if weights is not None:
            sizes = weights.filled(0) if isinstance(weights, np.ma.MaskedArray) else weights
            factors.append(as_real(sizes, "weights"))
        self.weights = factors[0]
        for factor in factors[1:]:
            broadcast(coordinates=self.weights.shape, weights=factor.shape)
            self.weights = self.weights.to(factor.device) * factor
        self._axes = self.weights.ndim
        if mask is not None:
            counted = as_real(mask, "mask").to(self.weights.device).nan_to_num() != 0
            broadcast(weights=self.weights.shape, mask=counted.shape)
            self._axes = self._axes or counted.ndim
            self.weights = torch.where(counted, self.weights, 0.0)

    def __repr__(self) -> str:
        return f"Integral(weights={summary(self.weights)}, total={summary(self.total)})"

    @classmethod
    def on_sphere(
        cls, latitudes: Array, longitudes: Array, *, total: Array, radius: float = 1.0, **options: Array
    ) -> "Integral":
        """The integral over the last two axes of a latitude-longitude grid.

        Args:
            latitudes, longitudes: The cells' centres in degrees, one 1-D array each.
            total: In the field's units times those of `radius` squared.
            radius: Of the sphere. With 1, the areas are in steradians.
            options: As for `Integral`.
        """
        bands = as_real(grids.latitude_bands(latitudes), "latitudes")
        widths = as_real(grids.longitude_widths(longitudes), "longitudes")
        area = radius**2 * bands[:, None] * widths.to(bands.device)
        density = as_real(options.pop("weights", 1.0), "weights")
        broadcast(grid=area.shape, weights=density.shape)
        return cls(weights=area.to(density.device) * density, total=total, **{"ndim": 2, **options})

    def span(self, field: Tensor) -> int:
        if self.ndim is not None:
            return self.ndim
        claimed = self.total.ndim
        while claimed and self.total.shape[-claimed] == 1:
            claimed -= 1
        return max(1, min(self._axes, field.ndim - claimed))

    def sizes(self, field: Tensor) -> Tensor:
        return self.weights

    def state(self, field: Tensor) -> tuple[dict[str, int | None], dict[str, Any]]:
        return {"weights": field.ndim, **self._state_of_totals(field)}, {"ndim": self.span(field)}

    def rows(self, layout: FieldLayout, span: int) -> Sums:
        weights = layout.flatten(self.weights, "weights")
        weights = layout.finite(weights, "weights", advice="Leave those cells out with `mask=`.")
        return Sums(weights, math.prod(layout.event[:-span]))

    def without(self, missing: Tensor) -> Self:
        """The law on the other cells of the field. A slice with none has nothing to conserve."""
        law, span = copy.copy(self), self.span(missing)
        weights = align(self.weights.to(missing.device), missing.shape, "weights")
        total = align(self.total, missing.shape[:-span], "total", "the shape of the other axes,")
        first = missing[(0,) * (missing.ndim - span)]
        missing = first if (missing == first).all() else missing  # land stays put, so its weights are shared
        law.ndim, law.weights = span, torch.where(missing, 0.0, weights)
        law.total = torch.where(missing.flatten(-span).all(-1), 0.0, total.to(missing.device))
        return law

    def integrate(self, field: Array) -> Array:
        """Σ wᵢ uᵢ of `field`, in float64. Cells of zero weight are not read."""
        u = as_real(field, "field")
        weights, kind = align(self.weights.to(u.device, torch.float64), u.shape, "weights"), Kind.of(field)
        return kind._replace(masked=False).restore(integral(weights, self.span(u), u, masked=kind.masked))


def integral(weights: Tensor, summed: int, u: Tensor, *, masked: bool = False) -> Tensor:
    """Σ wᵢuᵢ over the last `summed` axes, for float64 weights. Cells of zero weight are not read."""
    total = (weights * u).flatten(-summed).sum(-1)
    if surely_finite(total):
        return total
    weights = torch.where(_missing(u, weights, masked), 0.0, weights)
    return (weights * torch.where((weights != 0) | u.isfinite(), u, 0.0)).flatten(-summed).sum(-1)


def on_present_cells(laws: Sequence[Law], field: Tensor, *, masked: bool) -> Sequence[Law]:
    """The laws without the cells that are plainly not part of the field. The same list, if there are none."""

    def present(law: Law) -> Law:
        if not isinstance(law, Integral):
            return law.without(field.isnan()) if masked else law
        if not masked and surely_finite(law.weights):
            return law
        missing = _missing(field, align(law.weights.to(field.device), field.shape, "weights"), masked)
        return law.without(missing) if missing.any() and law.span(field) <= field.ndim else law

    found = [present(law) for law in laws]
    return laws if found == list(laws) else found


def _missing(field: Tensor, weights: Tensor, masked: bool) -> Tensor:
    """The cells that a masked array masks, or that have neither a value nor a weight."""
    return field.isnan() if masked else field.isnan() & weights.isnan()


@postponable
def budget(
    t: Array, *coordinates: Array, initial: Array, flux: Array = 0.0, source: Array = 0.0, **options: Array
) -> Integral:
    """The law ∫ u(t) dx = initial + ∫ (flux + source) dt, for a prediction of shape (..., time, *space).

    Args:
        t: The T times, from that of `initial`.
        coordinates: The spatial axes, as for `Integral`, which also takes `options`.
        initial: The total at the first time, of the batch's shape.
        flux: The net rate of inflow through the boundary: one number, (..., T) values at the times, which
            are integrated by the trapezoid rule, or (..., T - 1) means over the steps.
        source: The rate of production in the whole domain, in the same form.
    """
    times = as_real(t, "t").double()
    if times.ndim == 0 or not (times.diff() > 0).all():
        raise InputError(f"`t` must be an array of increasing times, but is {times.flatten()[:5].tolist()}.")
    start = as_real(initial, "initial").double()
    rates = {"flux": as_real(flux, "flux"), "source": as_real(source, "source")}
    device = next((x.device for x in (start, times, *rates.values()) if not x.is_cpu), start.device)
    steps = times.to(device).diff()
    inflow, made = (
        _step_means(rate.to(device).double(), steps.shape[-1], key) for key, rate in rates.items()
    )
    broadcast(initial=start.shape, flux=inflow.shape[:-1], source=made.shape[:-1], t=steps.shape[:-1])
    gained = torch.nn.functional.pad(((inflow + made) * steps).cumsum(-1), (1, 0))
    return Integral(*coordinates, total=start.to(device)[..., None] + gained, **options)


def _step_means(rate: Tensor, steps: int, name: str) -> Tensor:
    if rate.ndim == 0 or rate.shape[-1] in (1, steps):
        return rate
    if rate.shape[-1] == steps + 1:
        return (rate[..., :-1] + rate[..., 1:]) / 2
    raise InputError(
        f"`{name}` has shape {tuple(rate.shape)}, but its last axis must hold one rate for each of the "
        f"{steps + 1} times or the {steps} steps."
    )


def _axis_weights(coordinates: Sequence[Array], rule: Array, period: Array) -> list[Tensor]:
    """The weights of each axis, shaped to broadcast against the others."""
    count, factors = len(coordinates), []
    rules, periods = for_each_axis(rule, count, "rule"), for_each_axis(period, count, "period")
    for axis, (array, name, length) in enumerate(zip(coordinates, rules, periods, strict=True)):
        if name not in _RULES:
            raise unknown("rule", name, _RULES)
        x = as_real(array, "coordinates")
        sizes = _RULES[name](x) if length is None or name == "edges" else grids.periodic(x, length)
        factors.append(sizes.reshape(*sizes.shape[:-1], *[1] * axis, -1, *[1] * (count - axis - 1)))
    return factors
