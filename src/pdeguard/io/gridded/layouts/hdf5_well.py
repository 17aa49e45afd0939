"""The Well: fields of tensor order 0, 1 and 2, whose flags say which axes they have."""

from dataclasses import replace
from typing import Any

import numpy as np

from pdeguard.conservation import grids
from pdeguard.io.gridded.stored import POINTS, Contents, Stored

_ORDERS = {"t0_fields": 0, "t1_fields": 1, "t2_fields": 2}
_MEASURE = "spherical_cell_size"


def matches(file: Any) -> bool:
    return "dimensions" in file and "spatial_dims" in file["dimensions"].attrs


def label(variables: dict[str, Stored], file: Any) -> Contents:
    """The variables with their axes named."""
    space = _texts(file["dimensions"].attrs["spatial_dims"])
    periodic = {
        axis
        for condition in file.get("boundary_conditions", {}).values()
        if [kind.lower() for kind in _texts(condition.attrs.get("bc_type", ()))] == ["periodic"]
        for axis in _texts(condition.attrs.get("associated_dims", ()))
    }
    labelled = {}
    for axis in space:
        if stored := variables.get(f"dimensions/{axis}"):
            points = stored.data[(0,) * (len(stored.shape) - 1)]  # some sets repeat it for each sample
            attrs = {"axis": "X"} | ({POINTS: "periodic"} if axis in periodic else {})
            labelled[axis] = Stored(axis, points, (axis,), attrs)
    measure = {}
    if _texts(file.attrs.get("grid_type", ())) in (["spherical"], ["equiangular"]) and len(labelled) == len(
        space
    ):
        labelled[_MEASURE] = Stored(_MEASURE, _spherical_sizes(labelled), tuple(space))
        measure = {"cell_measures": f"volume: {_MEASURE}"}
    for name, variable in variables.items():
        group = name.partition("/")[0]
        if group in _ORDERS or group == "scalars":
            flags = {"sample": "sample_varying", "time": "time_varying"}
            dims = [axis for axis, flag in flags.items() if variable.attrs.get(flag, True)]
            if group in _ORDERS:
                dims += [*space, *(f"component_{k}" for k in range(_ORDERS[group]))]
            if len(dims) == len(variable.shape):
                labelled[name] = replace(variable, dims=tuple(dims), attrs={**variable.attrs, **measure})
    return {
        name: stored for name, stored in variables.items() if name.removeprefix("dimensions/") not in space
    } | labelled


def _texts(value: Any) -> list[str]:
    return [item.decode() if isinstance(item, bytes) else str(item) for item in np.ravel(value)]


def _spherical_sizes(coordinates: Contents) -> np.ndarray:
    """r² dr · sin θ dθ · dφ, over the axes that are there. Angles are in radians."""
    sizes = np.ones(())
    for axis, coordinate in coordinates.items():
        points = coordinate.data.astype(np.float64)
        if axis == "theta":  # from the pole, unless it is a latitude
            factor = grids.latitude_bands(np.rad2deg(points if points.min() < 0 else np.pi / 2 - points))
        elif axis == "phi":
            factor = grids.longitude_widths(np.rad2deg(points))
        elif axis == "log_r":
            factor = grids.widths(np.exp(3 * grids.cell_edges(points)) / 3)
        else:
            factor = grids.widths(np.maximum(grids.cell_edges(points), 0) ** 3 / 3)
        sizes = np.multiply.outer(sizes, factor)
    return sizes
