"""The public laws: those of `conservation`, which here also remember the labels of their arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from pdeguard import conservation
from pdeguard.conservation import grids
from pdeguard.conservation.arrays import Array
from pdeguard.errors import InputError

from .deferred import Deferring, is_deferred, is_lazy
from .labels import Dims, Labels, arranged, labels_of, union
from .update import divergence_labelled, integrate_labelled


class Integral(Deferring, conservation.Integral):
    __doc__ = f"""{(conservation.Integral.__doc__ or "").rstrip()}
        over: For labelled arrays, the dimensions that are integrated. By default those of the coordinates,
            or else those of `weights` and the field's horizontal ones, less those of `total`.
    """

    labels: Mapping[str, Labels | None]
    over: Dims = ()
    each: Dims = ()  # along which `cell_weights` says that each place has its own total
    masked_along: Dims = ()  # which only the mask has

    def __init__(
        self,
        *coordinates: Array,
        total: Array,
        weights: Array = None,
        noise_std: Array = 0.0,
        mask: Array = None,
        over: Hashable | Sequence[Hashable] = (),
        **options: Any,
    ) -> None:
        self.labels = {"total": labels_of(total), "noise_std": labels_of(noise_std), "weights": None}
        if over:
            self.over = tuple(over) if isinstance(over, list | tuple) else (over,)
        grid, factors = (*coordinates, weights, mask), []
        if any(labels_of(array) is not None for array in grid):
            axes = _axes_of(coordinates)
            self.each = tuple(getattr(weights, "attrs", {}).get("each", "").split())
            self.masked_along = tuple(set(union([mask]).dims) - set(union([*coordinates, weights]).dims))
            self.labels["weights"] = labels = union(grid, axes)
            if ndim := options.get("ndim"):
                axes = labels.dims[-ndim:]
            self.over = self.over or axes
            batch = labels.dims[: len(labels.dims) - len(coordinates)]
            coordinates = tuple(
                x if x.ndim == 1 else arranged(x, labels.along((*batch, x.dims[-1])), "coordinates")
                for x in coordinates
            )
            weights = arranged(weights, labels, "weights", lazily=True)
            mask = arranged(mask, labels, "mask", lazily=True)
            if is_lazy(weights) or is_lazy(mask):
                factors, weights, mask = [weights, mask], 1.0, None
        now = 0.0 if is_deferred(total) else total
        super().__init__(*coordinates, total=now, weights=weights, noise_std=noise_std, mask=mask, **options)
        if is_deferred(total):
            self.defer("total", total.data)
        if factors:
            self.defer("weights", product := _lazy_product(self.weights, *factors))
            self._axes = product.ndim

    @classmethod
    def on_sphere(
        cls, latitudes: Array, longitudes: Array, *, total: Array, radius: float = 1.0, **options: Array
    ) -> conservation.Integral:
        """The integral over a latitude-longitude grid.

        Args:
            latitudes, longitudes: The cells' centres in degrees, (n,) and (m,). Unless they are DataArrays,
                these are the field's last two axes.
            total: In the field's unit times that of `radius` squared. It broadcasts over the batch.
            radius: Of the sphere, such as 6.371e6 m for the Earth.
            options: As for `Integral`. Any `weights` multiply the areas.
        """
        if labels_of(latitudes) is None or labels_of(longitudes) is None:
            return super().on_sphere(latitudes, longitudes, total=total, radius=radius, **options)
        bands = latitudes.copy(data=grids.latitude_bands(latitudes))
        area = radius**2 * bands * longitudes.copy(data=grids.longitude_widths(longitudes))
        return cls(weights=area * options.pop("weights", 1.0), total=total, **{"over": area.dims, **options})

    def with_total(self, total: Array) -> Self:
        law = super().with_total(0.0 if is_deferred(total) else total)
        law.labels = {**self.labels, "total": labels_of(total)}
        if is_deferred(total):
            law.defer("total", total.data)
        return law

    def integrate(self, field: Array) -> Array:
        """Σ wᵢ uᵢ of `field`, in float64. A DataArray is met by name, and its NaN are left out."""
        return super().integrate(field) if labels_of(field) is None else integrate_labelled(self, field)


class Bounds(Deferring, conservation.Bounds):
    __doc__ = conservation.Bounds.__doc__

    def __init__(self, lower: Array = None, upper: Array = None) -> None:
        sides = {"lower": lower, "upper": upper}
        later = {name: side.data for name, side in sides.items() if is_deferred(side)}
        super().__init__(**sides | dict.fromkeys(later, np.zeros(())))
        for name, side in later.items():
            self.defer(name, side)
        self.labels = {"lower": labels_of(lower), "upper": labels_of(upper)}


class Fixed(Deferring, conservation.Fixed):
    __doc__ = conservation.Fixed.__doc__

    def __init__(self, values: Array, mask: Array) -> None:
        labels = union([values, mask])
        both = labels_of(values) is not None and labels_of(mask) is not None
        given = {"values": values, "mask": mask}
        super().__init__(**{name: arranged(x, labels, name) for name, x in given.items()} if both else given)
        self.labels = {name: labels if both else labels_of(x) for name, x in given.items()}


class _OnChannels:
    """A law whose axis of channels may be a dimension's name, and whose channels may then be its labels."""

    named: tuple[Hashable, Sequence[Any]] | None = None

    def _as_positions(self, channels: Sequence[Any], axis: int | str) -> tuple[Sequence[Any], int]:
        if not isinstance(axis, str):
            return channels, axis
        self.named = axis, channels
        return range(len(channels)), -1

    def span(self, field: Array) -> int:
        if self.named:
            raise InputError(f"The axis {self.named[0]!r} has a name, so the field must be a DataArray.")
        return super().span(field)  # type: ignore[misc]


