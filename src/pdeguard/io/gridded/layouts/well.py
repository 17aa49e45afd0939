"""The Well: fields of tensor order 0, 1 and 2, whose flags say which axes they have."""

from dataclasses import replace
from typing import Any

import numpy as np

from pdeguard.conservation import grids
from pdeguard.io.gridded.variable import Variable, Variables

_ORDERS = {"t0_fields": 0, "t1_fields": 1, "t2_fields": 2}
_MEASURE = "spherical_cell_size"


def matches(file: Any) -> bool:
    return "dimensions" in file and "spatial_dims" in file["dimensions"].attrs


def label(variables: dict[str, Variable], file: Any) -> Variables:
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
            spacing: Any = "periodic" if axis in periodic else None
            labelled[axis] = Variable(axis, points, (axis,), {"axis": "X"}, spacing)
    measure = {}
    if _texts(file.attrs.get("grid_type", ())) == ["spherical"] and len(labelled) == len(space):
        labelled[_MEASURE] = Variable(_MEASURE, _spherical_sizes(labelled), tuple(space))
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
    return variables | labelled


def _texts(value: Any) -> list[str]:
    return [item.decode() if isinstance(item, bytes) else str(item) for item in np.ravel(value)]


def _spherical_sizes(coordinates: Variables) -> np.ndarray:
    """r² dr · sin θ dθ · dφ, over the axes that are there. Angles are in radians."""
    sizes = np.ones(())
    for axis, coordinate in coordinates.items():
        points = coordinate.read().astype(np.float64)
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
