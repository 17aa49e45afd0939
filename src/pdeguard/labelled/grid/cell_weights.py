"""Cell weights from the labels of an xarray object."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from pdeguard.errors import InputError


def cell_weights(
    data: Any,
    var: str | None = None,
    *,
    over: str | Sequence[str] = (),
    periodic: str | Sequence[str] = (),
    points: str | None = None,
    weights: Any = None,
    density: Any = None,
    mask: Any = None,
) -> Any:
    """The size of each cell of a field, found as `conserve_file` finds it.

    Args:
        data: A Dataset, which can hold the cells' bounds, measures and levels; or a DataArray.
        var: The field, if the Dataset has several.
        over, periodic, points, weights, density, mask: As for `conserve_file`. The last three may also be
            DataArrays, and `weights` a Dataset that holds the mesh or grid.

    Returns:
        A float64 DataArray on the integrated dimensions, and on any others along which the sizes change. It
        is 0 outside the mask. Its attributes give the `source` of the sizes, their `units`, and any `notes`.

    Raises:
        InputError: If the labels do not say how large the cells are. The message names what would.
    """
    if not hasattr(data, "coords"):
        raise InputError(f"`cell_weights` reads an xarray object, but got {type(data).__name__}.")
    from .options import GridOptions, as_contents

    options = GridOptions(
        over=over, periodic=periodic, points=points, weights=weights, density=density, mask=mask
    )
    with ExitStack() as files:
        contents = as_contents(data)
        (field,) = options.choose_fields(contents, var if hasattr(data, "data_vars") else None)
        return _labelled(
            options.domain(contents, field, files),
            data if not hasattr(data, "data_vars") else data[field.name],
        )


def _labelled(domain: Any, like: Any) -> Any:
    import xarray as xr

    from pdeguard.io.gridded.blockwise import blockwise

    sizes = domain.weights.sizes
    if domain.mask:
        sizes = blockwise(lambda size, inside: size * inside, sizes, domain.mask.inside)
    if not sizes.chunks:
        sizes = sizes.compute()
    own = dict(zip(domain.grid.dims, like.dims, strict=True))  # bare axes were given names
    shape = {dim: n for dim, n in domain.grid.field.sizes.items() if dim in domain.space or dim in sizes.dims}
    dims = [own[dim] for dim in shape]
    coords = {name: coord.variable for name, coord in like.coords.items() if set(coord.dims) <= set(dims)}
    attrs = {
        "source": domain.weights.source,
        "units": domain.weights.unit,
        "notes": "; ".join(domain.notes),
        "each": " ".join(str(own[dim]) for dim in shape if dim not in domain.space),
    }
    values = (sizes.set_dims(shape) * 1.0).data
    return xr.DataArray(
        values, coords, dims, "weights", {key: value for key, value in attrs.items() if value}
    )