_BY_NAME = "For a DataArray, `axis` may be the name of a dimension, and the channels its labels."


class Ordered(_OnChannels, conservation.Ordered):
    __doc__ = f"{conservation.Ordered.__doc__}\n    {_BY_NAME}"

    def __init__(self, *channels: Any, axis: int | str) -> None:
        positions, number = self._as_positions(channels, axis)
        super().__init__(*positions, axis=number)


class Fractions(_OnChannels, Deferring, conservation.Fractions):
    __doc__ = f"{conservation.Fractions.__doc__}\n    {_BY_NAME}"

    def __init__(self, *channels: Any, axis: int | str, mask: Array = None) -> None:
        positions, number = self._as_positions(channels, axis)
        super().__init__(*positions, axis=number, mask=mask)
        self.labels = {"mask": labels_of(mask)}


class DivergenceFree(Deferring, conservation.DivergenceFree):
    __doc__ = f"""{(conservation.DivergenceFree.__doc__ or "").rstrip()}
        component: With coordinates that are DataArrays, the field's dimension of components. By default the
            only other one that has as many entries as the grid has axes.
    """

    labels: dict[str, Labels | None]
    on: Labels | None = None  # the grid's dimensions, where they are named

    def __init__(self, *coordinates: Array, component: Hashable | None = None, **options: Any) -> None:
        self.component, self.labels = component, {}
        if any(labels_of(x) is not None for x in coordinates):
            self.on = union(coordinates, _axes_of(coordinates))
        for name, option in {"obstacles": "obstacles", "density": "density", "total": "source"}.items():
            if option in options:
                options[option], self.labels[name] = self._on_grid(options[option], option)
        super().__init__(*coordinates, **options)

    def with_total(self, total: Array) -> Self:
        source, labels = self._on_grid(total, "source")
        law = super().with_total(source)
        law.labels = {**self.labels, "total": labels}
        return law

    def divergence(self, field: Array) -> Array:
        """∇ · (density u) of `field`, in float64 and 0 in cells left out. A DataArray is met by name."""
        return super().divergence(field) if labels_of(field) is None else divergence_labelled(self, field)

    def _on_grid(self, array: Array, name: str) -> tuple[Array, Labels | None]:
        """`array` with the grid's dimensions last, as a plain field has them, and its labels then."""
        if (own := labels_of(array)) is None or self.on is None:
            return array, own
        labels = Labels(union([array], self.on.dims).dims, {**own.indexes, **self.on.indexes})
        return arranged(array, labels, name), labels


def budget(
    t: Array, *coordinates: Array, initial: Array, flux: Array = 0.0, source: Array = 0.0, **options: Array
) -> Integral:
    rates = {"flux": flux, "source": source}
    if labels_of(t) is None:
        total = conservation.budget(t, initial=initial, weights=1.0, **rates).total
        return Integral(*coordinates, total=total, **options)
    if t.dtype.kind not in "iuf":
        raise InputError("`t` must be numbers in the unit of the rates, such as seconds since the start.")
    labels = union([t, initial, flux, source], t.dims)
    batch = labels.along(labels.dims[:-1])
    steps = Labels(labels.dims, {dim: labels.indexes[dim] for dim in batch.dims if dim in labels.indexes})
    rates = {name: arranged(rate, steps, name) for name, rate in rates.items()}
    total = conservation.budget(t, initial=arranged(initial, batch, "initial"), weights=1.0, **rates).total
    law = Integral(*coordinates, total=total, **options)
    law.labels = {**law.labels, "total": labels}
    return law


budget.__doc__ = conservation.budget.__doc__


def _lazy_product(sizes: Array, weights: Array, mask: Array) -> Array:
    """The weights of `conservation.Integral`, where `weights` or `mask` is a Dask array."""
    weights, mask = (x if is_lazy(x) else np.asarray(1.0 if x is None else x) for x in (weights, mask))
    return np.where((mask != 0) & (mask == mask), weights * sizes.numpy(force=True), 0.0)


def _axes_of(coordinates: Sequence[Array]) -> Dims:
    """The dimension that each coordinate array runs along."""
    if any(labels_of(x) is None for x in coordinates):
        raise InputError("With labelled arrays in a law, every coordinate must be a DataArray too.")
    return tuple(x.dims[-1] for x in coordinates)
