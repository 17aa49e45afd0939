"""Cell weights from the labels of an xarray object."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdeguard.errors import InputError
from pdeguard.io.gridded.domain import Hints, choose_field, find_domain, names
from pdeguard.io.gridded.variable import UNNAMED, Variable

from .labels import relabelled

_MOVED_TO_ENCODING = ("bounds", "cell_measures", "coordinates")


def cell_weights(
    data: Any,
    var: str | None = None,
    *,
    over: str | Sequence[str] = (),
    periodic: str | Sequence[str] = (),
    points: str | None = None,
) -> Any:
    """The size of each cell of a field, found as `conserve_file` finds it.

    Args:
        data: A Dataset, which can hold the cells' bounds and measures; or a DataArray.
        var: The field, if the Dataset has several.
        over, periodic, points: As for `conserve_file`.

    Returns:
        A float64 DataArray on the integrated dimensions. Its attribute `source` says how it was found.
    """
    if not hasattr(data, "coords"):
        raise InputError(f"`cell_weights` reads an xarray object, but got {type(data).__name__}.")
    dataset = data if hasattr(data, "data_vars") else data.to_dataset(name=(var := UNNAMED))
    variables = {str(name): _variable(str(name), stored) for name, stored in dataset.variables.items()}
    hints = Hints(over=names(over), periodic=names(periodic), points=points)
    domain = find_domain(variables, choose_field(variables, var), hints)
    field, sizes = domain.field, domain.weights.sizes
    dims = tuple(dim for dim in field.axes if dim in domain.space or dim in sizes.axes)
    values = np.nan_to_num(sizes.read_along(dims, (slice(None),) * len(dims)).astype(np.float64))
    weights = relabelled(values * np.ones([field.sizes[dim] for dim in dims]), dims, dataset[field.name])
    return weights.rename("weights").assign_attrs(source=domain.weights.source)


def _variable(name: str, stored: Any) -> Variable:
    attrs = {key: stored.encoding[key] for key in _MOVED_TO_ENCODING if key in stored.encoding}
    if stored.dtype.kind in "Mm":
        attrs["axis"] = "T"
    return Variable(name, stored, stored.dims, attrs | stored.attrs)
