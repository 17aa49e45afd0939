"""The public laws: those of `conservation`, which here also remember the labels of their arguments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

from pdeguard import conservation
from pdeguard.conservation import grids
from pdeguard.conservation.arrays import Array
from pdeguard.errors import InputError

from .labels import Dims, Labels, arranged, labels_of, union


class Integral(conservation.Integral):
    __doc__ = f"""{(conservation.Integral.__doc__ or "").rstrip()}
        over: For labelled arrays, the dimensions that are integrated. By default those of the coordinates,
            or else those of `weights` and the field's horizontal ones, less those of `total`.
    """

    labels: Mapping[str, Labels | None]
    over: Dims = ()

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
        grid = (*coordinates, weights, mask)
        if any(labels_of(array) is not None for array in grid):
            axes = _axes_of(coordinates)
            self.labels["weights"] = labels = union(grid, axes)
            if ndim := options.get("ndim"):
                axes = labels.dims[-ndim:]
            self.over = self.over or axes
            batch = labels.dims[: len(labels.dims) - len(coordinates)]
            coordinates = tuple(
                x if x.ndim == 1 else arranged(x, labels.along((*batch, x.dims[-1])), "coordinates")
                for x in coordinates
            )
            weights, mask = arranged(weights, labels, "weights"), arranged(mask, labels, "mask")
        super().__init__(
            *coordinates, total=total, weights=weights, noise_std=noise_std, mask=mask, **options
        )

    @classmethod
    def on_sphere(
        cls, latitudes: Array, longitudes: Array, *, total: Array, radius: float = 1.0, **options: Array
    ) -> conservation.Integral:
        """The integral over a latitude-longitude grid, given in degrees. Unlabelled, these axes come last."""
        if labels_of(latitudes) is None or labels_of(longitudes) is None:
            return super().on_sphere(latitudes, longitudes, total=total, radius=radius, **options)
        bands = latitudes.copy(data=grids.latitude_bands(latitudes))
        area = radius**2 * bands * longitudes.copy(data=grids.longitude_widths(longitudes))
        return cls(weights=area * options.pop("weights", 1.0), total=total, **{"over": area.dims, **options})

    def with_total(self, total: Array) -> Self:
        law = super().with_total(total)
        law.labels = {**self.labels, "total": labels_of(total)}
        return law


class Bounds(conservation.Bounds):
    __doc__ = conservation.Bounds.__doc__

    def __init__(self, lower: Array = None, upper: Array = None) -> None:
        super().__init__(lower, upper)
        self.labels = {"lower": labels_of(lower), "upper": labels_of(upper)}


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


def _axes_of(coordinates: Sequence[Array]) -> Dims:
    """The dimension that each coordinate array runs along."""
    if any(labels_of(x) is None for x in coordinates):
        raise InputError("With labelled arrays in an Integral, every coordinate must be a DataArray too.")
    return tuple(x.dims[-1] for x in coordinates)
